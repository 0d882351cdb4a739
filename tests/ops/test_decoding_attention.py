"""Attention over a decoding cache: the references against plain softmax, and the kernels against the references."""

import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.attention import Heads, RelativeBias
from lsaccel.ops.contract import Parameter
from lsaccel.ops.decoding.attention import decode_cross_attention, decode_self_attention
from lsaccel.ops.decoding.history import extend_ancestry, mean_attention
from tests.support.backends import compare_with_reference, relative_error

CASES = [(torch.float16, Heads(2, 64)), (torch.float32, Heads(3, 5, 1.0)), (torch.bfloat16, Heads(1, 264))]


@pytest.fixture(params=[0, 1, 4, 1024])
def crowding(request, monkeypatch):
    """From a query for each group of lanes, to one for each block."""
    monkeypatch.setattr("lsaccel.ops.decoding.attention._BUSY_THREADS", request.param)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def plain(q, kv, heads, bias=0):
    keys, values = kv.view(-1, 2, heads.count, heads.size).permute(1, 2, 0, 3)
    weights = ((keys @ q.view(heads.count, -1, 1))[..., 0] * heads.score_scale + bias).softmax(dim=1)
    return (weights[:, None] @ values).flatten(), weights


def self_step(backend, qkv, cache, index, parents, entries, ancestry, heads, bias):
    extend_ancestry(backend, index, parents, entries, ancestry)
    return decode_self_attention(backend, qkv, cache, index, parents, entries, ancestry, heads, bias)


def test_hypotheses_attend_to_their_own_ancestors():
    torch.manual_seed(0)
    heads, bias = Heads(2, 3), RelativeBias(Parameter(torch.randn(8, 2).double()), False, 6)
    cache, ancestry = torch.full((36, 12), torch.nan).double(), torch.full((2, 4, 9), 99, dtype=torch.int32)
    histories = [[]] * 4
    for step in range(9):
        qkv, parents = torch.randn(4, 18).double(), torch.randint(4, (4,), dtype=torch.int32)
        histories = [[*histories[parent], row[6:]] for parent, row in zip(parents, qkv, strict=True)]
        entries = torch.arange(4 * step, 4 * step + 4, dtype=torch.int32)
        out = self_step(ReferenceBackend(), qkv, cache, ints([step]), parents, entries, ancestry, heads, bias)
        by_key = bias.table.value[bias.buckets().of(torch.arange(-step, 1).numpy())].T
        wanted = [plain(row[:6], torch.stack(kv), heads, by_key)[0] for row, kv in zip(qkv, histories, strict=True)]
        assert relative_error(out, torch.stack(wanted)) < 1e-12


@pytest.mark.parametrize(("dtype", "heads"), CASES)
@pytest.mark.parametrize(("rows", "step"), [(3, 0), (5, 137)])
def test_self_attention_kernel(kernel_backend, dtype, heads, rows, step, crowding):
    torch.manual_seed(0)
    cache = torch.randn(60, 2 * heads.width).to(dtype)
    cache[50:] = torch.nan
    ancestry = torch.randint(-1, 50, (2, 6, 140), dtype=torch.int32)  # -1 is an earlier padding token
    parents, entries = ints([2, -1, 0, 5, 5][:rows]), ints([50, -1, -1, 53, 54][:rows])
    bias = RelativeBias(Parameter(torch.randn(32, 3)), False) if dtype == torch.float32 else None
    qkv = torch.randn(rows, 3 * heads.width).to(dtype)
    out = compare_with_reference(
        kernel_backend, self_step, qkv, cache, ints([step]), parents, entries, ancestry, heads, bias
    )
    assert out.isfinite().all() and out[0].any() and not out[1].any()


@pytest.mark.parametrize(("dtype", "heads"), CASES)
def test_cross_attention_kernel_and_its_mean_weights(kernel_backend, dtype, heads, crowding):
    def attend(backend, q, memory, sources, scores, places, weights):
        out = decode_cross_attention(backend, q, memory, sources, heads, 2 * heads.width, scores)
        mean_attention(backend, scores, sources, places, weights, 8, 0.5)
        mean_attention(backend, scores, sources, places, weights, 8, 0.5, add=True)
        return out, weights

    torch.manual_seed(0)
    q, memory = torch.randn(4, heads.width).to(dtype), torch.randn(152, 4 * heads.width).to(dtype)
    memory[151] = torch.nan
    sources, places = ints([[1, 151], [0, 1], [7, 7], [3, 36]]), ints([4, 0, 1, -1])
    unwritten = torch.full((4, heads.count, 150), torch.nan), torch.full((5, 150), 7.0)
    out, weights = compare_with_reference(
        kernel_backend, attend, q, memory, sources, unwritten[0], places, unwritten[1]
    )
    wanted, wanted_weights = plain(q[0].double(), memory[1:151, 2 * heads.width :].double(), heads)
    assert relative_error(out[0], wanted) < torch.finfo(dtype).eps * 8 and not out[2].any()
    assert relative_error(weights[4], wanted_weights.mean(dim=0)) < 1e-5
    assert weights[0, 0] == pytest.approx(1) and not weights[0, 1:].any() and (weights[2:4] == 7).all()
