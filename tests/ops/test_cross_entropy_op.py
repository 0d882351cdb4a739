import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lsaccel.ops.cross_entropy import (
    CORRECT,
    LOSS,
    NLL,
    Smoothing,
    aligned_width,
    cross_entropy_backward,
    cross_entropy_forward,
    split_cross_entropy_backward,
    split_cross_entropy_forward,
)
from tests.support.backends import FLOAT_DTYPES, assert_close, compare_with_reference
from tests.support.op_inputs import REFERENCE, Inputs, every_dtype, leaves, seeded

PAD = 1


def both_ways(backend, logits, targets, d_loss, epsilon=0.1, overwrite=False):
    smoothing = Smoothing.over_all(epsilon, logits.shape[1])
    results = cross_entropy_forward(backend, logits, targets, smoothing, PAD)
    d_logits = cross_entropy_backward(backend, d_loss, logits, targets, results, smoothing, PAD, overwrite)
    return results[LOSS], results[NLL], results[CORRECT], d_logits


def with_autograd(logits, targets, d_loss, epsilon=0.1):
    (leaf,), targets = leaves(logits.double()), targets.long()
    loss = F.cross_entropy(leaf, targets, ignore_index=PAD, reduction="none", label_smoothing=epsilon)
    (loss * d_loss).sum().backward()
    nll = F.cross_entropy(leaf, targets, ignore_index=PAD, reduction="none")
    return loss, nll, (leaf.argmax(1) == targets) & (targets != PAD), leaf.grad


def test_reference_matches_autograd():
    inputs = Inputs(torch.float64)
    case = inputs.normal(30, 7, scale=3), inputs.indices(30, 7), inputs.normal(30)
    assert_close(both_ways(REFERENCE, *case), with_autograd(*case))


def test_smoothing_over_the_other_classes():
    logits, targets = Inputs(torch.float64).normal(4, 7), torch.tensor([0, 2, 3, 6])
    wanted = torch.full_like(logits, 0.1 / 6).scatter(1, targets[:, None], 0.9)
    results = cross_entropy_forward(REFERENCE, logits, targets.int(), Smoothing.over_others(0.1, 7), PAD)
    assert_close(results[LOSS], F.cross_entropy(logits, wanted, reduction="none"))


@every_dtype
@pytest.mark.parametrize("vocabulary", [7, 1001, 32768, 32771])
def test_peaked_and_all_negative_logits_with_the_last_target(kernel_backend, dtype, vocabulary):
    logits = Inputs(dtype).normal(6, vocabulary)
    logits[0] -= 60
    logits[1, -1], logits[2, 0], logits[3, -1] = 40, 40, -40
    targets = torch.tensor([vocabulary - 1] * 4 + [0, PAD]).int()
    case = logits, targets, torch.tensor(128.0)
    assert_close(compare_with_reference(kernel_backend, both_ways, *case), with_autograd(*case))


@every_dtype
@pytest.mark.parametrize("vocabulary", [65, 127, 8259])
def test_logits_split_for_an_odd_vocabulary(kernel_backend, dtype, vocabulary):
    def split_both_ways(backend, logits, targets, d_loss):
        smoothing, width = Smoothing.over_all(0.1, vocabulary), aligned_width(vocabulary)
        split = [part.contiguous() for part in logits.split([width, vocabulary - width], dim=1)]
        results = split_cross_entropy_forward(backend, *split, targets, smoothing, PAD)
        d_split = split_cross_entropy_backward(backend, d_loss, *split, targets, results, smoothing, PAD)
        return results[LOSS], results[NLL], results[CORRECT], torch.cat(d_split, dim=1)

    logits = Inputs(dtype).normal(6, vocabulary)
    logits[0] -= 60
    logits[1, -1], logits[2, 0], logits[3, -1] = 40, 40, -40
    case = logits, torch.tensor([vocabulary - 1] * 4 + [0, PAD]).int(), torch.tensor(128.0)
    assert_close(compare_with_reference(kernel_backend, split_both_ways, *case), with_autograd(*case))


@seeded
@given(
    rows=st.integers(1, 12),
    vocabulary=st.integers(2, 9000),
    dtype=st.sampled_from(FLOAT_DTYPES),
    epsilon=st.sampled_from([0.0, 0.1]),
    overwrite=st.booleans(),
)
def test_any_shape(kernel_backend, rows, vocabulary, dtype, epsilon, overwrite):
    inputs = Inputs(dtype)
    case = inputs.normal(rows, vocabulary, scale=2), inputs.indices(rows, vocabulary), inputs.normal(rows).float()
    compare_with_reference(kernel_backend, both_ways, *case, epsilon, overwrite)


@pytest.mark.parametrize("d_loss", [0.0, 65536.0, [1.0, 0.0, -2.0, 0.5]])
def test_the_upstream_gradient_reaches_the_logits(kernel_backend, d_loss):
    case = Inputs().normal(4, 50), torch.tensor([0, 7, 49, PAD]).int(), torch.tensor(d_loss)
    assert_close(compare_with_reference(kernel_backend, both_ways, *case), with_autograd(*case))


def test_a_loss_beyond_the_range_of_fp16_is_finite(kernel_backend):
    logits = torch.tensor([[6e4, 0, -6e4]], dtype=torch.float16)
    loss, *_ = compare_with_reference(kernel_backend, both_ways, logits, torch.tensor([2]).int(), torch.tensor(1.0), 0)
    assert loss.tolist() == [12e4]


def test_only_the_first_of_equal_maxima_is_correct(kernel_backend):
    targets = torch.tensor([300, 301, 500, 2348]).int()
    logits = torch.zeros(4, 3000).index_fill(1, targets.long(), 1)
    assert compare_with_reference(kernel_backend, both_ways, logits, targets, torch.ones(4))[2].tolist() == [1, 0, 0, 0]


def test_ignored_rows_are_zero_and_bad_targets_are_nan(kernel_backend):
    logits = Inputs().normal(4, 50)
    logits[0] = math.nan
    targets, d_loss = torch.tensor([PAD, 50, -7, 3]).int(), torch.tensor([math.nan, 1, 1, 1])
    loss, _, _, d_logits = compare_with_reference(kernel_backend, both_ways, logits, targets, d_loss)
    assert loss[0] == 0 and not d_logits[0].any()
    assert loss[1:3].isnan().all() and d_logits[1:3].isnan().all() and d_logits[3].isfinite().all()


def test_forbidden_classes_are_harmless_without_smoothing(kernel_backend):
    logits = Inputs().normal(2, 50)
    logits[:, :20] = -math.inf
    case = logits, torch.tensor([20, 49]).int(), torch.tensor(1.0), 0.0
    assert_close(compare_with_reference(kernel_backend, both_ways, *case), with_autograd(*case))
