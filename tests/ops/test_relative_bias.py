"""Attention with T5's relative position bias and its own scale of the scores."""

import numpy as np
import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.attention import Heads, RelativeBias, Spans, attention_forward
from tests.support.attention_cases import check, forward_and_backward, make_case, sentence_spans, with_position_bias
from tests.support.backends import PoisonedCudaBackend, assert_close, compare_with_reference, to_backend

REFERENCE = ReferenceBackend()


def biased_case(lengths, causal, dtype, heads=Heads(2, 64, 0.2), long=False, rate=0.1, **buckets):  # noqa: B008
    spans = sentence_spans(lengths, causal=causal, gap=1, filler=5)._replace(long=long)
    return with_position_bias(make_case(spans, heads, dtype, rate=rate), not causal, **buckets)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_buckets_are_those_of_transformers(bidirectional):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    distances = np.arange(-300, 300)
    for number in (4, 7, 8, 16, 32, 33, 64, 128):
        for reach in (65, 100, 128, 200, 256):
            wanted = t5.T5Attention._relative_position_bucket(torch.tensor(distances), bidirectional, number, reach)
            assert RelativeBias.check(number, bidirectional, reach).of(distances).tolist() == wanted.tolist()


@pytest.mark.parametrize(("buckets", "max_distance"), [(2, 128), (32, 8), (32, 257), (130, 128)])
def test_other_sizes_are_refused(buckets, max_distance):
    with pytest.raises(ValueError, match=f"but got {buckets} and {max_distance}"):
        RelativeBias.check(buckets, True, max_distance)


@pytest.mark.parametrize("causal", [False, True])
def test_reference_matches_autograd(causal):
    case = biased_case([150, 1, 9], causal, torch.float64, Heads(3, 5, 1.0), rate=0.0)
    qkv, table = case.q.nan_to_num().requires_grad_(), case.position_bias.table.value.clone().requires_grad_()
    q, k, v = qkv.view(-1, 3, 3, 5).permute(1, 2, 0, 3)
    row = torch.arange(len(qkv))
    attends = (row >= case.spans.keys[:, :1]) & (row < case.spans.keys[:, 1:])
    scores = q @ k.mT + table[case.position_bias.buckets().of((row - row[:, None]).numpy())].permute(2, 0, 1)
    wanted = (scores.masked_fill(~attends, -1e30).softmax(2) * attends @ v).transpose(0, 1).flatten(1)
    wanted.backward(case.d_out.nan_to_num())
    out, _, *gradients = forward_and_backward(REFERENCE, case)
    forward_and_backward(REFERENCE, case)  # a second layer that shares the table
    assert_close((out, torch.cat(gradients, 1), case.position_bias.table.gradient), (wanted, qkv.grad, 2 * table.grad))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dtype", "long"), [(torch.float32, False), (torch.bfloat16, False), (torch.float16, True)], ids=str
)
def test_kernels(kernel_backend, dtype, long, causal):
    check(kernel_backend, biased_case([28, 33, 1, 170, 17], causal, dtype, long=long))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("buckets", "max_distance"), [(7, 5), (128, 256)])
def test_other_buckets(kernel_backend, dtype, buckets, max_distance):
    check(kernel_backend, biased_case([70, 9], False, dtype, Heads(1, 128), buckets=buckets, max_distance=max_distance))


def test_a_frozen_table_gets_no_gradient(kernel_backend):
    case = to_backend(kernel_backend, biased_case([20], False, torch.bfloat16))
    case.position_bias.table.trainable = False
    assert forward_and_backward(kernel_backend, case)[2].isfinite().all()
    assert case.position_bias.table.gradient is None


@pytest.mark.parametrize("decoding", [False, True])
def test_a_cache_gives_the_rows_of_the_whole_pass(kernel_backend, decoding):
    case = biased_case([140, 7], True, torch.float16, rate=0.0)
    rows, width = torch.tensor([148, 1, 60, 140, 0]), case.heads.width
    spans, options = Spans(case.spans.keys[rows], None, decoding), {"position_bias": case.position_bias}
    out, _ = compare_with_reference(
        kernel_backend, attention_forward, case.q[rows], case.q[:, width:].clone(), spans, case.heads, **options
    )
    assert_close(out, forward_and_backward(REFERENCE, case)[0][rows])


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "long"), [(torch.float32, False), (torch.bfloat16, False), (torch.bfloat16, True)])
def test_the_gradient_repeats_bit_for_bit(dtype, long):
    backend, case = PoisonedCudaBackend(), biased_case([30] * 50 + [700], False, dtype, Heads(12, 64, 0.2), long)
    check(backend, case)
    runs = [to_backend(backend, case) for _ in range(3)]
    for run in runs:
        forward_and_backward(backend, run)
        assert torch.equal(run.position_bias.table.gradient, runs[0].position_bias.table.gradient)
