"""The attention kernels against their reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lsaccel.cuda.kernel import Device
from lsaccel.diagnosis.precompile import KNOWN_DEVICES
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.attention import Heads, Spans, attention_forward
from lsaccel.ops.catalogue import Sizes, list_calls
from lsaccel.ops.contract import NO_DROPOUT, Dropout
from tests.support.attention_cases import (
    GENERAL,
    check,
    forward_and_backward,
    make_case,
    sentence_spans,
    with_position_bias,
)
from tests.support.backends import (
    FLOAT_DTYPES,
    TOLERANCES,
    EmulatedBackend,
    PoisonedCudaBackend,
    assert_close,
    compare_with_reference,
    to_backend,
)
from tests.support.older_card import older_card

SHORT = [1, 31, 32, 33, 2, 17]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_self_attention(kernel_backend, dtype, causal):
    check(kernel_backend, make_case(sentence_spans(SHORT, causal=causal, filler=90), Heads(2, 64), dtype))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_cross_attention_into_a_shared_gradient(kernel_backend, dtype):
    spans = sentence_spans(SHORT, [33, 1, 150, 5, 32, 31], filler=70)
    check(kernel_backend, make_case(spans, Heads(2, 64), dtype, packed=False, kv_start=128))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("gap", [1, 5, 70])
def test_nan_in_padding_does_not_leak(kernel_backend, dtype, gap):
    check(kernel_backend, make_case(sentence_spans([3, 20, 1, 9], gap=gap), Heads(1, 64), dtype))
    spans = sentence_spans([3, 20, 6, 9, 0], [9, 2, 0, 18, 4], gap=gap)
    check(kernel_backend, make_case(spans, Heads(1, 64), dtype, packed=False))


@pytest.mark.parametrize("causal", [False, True])
def test_a_sentence_longer_than_the_window(kernel_backend, causal):
    check(kernel_backend, make_case(sentence_spans([5, 301], causal=causal), Heads(1, 64), torch.float16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("length", [1025, 2049])
def test_long_source_or_target(kernel_backend, dtype, length):
    spans = sentence_spans([length, 3], [2, length])
    check(kernel_backend, make_case(spans, Heads(1, 16), dtype, packed=False))


@pytest.mark.parametrize("size", [16, 32, 48, 80, 128])
def test_head_sizes_on_tensor_cores(kernel_backend, size):
    check(kernel_backend, make_case(sentence_spans([33, 70, 2], filler=3), Heads(3, size), torch.float16))


@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (1, torch.float32),
        (7, torch.float16),
        (24, torch.bfloat16),
        (40, torch.float32),
        (260, torch.float32),
        (264, torch.float32),
    ],
    ids=str,
)
def test_other_head_sizes(kernel_backend, size, dtype):
    check(kernel_backend, make_case(sentence_spans([9, 21, 2], causal=True, gap=1), Heads(3, size), dtype), GENERAL)


def test_unaligned_keys(kernel_backend):
    case = make_case(sentence_spans([9, 4], [5, 12]), Heads(2, 16), torch.float16, packed=False, kv_start=3)
    check(kernel_backend, case, GENERAL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rate", [0.0, 0.6, 1.0])
def test_dropout_rates(kernel_backend, dtype, rate):
    out, *_ = check(kernel_backend, make_case(sentence_spans([20, 7]), Heads(2, 64), dtype, rate=rate))
    assert out.any() == (rate < 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_peaked_and_all_negative_scores(kernel_backend, dtype):
    case = make_case(sentence_spans([40, 40]), Heads(1, 64), dtype)
    case.q[:40, :128] *= 4
    case.q[40:, :64] += 4
    case.q[40:, 64:128] -= 4
    tolerance = 4 * TOLERANCES[dtype]  # scores of about 100 magnify the rounding of their exponents
    compare_with_reference(
        kernel_backend, lambda *args: forward_and_backward(*args)[:2], case._replace(q_bias=None), tolerance=tolerance
    )
    assert all(part.isfinite().all() for part in forward_and_backward(kernel_backend, to_backend(kernel_backend, case)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_an_overflowed_gradient_stays_visible(kernel_backend, dtype):
    case = make_case(sentence_spans([20]), Heads(1, 64), dtype)
    case.d_out[3, 5] = float("inf")
    _, _, *gradients = forward_and_backward(kernel_backend, to_backend(kernel_backend, case))
    assert not any(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(("size", "dtype"), [(64, torch.float16), (64, torch.float32), (260, torch.float32)], ids=str)
@pytest.mark.parametrize("dropout", [NO_DROPOUT, Dropout(0.2, torch.tensor([8]), 1)], ids=["plain", "dropout"])
def test_decoding_over_a_reordered_cache(kernel_backend, size, dtype, dropout):
    generator, heads = torch.Generator().manual_seed(0), Heads(2, size)
    keys = torch.tensor([[80, 81], [0, 37], [0, 37], [5, 5], [100, 170], [40, 56]], dtype=torch.int32)
    q = torch.randn(len(keys), 3 * heads.width, generator=generator).to(dtype)
    cache = torch.full((200, 2 * heads.width), float("nan"), dtype=dtype)
    for begin, end in keys.tolist():
        cache[begin:end] = torch.randn(end - begin, 2 * heads.width, generator=generator)
    out, _ = compare_with_reference(
        kernel_backend, attention_forward, q, cache, Spans(keys, None, True), heads, dropout
    )
    assert out.isfinite().all() and ("DECODING", 1) in kernel_backend.launched[-1].defines


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0), (0, 0)])
def test_no_queries_or_no_keys(kernel_backend, dtype, queries, keys):
    case = to_backend(kernel_backend, make_case(sentence_spans([queries], [keys]), Heads(1, 64), dtype, packed=False))
    results = forward_and_backward(kernel_backend, case)
    assert [len(tensor) for tensor in results] == [queries, 1, queries, keys, keys]
    assert not any(tensor.any() for tensor in (*results, case.q_bias.gradient))


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("arch", "kibibytes"), [(70, 96), (75, 64), (80, 163), (86, 99), (120, 99)])
def test_other_cards(arch, kibibytes, size):
    backend = EmulatedBackend(Device(arch, 2, kibibytes * 1024), both_orders=False)
    check(backend, make_case(sentence_spans([30, 38], causal=True), Heads(1, size), torch.float16))


def test_two_blocks_of_the_backward_pass_fit_a_multiprocessor():
    for device in (KNOWN_DEVICES[arch] for arch in (80, 86, 89, 90, 120)):
        calls = list_calls(device, "float16", Sizes(1024, 4096, 16))
        sizes = [call.shared_memory for call in calls if call.kernel.file == "attention/backward.cu"]
        assert sizes and 2 * (max(sizes) + 1024) <= device.shared_memory + 1024


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("arch", [75, 86])
def test_the_code_of_other_cards_on_this_one(arch, long, size):
    backend = older_card(KNOWN_DEVICES[arch])
    spans = sentence_spans([28, 301, 1, 45, 130], causal=True, gap=2, filler=9)._replace(long=long)
    case = make_case(spans, Heads(3, size), torch.float16)
    check(backend, case)
    check(backend, with_position_bias(case, bidirectional=False))


@pytest.mark.parametrize("size", [64, 128])
def test_tiles_that_share_one_copy_beside_tiles_that_do_not(kernel_backend, size):
    check(kernel_backend, make_case(sentence_spans([28] * 6 + [200, 9]), Heads(1, size), torch.float16))


def test_more_tiles_than_are_prefetched_ahead(kernel_backend):
    check(
        kernel_backend, make_case(sentence_spans([3, 2], [2, 3], filler=780), Heads(2, 16), torch.float16, packed=False)
    )


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=5),
    kind=st.sampled_from(["self", "causal", "cross"]),
    gap=st.sampled_from([0, 0, 2, 19]),
    filler=st.integers(0, 70),
    heads=st.integers(1, 2),
    dtype=st.sampled_from([torch.float16, torch.float16, torch.float32]),
)
def test_any_batch(kernel_backend, lengths, kind, gap, filler, heads, dtype):
    targets, sources = zip(*lengths, strict=True)
    spans = sentence_spans(targets, sources if kind == "cross" else None, kind == "causal", gap, filler)
    check(kernel_backend, make_case(spans, Heads(heads, 16), dtype, packed=kind != "cross", seed=filler))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_long_sentences(dtype, size, causal):
    check(PoisonedCudaBackend(), make_case(sentence_spans([301, 1025, 2049], causal=causal), Heads(2, size), dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["self", "causal", "cross"])
def test_a_training_batch_repeats_bit_for_bit(kind):
    backend = PoisonedCudaBackend()
    targets, sources = torch.randint(10, 50, (2, 140), generator=torch.Generator().manual_seed(0)).tolist()
    spans = sentence_spans(targets, sources if kind == "cross" else None, kind == "causal", filler=200)
    case = make_case(spans, Heads(16, 64), torch.float16, packed=kind != "cross")
    first = check(backend, case)
    for _ in range(5):
        assert_close(forward_and_backward(backend, to_backend(backend, case)), first, tolerance=0)


@pytest.mark.gpu
@pytest.mark.parametrize("decoding", [False, True])
def test_keys_past_two_to_the_31_elements(decoding):
    backend, heads, rows, stride = PoisonedCudaBackend(), Heads(1, 64), (1 << 17) + 20, 1 << 14
    if torch.cuda.mem_get_info()[0] < 3 * rows * stride:
        pytest.skip("needs 6 GiB of free GPU memory")
    case = make_case(sentence_spans([9], [20]), heads, torch.float16, packed=False)
    kv = torch.empty(rows, stride, dtype=torch.float16, device="cuda")
    kv[-20:, -128:] = case.kv.cuda()
    spans = Spans(case.spans.keys.cuda() + rows - 20, None, decoding)
    actual = attention_forward(backend, case.q.cuda(), kv, spans, heads, kv_start=stride - 128)
    assert_close(actual, attention_forward(ReferenceBackend(), case.q, case.kv, case.spans, heads))
