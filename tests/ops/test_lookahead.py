"""Which kernels are compiled on spare cores, given what a real training step launches first."""

import threading
from concurrent.futures import Future

import pytest
import torch

from lsaccel.cuda.compiler import Compiler, describe
from lsaccel.cuda.kernel import Kernel
from lsaccel.diagnosis.precompile import KNOWN_DEVICES
from lsaccel.engine.backend import ReferenceBackend, backend_for, compile_ahead
from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.ops import lookahead
from lsaccel.ops.lookahead import Lookahead
from lsaccel.optim import FusedAdam
from tests.support.plain_model import PAD, PlainModel, sentences

H100 = KNOWN_DEVICES[90]


class AtOnce:
    """A pool whose jobs are done before `submit` returns."""

    def __init__(self, *args):
        pass

    def submit(self, function, *args):
        function(*args)


@pytest.fixture
def compiler(cache_directory, monkeypatch):
    """Compiles nothing, and notes in `waited_for` what was not in the cache when a launch asked for it."""
    monkeypatch.setattr(lookahead, "ThreadPoolExecutor", AtOnce)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(backend_for(torch.empty(0)), "device", H100)
    compiler = Compiler()
    compiler._compile = lambda program: (program.description.encode(), "")
    compiler.waited_for, compiler.ahead = [], Lookahead(compiler, H100)

    def on_request(kernel, cached):
        compiler.waited_for += [] if cached else [kernel.file]
        compiler.ahead(kernel, cached)

    compiler.on_request = on_request
    return compiler


def train(compiler, monkeypatch, **shape):
    def execute(self, call, args, outputs):
        assert compiler.cubin(call.kernel, H100.arch) == describe(call.kernel).encode()
        for output in outputs:
            output.detach().zero_()

    monkeypatch.setattr(ReferenceBackend, "execute", execute)
    model = PlainModel(width=128, depth=1, dropout=0.1, **shape).to(torch.bfloat16)
    optimizer = FusedAdam(model.parameters())
    model.step(graphs=False)(pack_batch(*sentences([5, 3], [4, 6]), PAD), seed=1)[0].backward()
    optimizer.step()


def test_a_usual_model_waits_only_for_its_first_kernels(compiler, monkeypatch):
    train(compiler, monkeypatch, heads=2, expansion=4)
    assert compiler.waited_for == ["packing/spans.cu", "embedding/embedding.cu"]


def test_other_sizes_are_learnt_from_the_first_kernel_that_has_them(compiler, monkeypatch):
    train(compiler, monkeypatch, heads=1, expansion=2, activation="gelu")
    assert compiler.waited_for[2:] == ["attention/forward.cu", "rowwise/activation.cu"]


def test_after_a_dry_run_nothing_is_waited_for(compiler, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "lookahead", compiler.ahead)
    model = {"heads": 1, "expansion": 3, "activation": "silu"}
    compile_ahead(torch.device("cpu"), lambda: train(compiler, monkeypatch, **model))
    train(compiler, monkeypatch, **model)
    assert compiler.waited_for == []


def test_a_warm_cache_starts_nothing(compiler, monkeypatch):
    train(compiler, monkeypatch, heads=2)
    monkeypatch.delattr(AtOnce, "submit")
    compiler.on_request = Lookahead(compiler, H100)
    train(compiler, monkeypatch, heads=2)


def test_a_launch_waits_for_the_thread_that_is_compiling_its_kernel(cache_directory):
    compiler, kernel, calls = Compiler(), Kernel("packing/spans.cu", "row_spans"), []
    begun, asked = threading.Event(), Future()

    def compile_slowly(program):
        calls.append(program)
        begun.set()
        return asked.result(), ""

    compiler._compile, compiler.on_request = compile_slowly, lambda *_: asked.set_result(b"code")
    thread = threading.Thread(target=compiler.fill_cache, args=(kernel, 90))
    thread.start()
    begun.wait()
    assert compiler.cubin(kernel, 90) == b"code" and len(calls) == 1
    thread.join()
