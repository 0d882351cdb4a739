"""Before the first update, the fused path is compared with stock's."""

import gc
import types
import weakref

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from lsaccel import hf_ext
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.engine.checks import rehearsal, replica
from lsaccel.hf_ext.runner import runner_for
from lsaccel.hf_ext.stacks import rehearse_before_training
from tests.hf_ext.models import (
    FAMILIES,
    FEATURE_FAMILIES,
    MORE_FAMILIES,
    assert_same_gradients,
    build,
    collate,
    collator_for,
    pair,
    sentences,
    warnings_in,
)
from tests.hf_ext.runs import assert_same_run, make_trainer
from tests.hf_ext.test_pretrained import download
from tests.support.planted_errors import LOGIC, plant_in_kernel, plant_in_logic, rehearsing  # noqa: F401

pytestmark = pytest.mark.usefixtures("rehearsing")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def lines(request):
    return request.getfixturevalue("rehearsing")


def backward(model, batch=None, dtype=None):
    device, batch = model.device, batch or collate(sentences(3))
    with torch.autocast(device.type, dtype, enabled=dtype is not None):
        loss = model.train()(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
    loss.backward()
    return loss


def assert_agrees(lines, caplog):
    (line,) = lines()
    assert line.startswith("rehearsal: loss and gradients differ from transformers' own by ")
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES, *FEATURE_FAMILIES])
def test_one_line_gives_the_difference(family, lines, caplog):
    model = hf_ext.convert(build(family))
    for _ in range(2):
        backward(model, collator_for(family)(sentences(3)), torch.bfloat16)
    assert_agrees(lines, caplog)
    assert "in bf16" in lines()[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_dry_run_names_its_kernels_before_any_is_launched(family, lines, caplog, monkeypatch):
    expected, execute = set(), ReferenceBackend.execute

    def launch(self, call, *args):
        assert lines() or call.kernel in expected
        execute(self, call, *args)

    monkeypatch.setattr(ReferenceBackend, "lookahead", types.SimpleNamespace(expect=expected.update))
    monkeypatch.setattr(ReferenceBackend, "execute", launch)
    backward(hf_ext.convert(build(family)), dtype=torch.bfloat16)
    assert_agrees(lines, caplog)


@pytest.mark.parametrize("family", ["bart", "t5"])
@pytest.mark.parametrize(("kind", "half"), LOGIC)
def test_an_error_of_one_percent_leaves_the_run_to_stock(family, kind, half, monkeypatch, caplog):
    plant_in_logic(monkeypatch, kind, half)
    model, stock = pair(family)
    assert backward(hf_ext.convert(model), dtype=torch.bfloat16) == backward(stock, dtype=torch.bfloat16)
    assert_same_gradients(model, stock, tolerance=0)
    (warning,) = warnings_in(caplog)
    assert "failed its rehearsal on the CPU: in fp32, the gradient of " in warning


def test_an_error_in_one_deep_layer_is_found_and_placed(monkeypatch, caplog):
    model = hf_ext.convert(build("bart", encoder_layers=7))
    wrong, right = model.model.encoder.layers[6].fc1.weight, LOGIC[4][0].forward

    def forward(sublayer, *arguments):
        branch, saved = right(sublayer, *arguments)
        value = sublayer.expand.weight.value
        return 1.01 * branch if value.shape == wrong.shape and value.equal(wrong) else branch, saved

    monkeypatch.setattr(LOGIC[4][0], "forward", forward)
    backward(model)
    assert "failed its rehearsal" in warnings_in(caplog)[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("source", ["attention", "layer_norm", "activation", "cross_entropy"])
def test_a_faulty_16_bit_kernel_is_found(source, device, monkeypatch, caplog):
    plant_in_kernel(monkeypatch, source)
    backward(hf_ext.convert(build("bart").to(device)), dtype=torch.bfloat16)
    (warning,) = warnings_in(caplog)
    assert "failed its rehearsal" in warning and ": in bf16, " in warning


@pytest.mark.parametrize("device", DEVICES)
def test_it_changes_no_bit_of_a_run(device, monkeypatch, lines):
    runs = []
    for switch in ("", "1"):
        monkeypatch.setenv("LSACCEL_NO_REHEARSAL", switch)
        model = hf_ext.convert(build("m2m100", dropout=0.3, encoder_layerdrop=0.3).to(device))
        losses = [backward(model, dtype=torch.bfloat16) for _ in range(2)]
        gradients = [each.grad for each in model.parameters()]
        runs.append([losses, gradients, model.state_dict(), torch.rand(3), torch.rand(3, device=device)])
    torch.testing.assert_close(*runs, rtol=0, atol=0)
    assert len(lines()) == 1


def test_the_trainer_rehearses_and_goes_on_as_stock_after_a_disagreement(tmp_path, monkeypatch, lines, caplog):
    make_trainer(hf_ext.Seq2SeqTrainer, build("bart"), tmp_path, max_steps=1).train()
    assert_agrees(lines, caplog)
    plant_in_logic(monkeypatch, *LOGIC[0])
    own, stock = (make_trainer(each.Seq2SeqTrainer, build("bart"), tmp_path) for each in (hf_ext, transformers))
    own.train()
    stock.train()
    assert_same_run(own, stock, tolerance=0)
    (warning,) = warnings_in(caplog)
    assert "leaves training to transformers' own code" in warning and "failed its rehearsal" in warning


def test_the_users_own_code_is_not_called(lines):
    calls = []

    class Counting(transformers.BartForConditionalGeneration):
        def forward(self, **inputs):
            calls.append("forward")
            return super().forward(**inputs)

    model = build("bart")
    model.__class__ = Counting
    model.lm_head.register_forward_hook(lambda *_: calls.append("hook"))
    model.lm_head.weight.register_hook(lambda _: calls.append("gradient"))
    backward(hf_ext.convert(model))
    assert calls == ["forward", "hook", "gradient"] and "loss and gradients differ" in lines()[0]


def test_its_copies_are_freed_at_once(monkeypatch):
    made, parameter = [], replica.Replica._parameter

    def noting(*arguments):
        made.append(weakref.ref(result := parameter(*arguments)))
        return result

    monkeypatch.setattr(replica.Replica, "_parameter", noting)
    gc.disable()
    try:
        backward(hf_ext.convert(build("t5")), dtype=torch.bfloat16)
        assert made and not any(reference() is not None for reference in made)
    finally:
        gc.enable()


class _ProductsInFp32(TorchDispatchMode):
    """Rounds as a GPU's 16-bit products do. Most CPUs take a hundred times as long over the real ones."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and not kwargs:
            return function(*(each.float() for each in args)).to(args[0].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small", "facebook/bart-base"])
def test_real_weights_raise_no_false_alarm(name, lines, monkeypatch, caplog):
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(download(name))
    runner = runner_for(stock.train())
    for dtype in (torch.bfloat16, torch.float16):
        caplog.clear()
        runner.is_rehearsed = False
        with torch.autocast("cpu", dtype), _ProductsInFp32():
            rehearse_before_training(runner)
        assert_agrees(lines, caplog)
        # The comparison in fp32 is the same for both types.
        monkeypatch.setattr(rehearsal._Rehearsal, "compare_logic", lambda _: "as before")
