"""What works eagerly works under `graphed`: with real graphs on a GPU, and with the stand-in's on the CPU."""

import copy
import sys

import pytest
import torch
from torch import nn

import lsaccel.nn
from lsaccel.engine import backend
from lsaccel.engine.graphs import capture
from lsaccel.optim import FusedAdam
from tests.nn.test_modules import ROUNDING, WIDTH, pair
from tests.support import stand_in_graphs
from tests.support.backends import assert_close, relative_error
from tests.support.fairseq_runs import run_python

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def device(device, monkeypatch):
    """A CUDA capture takes every launch on its stream. This makes the stand-in do the same."""
    if device.type == "cuda":
        return torch.device("cuda", 0)
    capturer, execute = stand_in_graphs.install(monkeypatch.setattr), backend.ReferenceBackend.execute

    def launch(work, *args):
        return work(*args) if capturer.graph is None else capturer.graph.launches.append(lambda: work(*args))

    monkeypatch.setattr(backend.ReferenceBackend, "execute", lambda *args: launch(execute, *args))
    replacements = {
        "is_capturing": lambda device: capturer.graph is not None,
        "assert_on_device": lambda *args: launch(torch._assert_async, *args),
    }
    for module in [module for name, module in sys.modules.items() if name.startswith("lsaccel.")]:
        for name in replacements.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, replacements[name])
    return device


def training_step(model, optimizer, calls):
    def step(x, mask=None):
        calls.append(x.shape)
        optimizer.zero_grad()
        loss = model(x, mask).sin().sum()
        loss.backward()
        optimizer.step()
        return loss

    return step


def both_ways(device):
    """An encoder's step as it is and graphed, each with its optimizer and the calls that ran its Python."""
    encoder = pair(device)[1].encoder
    for wrap in (lambda step: step, lsaccel.nn.graphed):
        model, calls = copy.deepcopy(encoder), []
        optimizer = FusedAdam(model.parameters(), 0.01, eps=0.1)
        yield wrap(training_step(model, optimizer, calls)), optimizer, calls


def test_one_graph_serves_an_empty_mask_and_the_causal_one(device):
    x, causal = torch.randn(5, 2, WIDTH, device=device), torch.ones(5, 5, device=device).triu(1).bool()
    masks = [causal & flag for flag in (False, False, False, True, False, True)]
    (expected, _), (found, calls) = (([step(x, m) for m in masks], calls) for step, _, calls in both_ways(device))
    assert relative_error(torch.stack(found), torch.stack(expected)) < ROUNDING
    assert len(calls) == 2


def test_replays_start_from_whatever_the_optimizers_state_says(device):
    x, results = torch.randn(5, 2, WIDTH, device=device), []
    for step, optimizer, _ in both_ways(device):
        losses = []
        for number in range(7):
            if number == 3:
                for entry in optimizer.state.values():
                    entry["exp_avg"] = -entry["exp_avg"]
            if number == 5:
                optimizer.state.clear()
            losses.append(step(x))
        results.append(torch.stack(losses))
        assert {int(entry["step"]) for entry in optimizer.state_dict()["state"].values()} == {2}
    assert relative_error(*results) < ROUNDING


def test_a_step_may_write_to_its_arguments_and_tells_equal_values_of_other_types_apart(device):
    add = lsaccel.nn.graphed(lambda total, amount: total.add_(1) * amount)
    total = torch.zeros(2, dtype=torch.int64, device=device)
    results = [add(total, amount) for amount in (1, 1, 1, 1.0, 1.0)]
    assert total.tolist() == [5, 5]
    assert [result.dtype for result in results] == [torch.int64] * 3 + [torch.float32] * 2


def test_a_failed_capture_drops_every_graph_of_its_pool(device):
    calls, weight = [], torch.randn(64, 64, device=device)

    @lsaccel.nn.graphed
    def step(x):
        calls.append(len(x))
        y = x @ weight
        if len(calls) == 4:
            raise KeyError("in the capture")
        return y

    short, long = torch.randn(3, 64, device=device), torch.randn(5, 64, device=device)
    for x in (short, short, short, long):
        step(x)
    with pytest.raises(KeyError):
        step(long)
    assert_close([step(x) for x in (short, long) * 2], [x @ weight for x in (short, long) * 2])
    assert calls == [3, 3, 5, 5, 3, 5]


def test_graphs_give_way_to_a_new_shape_when_memory_is_short(device, monkeypatch):
    calls, free = [], iter([100, 10, 10, 10])
    monkeypatch.setattr(capture.capturer_for(device), "free_bytes", lambda: next(free, 100))
    step = lsaccel.nn.graphed(lambda x: (calls.append(len(x)), x + 1)[1])
    assert [step(torch.ones(size, device=device)).sum() for size in (3, 3, 5, 5, 3, 5, 3)] == [6, 6, 10, 10, 6, 10, 6]
    assert calls == [3, 3, 5, 5, 3]


def test_distributed_data_parallel_is_refused_by_name(device):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(pair(device)[1].encoder)
        step, x = training_step(model, FusedAdam(model.parameters()), []), torch.randn(5, 2, WIDTH, device=device)
        (replayed := lsaccel.nn.graphed(step))(x)
        with pytest.raises(ValueError, match="graphed cannot capture DistributedDataParallel"):
            replayed(x)
        assert step(x) > step(x)
    finally:
        torch.distributed.destroy_process_group()


LOOP = """
import torch, lsaccel.nn, lsaccel.optim
torch.manual_seed(0)
model = lsaccel.nn.Transformer(256, 4, 3, 3, 1024, batch_first=True).cuda()
optimizer = lsaccel.optim.FusedAdam(model.parameters(), 1e-4)

def step(x):
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = (model(x, x, tgt_is_causal=True) - x).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()

def train(step, lengths):
    losses = [step(torch.randn(512, length, 256, device="cuda")).item() for length in lengths]
    print("learned" if losses[-1] < losses[0] else losses)
"""


@pytest.mark.gpu
def test_graphs_fit_in_one_and_a_half_times_the_steps_memory():
    code = """
lsaccel.nn.convert(model, graphs=False)
train(step, [64, 64])
total = torch.cuda.get_device_properties(0).total_memory
torch.cuda.set_per_process_memory_fraction(1.5 * torch.cuda.max_memory_allocated() / total)
lsaccel.nn.convert(model, graphs=True)
train(lsaccel.nn.graphed(step), [48, 48, 48, 64, 64, 56, 56, 48, 64, 56])
optimizer.zero_grad()
import gc; gc.collect()
train(step, [48, 48, 64, 56, 64])
"""
    assert run_python(LOOP + code, gpu=True).stdout.split() == ["learned"] * 3


@pytest.mark.gpu
def test_graphs_work_with_cudas_own_allocator():
    code = "train(step, [8, 9, 8, 30, 9]); train(lsaccel.nn.graphed(step), [8, 8, 9, 9, 8, 9])"
    run = run_python(LOOP + code, gpu=True, fresh=True, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})
    assert run.stdout.split() == ["learned"] * 2
