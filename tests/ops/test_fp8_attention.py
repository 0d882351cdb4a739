"""Attention that writes FP8 gives the bytes that a cast of its 16-bit results would."""

import functools

import pytest
import torch

from lsaccel.cuda.kernel import Device
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.attention import Heads, attention_backward, attention_forward, run_launch
from lsaccel.ops.contract import Parameter
from lsaccel.ops.fp8.attention import backward_in_fp8, forward_in_fp8, writes_fp8
from lsaccel.ops.fp8.cast import FIRST_ARCH, pitch_for
from lsaccel.ops.fp8.formats import E4M3, E5M2
from lsaccel.ops.fp8.kv_gradient import NOTES_PITCH, KvGradient, settle_kv_gradient
from tests.support.attention_cases import make_case, sentence_spans, with_position_bias
from tests.support.backends import EmulatedBackend, PoisonedCudaBackend, assert_close, to_backend
from tests.support.fp8 import TYPES, values


@pytest.fixture
def backend(kernel_backend):
    if kernel_backend.device.arch < FIRST_ARCH:
        pytest.skip("needs a card with FP8")
    return kernel_backend


def case_of(kind, targets, sources=None, heads=None, dtype=torch.float16, gap=2, filler=3, long=False, **options):
    spans = sentence_spans(targets, sources if kind == "cross" else None, kind == "causal", gap, filler)._replace(
        long=long
    )
    return make_case(spans, heads or Heads(2, 64), dtype, packed=kind != "cross", **options)


def attend(backend, case, in_fp8):
    """Returns `out` and `d_q`, in FP8 by rows and by columns, and then all the results that stay in 16 bits."""
    case = to_backend(backend, case)
    forward, backward = (forward_in_fp8, backward_in_fp8) if in_fp8 else (run_launch, run_launch)
    inputs, options = (case.q, case.kv), (case.spans, case.heads, case.dropout, case.kv_start)
    out, log_sum_exp, *layouts = attention_forward(backend, *inputs, *options, case.position_bias, run=forward)
    biases = case.q_bias, case.position_bias
    d_q, d_kv = attention_backward(
        backend, case.d_out, *inputs, out, log_sum_exp, *options, case.d_kv, *biases, run=backward
    )
    return layouts or out, d_q, (out, log_sum_exp, d_kv, biases)


def assert_is_cast_of(layouts, matrix, format_, slack=0.0):
    """`slack` is for the elements that are rounded twice, as a share of the scale."""
    by_rows, by_columns = layouts
    scaled = matrix.cpu().float() / by_rows.scale.cpu()
    assert 1 <= scaled.abs().max() <= format_.largest
    assert (by_rows.data.cpu().view(TYPES[format_]).float() - scaled.to(TYPES[format_]).float()).abs().max() <= slack
    assert torch.equal(by_columns.data[:, : len(matrix)], by_rows.data.t())
    assert by_columns.data.shape[1] == pitch_for(len(matrix)) and not (by_columns.data[:, len(matrix) :] & 0x7F).any()


def check(backend, case):
    """Returns the two scales."""
    *matrices, others = attend(backend, case, in_fp8=False)
    *factors, own_others = attend(backend, case, in_fp8=True)
    assert_close(own_others, others, tolerance=0)
    for layouts, matrix, format_ in zip(factors, matrices, (E4M3, E5M2), strict=True):
        assert_is_cast_of(layouts, matrix, format_)
    return [by_rows.scale.item() for by_rows, _ in factors]


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [("self", torch.float16, {}), ("causal", torch.bfloat16, {}), ("cross", torch.float16, {"kv_start": 128})],
)
@pytest.mark.parametrize("long", [False, True])
def test_ragged_sentences_with_nan_between_them(backend, kind, dtype, options, long):
    case = case_of(kind, [5, 100, 31], [40, 150, 90], dtype=dtype, long=long, **options)
    reference = ReferenceBackend()
    reference.device = backend.device
    scales, references = check(backend, case), attend(reference, case, in_fp8=True)
    assert scales == [by_rows.scale.item() for by_rows, _ in references[:2]]
    for own, wanted, format_ in zip(attend(backend, case, in_fp8=True), references, (E4M3, E5M2), strict=False):
        assert_close(values(own[0], format_), values(wanted[0], format_), tolerance=0.05)


@pytest.mark.parametrize(
    ("size", "long"), [(16, False), (48, False), (80, False), (128, False), (48, True), (64, True), (128, True)]
)
def test_head_sizes_and_a_position_bias(backend, size, long):
    check(backend, with_position_bias(case_of("self", [20, 9], heads=Heads(3, size), long=long), bidirectional=True))


@pytest.mark.parametrize("long", [False, True])
def test_a_card_with_less_shared_memory(long):
    check(EmulatedBackend(Device(89, 2, 99 << 10), both_orders=False), case_of("causal", [90, 45], long=long))


@pytest.mark.parametrize("kind", ["self", "cross"])
@pytest.mark.parametrize(("size", "long"), [(64, False), (64, True), (48, True)])
def test_an_outlier_that_the_sample_misses_is_not_clipped(backend, kind, size, long):
    """Every other row of `d_out` is sampled, and the values of each sentence's middle key."""
    case = case_of(kind, [2, 62], [3, 70], Heads(2, size), torch.bfloat16, gap=0, filler=0, long=long)
    before = check(backend, case)
    (case.q if case.kv is None else case.kv)[0, -1] = case.d_out[1, 0] = 2**24
    assert all(new > old * 2**8 for old, new in zip(before, check(backend, case), strict=True))


def test_results_far_smaller_than_the_sample_keep_their_range(backend):
    case = case_of("cross", [64], [9], dtype=torch.bfloat16, gap=0, filler=0, rate=0.0)
    before = check(backend, case)
    case.kv[:, 128:] *= 2**-20
    case.q[:, ::64], case.kv[4, :128:64], case.kv[4, 128:] = 4, -100, 1  # no query attends to the middle key
    assert all(new < old * 2**-8 for old, new in zip(before, check(backend, case), strict=True))


@pytest.mark.parametrize("place", ["q", "d_out"])
@pytest.mark.parametrize("long", [False, True])
def test_a_value_that_is_not_finite_spoils_the_scale(backend, place, long):
    case = case_of("self", [40, 30], long=long)
    getattr(case, place)[45, -1] = torch.inf
    out, d_q, _ = attend(backend, case, in_fp8=True)
    assert [bool(by_rows.scale.isnan()) for by_rows, _ in (out, d_q)] == [place == "q", True]


def check_shared_kv_gradient(backend, case, factors, casts_d_q):
    """Each layer has the same keys and values, and `d_out` times its factor."""
    case, layers, width = to_backend(backend, case), len(factors), 2 * case.heads.width
    kv, options = case.kv.repeat(1, layers), (case.spans, case.heads, case.dropout)
    (rows, columns), d_kv = kv.shape, torch.empty_like(kv)
    layouts = (backend.empty(shape, torch.uint8) for shape in ((rows, columns), (columns, pitch_for(rows))))
    bias = Parameter(kv.new_zeros(columns), gradient=kv.new_ones(columns), filled=True)
    gradient = KvGradient(*layouts, backend.empty((layers, NOTES_PITCH), torch.float32), bias)
    run = functools.partial(backward_in_fp8, casts_d_q=casts_d_q, kv=gradient)
    out, log_sum_exp = attention_forward(backend, case.q, kv, *options)
    for layer, factor in reversed(list(enumerate(factors))):
        inputs = backend, case.d_out * factor, case.q, kv, out, log_sum_exp, *options, layer * width, d_kv
        (own, _), (wanted, _) = attention_backward(*inputs, run=run), attention_backward(*inputs)
        assert_close(values(own[0], E5M2) if casts_d_q else own, wanted, tolerance=0.1 * casts_d_q)
    assert_is_cast_of(settle_kv_gradient(backend, gradient), d_kv, E5M2, slack=2**-16)
    assert_close(bias.gradient, d_kv.double().sum(0) + 1)


@pytest.mark.parametrize("factors", [(1, 2, 1), (2**20, 1), (2**-20, 1, 0), (2**-30, 2**-40, 0), (0, 1)], ids=str)
def test_layers_that_share_a_gradient_end_with_one_scale(backend, factors):
    case = case_of("cross", [20, 9], [40, 30], Heads(1, 16), torch.bfloat16)
    check_shared_kv_gradient(backend, case, factors, casts_d_q=False)


@pytest.mark.parametrize(
    ("size", "long", "casts_d_q"), [(64, False, False), (64, False, True), (64, True, True), (80, True, False)]
)
@pytest.mark.parametrize("lengths", [([5, 100], [150, 31]), ([150, 31], [5, 40])], ids=["more keys", "more queries"])
def test_each_kernel_writes_the_gradient_of_keys_and_values(backend, size, long, casts_d_q, lengths):
    case = case_of("cross", *lengths, Heads(2, size), torch.bfloat16, long=long)
    check_shared_kv_gradient(backend, case, (2**20, 1), casts_d_q)


def test_the_kernel_without_tensor_cores_is_not_asked_to_write_fp8():
    backend = EmulatedBackend()
    assert [writes_fp8(backend, "float16", Heads(2, size)) for size in (24, 64, 128, 256)] == [False, True, True, False]
    with pytest.raises(ValueError, match="only attention on tensor cores"):
        attend(backend, case_of("self", [9], heads=Heads(2, 24)), in_fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
@pytest.mark.parametrize("outlier", [1, 2**20])
@pytest.mark.parametrize(("size", "long"), [(64, False), (128, False), (64, True), (128, True)])
def test_a_batch_that_fills_the_card(kind, outlier, size, long):
    if (backend := PoisonedCudaBackend()).device.arch < FIRST_ARCH:
        pytest.skip("needs a card with FP8")
    lengths = [300 + n * 70 % 900 for n in range(12)] if long else [3 + n * 7 % 90 for n in range(170)]
    case = case_of(kind, lengths, lengths[::-1], Heads(1024 // size, size), torch.bfloat16, gap=0, filler=50, long=long)
    case.d_out[1] *= outlier
    (case.q if case.kv is None else case.kv)[0, -1] *= outlier
    assert check(backend, case) == check(backend, case)
