"""`lsaccel bench gla` at a tiny size. Structure and arithmetic only: no test judges a time."""

import itertools

import pytest
import torch

from lsaccel.bench.linear_attention.cells import KINDS, MODELS, SMALL_MODEL, SYSTEMS
from lsaccel.bench.linear_attention.model import Network
from lsaccel.bench.report.linear_attention import verdict
from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.ops.cross_entropy import Smoothing
from tests.bench.test_bench_command import bench, cells_of, measured
from tests.support.backends import assert_close


def test_every_kind_is_measured_and_reported(tmp_path):
    results, printed, output = measured(tmp_path, "gla", "--lengths", 32)
    rows = {(row["kind"], row["system"]): row for row in results["gla"]}
    assert set(rows) == set(itertools.product(KINDS, SYSTEMS))
    for kind, line in zip(KINDS, cells_of(printed, "32"), strict=True):
        own, *others = times = [rows[kind, system]["ms"] for system in SYSTEMS]
        assert line[1:5] == [*(f"{time:.2f}" for time in times), f"{min(others) / own:.2f}×"]
    assert rows["decoding", "lsaccel"]["bytes"] == rows["decoding", "pytorch"]["bytes"]
    assert bench("report", output) == printed


@pytest.mark.parametrize(
    ("times", "said"),
    [((2, 0.5, 0.5), "from 64 tokens"), ((0.5, 2, 0.5), "from 128 tokens"), ((0.5, 0.5, 2), "not win")],
)
def test_a_win_must_last_to_the_longest_length(times, said):
    others = {"lsaccel": {"ms": 3}, "pytorch": {"ms": 1}}
    assert said in verdict({32 << index: {"gla": {"ms": time}, **others} for index, time in enumerate(times)})


def test_the_two_softmax_models_compute_the_same():
    network, ids = Network(SMALL_MODEL, is_linear=False), torch.randint(2, 200, (2, 16))
    results = []
    for network.torch_attention in (None, (2, 16, "math")):
        network.zero_grad()
        loss, _ = TrainingStep(network, network.describe, Smoothing.over_all(0, 256))(pack_batch(None, ids, ids, 1))
        loss.backward()
        results.append([loss, *(parameter.grad.clone() for parameter in network.parameters())])
    assert_close(*results)


@pytest.mark.parametrize("is_linear", [False, True])
def test_the_models_have_the_sizes_of_their_names(is_linear):
    with torch.device("meta"):
        sizes = [sum(parameter.numel() for parameter in Network(model, is_linear).parameters()) for model in MODELS]
    assert sizes == pytest.approx([int(model.name[:-1]) * 1e6 for model in MODELS], rel=0.2)
