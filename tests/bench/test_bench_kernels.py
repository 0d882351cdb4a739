"""The kernel tables compare like with like. No test judges a time."""

import pytest
import torch

from lsaccel.bench.kernels import grid, linear_attention
from lsaccel.bench.kernels.times import build_case
from lsaccel.cli.bench.others import GLA
from tests.bench.test_bench_command import parsed


@pytest.mark.parametrize("group", grid.GROUPS)
def test_lsaccel_and_pytorch_compute_the_same(group):
    case = build_case(grid.KernelCell(group, grid.GROUPS[group][0], "fp32"), rate=0.0)
    inputs = case.make()
    own, stock = case.own(*inputs), case.pytorch(*inputs)
    weights = torch.randn_like(stock)
    gradients = [torch.autograd.grad(output, inputs[0], weights)[0] for output in (own, stock)]
    for mine, theirs in ((own, stock), gradients):
        assert (mine - theirs).norm() <= 1e-5 * theirs.norm()


def test_every_kind_of_linear_attentions_cells_runs(tmp_path):
    tasks = GLA.plan(parsed(GLA, "--lengths", "32"), 0, tmp_path)
    assert [task.key["kind"] for task in tasks] == ["op"] * 3 + ["training"] * 2 + ["decoding"] * 2
    assert all(linear_attention.measure(task.spec)["ms"] > 0 for task in tasks)


@pytest.mark.parametrize("is_linear", [False, True])
def test_the_language_model_has_the_size_of_its_name(is_linear):
    with torch.device("meta"):
        network = linear_attention.Network(grid.LANGUAGE_MODEL, is_linear)
    assert sum(parameter.numel() for parameter in network.parameters()) == pytest.approx(340e6, rel=0.02)
