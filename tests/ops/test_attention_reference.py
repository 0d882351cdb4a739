"""The reference against float64 autograd, the dropout mask, the checks, and the hand-over of long sequences."""

import numpy as np
import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.nn.flash_attention import hand_over, should_hand_over
from lsaccel.ops.attention import Heads, Spans, attention_backward, attention_forward
from lsaccel.ops.attention import reference as attention_reference
from lsaccel.ops.contract import Dropout
from tests.support.attention_cases import forward_and_backward, make_case, sentence_spans
from tests.support.backends import PoisonedCudaBackend, assert_close, to_backend


def mask(seed=1, site=0, rate=0.1, heads=1, queries=512, keys=512):
    rows = (np.arange(count)[None] for count in (queries, keys))
    return attention_reference.kept(np.array([seed]), site, rate, heads, *rows)[0]


def by_autograd(case):
    """One dense matrix of all queries by all keys."""
    width, (count, size, _) = case.heads.width, case.heads
    kv = case.q[:, width:] if case.kv is None else case.kv[:, case.kv_start :]
    leaves = [part.nan_to_num().requires_grad_() for part in (case.q[:, :width], *kv[:, : 2 * width].split(width, 1))]
    q, k, v = (leaf.view(-1, count, size).transpose(0, 1) for leaf in leaves)
    key = torch.arange(len(kv))
    attends = (key >= case.spans.keys[:, :1]) & (key < case.spans.keys[:, 1:])
    scores = (q @ k.mT * size**-0.5).masked_fill(~attends, -1e30)
    rate, seed, site = case.dropout
    kept = torch.from_numpy(mask(seed.item(), site, rate, count, len(case.q), len(kv)))
    out = ((scores.softmax(2) * attends * kept / (1 - rate)) @ v).transpose(0, 1).flatten(1)
    return out, scores.logsumexp(2) * attends.any(1), *torch.autograd.grad(out, leaves, case.d_out.nan_to_num())


@pytest.mark.parametrize("rate", [0.0, 0.3])
@pytest.mark.parametrize("gap", [0, 3])
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_reference_matches_autograd(kind, gap, rate):
    cross = kind == "cross"
    spans = sentence_spans([1, 31, 32, 33, 301], [33, 1, 0, 301, 20] if cross else None, kind == "causal", gap, 4)
    case = make_case(spans, Heads(3, 5), torch.float64, packed=not cross, rate=rate, kv_start=2 * cross)
    results = forward_and_backward(ReferenceBackend(), case)
    assert_close(results, by_autograd(case))
    assert_close(case.q_bias.gradient, torch.cat(results[2:3] if cross else results[2:], dim=1).sum(0))


def test_reference_in_several_batches(monkeypatch):
    monkeypatch.setattr(attention_reference, "_MOST_SCORES", 1000)
    case = make_case(sentence_spans([12, 9, 16, 10, 40, 11]), Heads(2, 4), torch.float64)
    assert_close(forward_and_backward(ReferenceBackend(), case), by_autograd(case))


def test_reference_on_unordered_and_shared_spans():
    case = make_case(sentence_spans([5], [30]), Heads(2, 4), torch.float64, packed=False)
    case.spans.keys[:] = torch.tensor([[20, 30], [0, 9], [25, 26], [0, 9], [7, 12]])
    actual = attention_forward(ReferenceBackend(), case.q, case.kv, case.spans, case.heads, case.dropout)
    assert_close(actual, by_autograd(case)[:2])


def assert_uncorrelated(*masks, rate):
    product = np.prod([(each - (1 - rate)) / np.sqrt(rate * (1 - rate)) for each in masks], axis=0)
    assert abs(product.mean()) < 4.5 / np.sqrt(product.size)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_mask_statistics(rate):
    kept = mask(rate=rate, heads=4)
    assert_uncorrelated(kept, rate=rate)
    for axis in range(3):
        for distance in (1, 2, 3) if axis == 0 else (1, 2, 8, 16, 64):
            along = np.moveaxis(kept, axis, 0)
            assert_uncorrelated(along[distance:], along[:-distance], rate=rate)
    for other in (mask(seed=2, rate=rate, heads=4), mask(seed=1 + (1 << 32), rate=rate, heads=4)):
        assert_uncorrelated(kept, other, rate=rate)
    assert_uncorrelated(kept, mask(site=1, rate=rate, heads=4), rate=rate)
    upper = np.triu_indices(512, 1)
    assert_uncorrelated(kept[:, upper[0], upper[1]], kept[:, upper[1], upper[0]], rate=rate)
    # The corners of a rectangle share their four words, which is where a weak combination would show.
    assert_uncorrelated(kept[:, ::2, ::2], kept[:, 1::2, ::2], kept[:, ::2, 1::2], kept[:, 1::2, 1::2], rate=rate)
    for axis in (1, 2):
        assert kept.sum(axis).var() == pytest.approx(512 * rate * (1 - rate), rel=0.15)


def test_rate_zero_keeps_all_and_rate_one_none():
    assert mask(rate=0.0).all() and not mask(rate=1.0).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(4, 7)}, ValueError, "at least 8 columns"),
        ({"kv": None}, ValueError, "q must have shape"),
        ({"kv": torch.zeros(6, 16, dtype=torch.float16)}, TypeError, "kv must be float32"),
        ({"kv_start": 1}, ValueError, "columns 1 to 17"),
        ({"kv_start": -1}, ValueError, "columns -1 to 15"),
        ({"kv": torch.zeros(6, 32)}, ValueError, "d_kv must be given"),
        ({"d_kv": torch.zeros(5, 16)}, ValueError, "d_kv must have shape"),
        ({"d_out": torch.zeros(4, 9)}, ValueError, "d_out must have shape"),
        ({"heads": Heads(0, 4)}, ValueError, "at least one head"),
        ({"spans": sentence_spans([3], [6])}, ValueError, "spans of keys must have shape"),
        ({"spans": sentence_spans([4], [5])}, ValueError, "spans of queries must have shape"),
        ({"spans": Spans(torch.zeros(4, 2, dtype=torch.int64), None)}, TypeError, "must be int32"),
        ({"spans": Spans(torch.zeros(4, 2, dtype=torch.int32), None)}, ValueError, "needs the spans of queries"),
        ({"dropout": Dropout(1.5, torch.tensor([1]))}, ValueError, "between 0 and 1"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    case = make_case(sentence_spans([4], [6]), Heads(2, 4), torch.float32, packed=False)
    with pytest.raises(error, match=message):
        forward_and_backward(ReferenceBackend(), case._replace(**change))


def test_packed_input_takes_no_separate_keys():
    backend, case = ReferenceBackend(), make_case(sentence_spans([4]), Heads(2, 4), torch.float32)
    with pytest.raises(ValueError, match="kv_start has no meaning"):
        attention_forward(backend, case.q, None, case.spans, case.heads, kv_start=8)
    saved = attention_forward(backend, case.q, None, case.spans, case.heads)
    with pytest.raises(ValueError, match="d_kv must be None"):
        attention_backward(backend, case.d_out, case.q, None, *saved, case.spans, case.heads, d_kv=case.q.clone())


def handed_over(case, batch, causal):
    qkv = case.q.unflatten(0, (batch, -1)).clone().requires_grad_()
    out = hand_over(qkv, case.heads, causal).flatten(0, 1)
    return out, *torch.autograd.grad(out, qkv, case.d_out)[0].flatten(0, 1).chunk(3, dim=1)


@pytest.mark.parametrize("causal", [False, True])
def test_long_attention_is_the_same_function(causal):
    case = make_case(sentence_spans([9, 9], causal=causal), Heads(3, 8), torch.float64, rate=0.0)
    out, _, *gradients = forward_and_backward(ReferenceBackend(), case)
    assert_close(handed_over(case, 2, causal), (out, *gradients))
    assert not should_hand_over(torch.zeros(1, 4096, 72), case.heads)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_only_long_sequences_are_handed_over(dtype):
    backend, heads = PoisonedCudaBackend(), Heads(2, 64)
    case = to_backend(backend, make_case(sentence_spans([1024] * 2, causal=True), heads, dtype, rate=0.0))
    assert should_hand_over(case.q.view(2, 1024, -1).repeat(1, 4, 1), heads)
    assert not should_hand_over(case.q.view(64, 32, -1), heads)
    assert not should_hand_over(case.q.view(2, 1024, -1), Heads(32, 4))
    out, _, *gradients = forward_and_backward(backend, case)
    assert_close(handed_over(case, 2, True), (out, *gradients), tolerance=1e-5 if dtype == torch.float32 else 2e-3)
