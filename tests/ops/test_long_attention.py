"""The kernels for long sequences against the reference, and who asks for them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lsaccel.cuda.kernel import Device
from lsaccel.engine.batch.packing import Packing
from lsaccel.fairseq_ext.model.masks import spans_for
from lsaccel.ops.attention import Heads
from tests.support.attention_cases import check, forward_and_backward, make_case, sentence_spans, with_position_bias
from tests.support.backends import (
    FLOAT_DTYPES,
    EmulatedBackend,
    PoisonedCudaBackend,
    assert_close,
    compare_with_reference,
    to_backend,
)

KINDS = ["self", "causal", "cross"]


def long_case(kind, targets, sources=None, heads=None, dtype=torch.float16, gap=0, filler=0, **options):
    spans = sentence_spans(targets, sources if kind == "cross" else None, kind == "causal", gap, filler)
    return make_case(spans._replace(long=True), heads or Heads(1, 64), dtype, packed=kind != "cross", **options)


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_ragged_sentences_with_nan_between_them(kernel_backend, kind, rate):
    check(kernel_backend, long_case(kind, [5, 301, 70], [40, 200, 130], gap=3, filler=140, rate=rate))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_cross_attention_into_a_shared_gradient(kernel_backend, dtype):
    check(kernel_backend, long_case("cross", [70, 0, 3], [129, 9, 0], Heads(2, 64), dtype, kv_start=128))


@pytest.mark.parametrize("size", [16, 48, 80, 128])
def test_head_sizes(kernel_backend, size):
    check(kernel_backend, long_case("self", [133, 2], heads=Heads(3, size), filler=3))


def test_every_weight_dropped(kernel_backend):
    assert not check(kernel_backend, long_case("self", [70], rate=1.0))[0].any()


@pytest.mark.parametrize("slope", [-20.0, 1.0, 20.0])
@pytest.mark.parametrize("size", [48, 64])
def test_scores_that_rise_or_fall_along_the_keys(kernel_backend, slope, size):
    """A rise of 1 stays within the headroom over the first peak, and one of 20 passes it several times."""
    case = long_case("self", [200], heads=Heads(1, size))
    case.q[:, 0], case.q[:, size] = 16, torch.linspace(-slope, slope, 200)
    compare_with_reference(kernel_backend, lambda *args: forward_and_backward(*args)[:2], case._replace(q_bias=None))


@pytest.mark.parametrize("rate", [0.0, 0.1])
@pytest.mark.parametrize("height", [10.25, 11.25, 100.0])
def test_a_late_key_that_towers_over_the_others(kernel_backend, height, rate):
    """Beside the first keys, its weight just fits fp16, just overflows it, or overflows fp32."""
    case = long_case("self", [200], rate=rate)
    case.q[:, :128] = 0
    case.q[:, 0], case.q[150, 64] = 8, height
    compare_with_reference(kernel_backend, lambda *args: forward_and_backward(*args)[:2], case._replace(q_bias=None))


def test_an_overflowed_gradient_stays_visible(kernel_backend):
    case = long_case("self", [130])
    case.d_out[3, 5] = float("inf")
    _, _, *gradients = forward_and_backward(kernel_backend, to_backend(kernel_backend, case))
    assert not any(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (0, 0)])
def test_no_queries_or_no_keys(kernel_backend, queries, keys):
    results = forward_and_backward(kernel_backend, to_backend(kernel_backend, long_case("cross", [queries], [keys])))
    assert [len(tensor) for tensor in results] == [queries, 1, queries, keys, keys]
    assert not any(tensor.any() for tensor in results)


@pytest.mark.parametrize(("arch", "kibibytes"), [(75, 64), (86, 99)])
def test_other_cards(arch, kibibytes):
    backend = EmulatedBackend(Device(arch, 2, kibibytes * 1024), both_orders=False)
    check(backend, long_case("causal", [30, 38], heads=Heads(1, 128)))
    check(backend, with_position_bias(long_case("self", [5, 200], gap=3), bidirectional=True))


def test_a_block_takes_many_tiles_and_goes_round_its_ring(kernel_backend):
    check(kernel_backend, long_case("cross", [130, 3, 260], [40, 600, 2], Heads(2, 64), rate=0.0))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 200), st.integers(1, 200)), min_size=1, max_size=3),
    kind=st.sampled_from(KINDS),
    gap=st.sampled_from([0, 0, 2, 70]),
    filler=st.integers(0, 140),
    size=st.sampled_from([16, 64]),
)
def test_any_batch(kernel_backend, lengths, kind, gap, filler, size):
    targets, sources = zip(*lengths, strict=True)
    check(kernel_backend, long_case(kind, targets, sources, Heads(1, size), gap=gap, filler=filler, seed=filler))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("kind", KINDS)
def test_documents_repeat_bit_for_bit(kind, size, dtype):
    backend, case = PoisonedCudaBackend(), long_case(kind, [301, 1025, 2049], [1024, 700, 512], Heads(2, size), dtype)
    first = check(backend, case)
    for _ in range(3):
        assert_close(forward_and_backward(backend, to_backend(backend, case)), first, tolerance=0)


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (28, 28, (False, False, False)),
        (1024, 60, (True, False, False)),
        (256, 511, (True, False, True)),
        (255, 512, (False, True, False)),
    ],
)
def test_every_maker_of_spans_marks_the_long_ones(source, target, expected):
    cpu = torch.device("cpu")
    encoder, decoder = (Packing.on_device(1, length, cpu) for length in (source, target))
    packed = (encoder.self_spans(cpu, False), decoder.self_spans(cpu, True), decoder.cross_spans(cpu, encoder))
    x, y = torch.empty(source, 1, 1), torch.empty(target, 1, 1)
    stock = (spans_for(None, x, x), spans_for(None, y, y, causal=True), spans_for(None, y, x))
    for spans in (packed, stock):
        assert tuple(each.long for each in spans) == expected
