"""The Adam kernels against their references, and both against Adam written out in float64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.adam import Moments, Settings, adam_coefficients, adam_update
from lsaccel.ops.flat_tiles import TILE, cut_into_tiles
from lsaccel.ops.gradient_norm import gradient_norm, square_sums
from tests.support.backends import FLOAT_DTYPES, assert_close, compare_with_reference, relative_error, to_backend

BASE = Settings(learning_rate=0.05, beta1=0.9, beta2=0.98, epsilon=1e-8, weight_decay=0.1)
UNALIGNED = [(1, 1), (2, 3), (5, 1023), (1031, 1025), (2059, 0), (2063, 2 * TILE + 5)]


def problem(dtype, ranges=UNALIGNED, rows=(BASE,), amsgrad=False, **extra):
    """Arguments for `update`. Whatever lies between the ranges has NaN gradients."""
    generator = torch.Generator().manual_seed(len(ranges))
    tiling, size = cut_into_tiles(ranges), max(start + length for start, length in ranges)
    gradients = torch.full((size,), float("nan"), dtype=dtype)
    for start, length in ranges:
        gradients[start : start + length] = torch.randn(length, generator=generator)
    values = torch.randn(size, generator=generator).to(dtype)
    master, first, second, largest = torch.rand(4, tiling.state_size, generator=generator).unbind()
    for (start, length), at in zip(ranges, tiling.state_starts, strict=True):
        master[at : at + length] = values[start : start + length].float() * (1 + 1e-5)
    in_16_bits = dtype != torch.float32
    return {
        "settings": torch.tensor(rows, dtype=torch.float64),
        "steps": torch.arange(len(ranges)) * 3,
        "gradients": gradients,
        "moments": Moments(master if in_16_bits else values, first - 0.5, second, largest if amsgrad else None),
        "copy": values if in_16_bits else None,
        "tiles": torch.from_numpy(tiling.table),
        **extra,
    }


def update(backend, settings, steps, gradients, moments, copy, tiles, groups=None, follow_copy=False, **scaler):
    norm = gradient_norm(backend, square_sums(backend, gradients, tiles, groups))
    coefficients, steps = adam_coefficients(backend, settings, steps, groups=groups, norm=norm, **scaler)
    return steps, *adam_update(backend, coefficients, gradients, moments, copy, tiles=tiles, follow_copy=follow_copy)


def run(backend, arguments):
    return to_backend(ReferenceBackend(), update(backend, **to_backend(backend, arguments)))


def unchanged(arguments):
    return arguments["steps"], arguments["moments"], arguments["copy"]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_ranges_at_unaligned_offsets_are_updated_to_their_ends_and_no_further(kernel_backend, dtype):
    arguments = problem(dtype)
    steps, moments, copy = compare_with_reference(kernel_backend, update, **arguments)
    before, after = (arguments["moments"].weights, moments.weights) if copy is None else (arguments["copy"], copy)
    outside = arguments["gradients"].isnan()
    assert torch.equal(after[outside], before[outside])
    assert torch.equal(steps, arguments["steps"] + 1)
    assert (moments.first != arguments["moments"].first).sum() == sum(length for _, length in UNALIGNED)
    if copy is not None:
        for (start, length), at in zip(UNALIGNED, cut_into_tiles(UNALIGNED).state_starts, strict=True):
            assert torch.equal(copy[start : start + length], moments.weights[at : at + length].to(dtype))


@pytest.mark.parametrize("size", [1, 3, 1023, 1025, TILE + 1])
@pytest.mark.parametrize(
    "row",
    [
        Settings(0.05, 0.9, 0.999, epsilon=0.1, weight_decay=0.2),
        Settings(0.05, 0.9, 0.999, corrected_epsilon=0.1, l2=0.2, gradient_scale=-0.5, max_norm=0.01, clip_epsilon=0.1),
        Settings(0.05, 0.0, 0.0, epsilon=1e-8),
    ],
    ids=["fairseq", "torch", "no-momentum"],
)
def test_a_whole_buffer_follows_the_formula(kernel_backend, row, size):
    arguments = problem(torch.float32, [(0, size)], [row], tiles=None, steps=torch.tensor([4]))
    _, result, _ = compare_with_reference(kernel_backend, update, **arguments)

    w, m, v = (vector.double() for vector in arguments["moments"][:3])
    g = arguments["gradients"].double() * row.gradient_scale
    if row.max_norm:
        g *= min(1.0, row.max_norm / (g.norm() + row.clip_epsilon))
    g += row.l2 * w
    m, v = row.beta1 * m + (1 - row.beta1) * g, row.beta2 * v + (1 - row.beta2) * g * g
    root = (v.sqrt() + row.epsilon) / (1 - row.beta2**5) ** 0.5 + row.corrected_epsilon
    change = -row.learning_rate * (row.weight_decay * w + m / (1 - row.beta1**5) / root)
    assert_close(result[:3], (w + change, m, v), 1e-6)
    assert relative_error(result.weights - w, change) < 1e-4


@pytest.mark.parametrize("max_norm", [0.0, 0.5])
@pytest.mark.parametrize("on_device", [False, True])
def test_every_loss_scale_gives_the_same_update(kernel_backend, max_norm, on_device):
    results = []
    for scale in (1.0, 128.0, 65536.0):
        row = BASE._replace(max_norm=max_norm, gradient_scale=1.0 if on_device else 1 / scale)
        arguments = problem(torch.float16, rows=[row], loss_scale=torch.tensor([scale]) if on_device else None)
        arguments["gradients"] = (arguments["gradients"].float().mul(64).round() / 1024 * scale).half()
        results.append(run(kernel_backend, arguments))
    assert not torch.equal(results[0][1].weights, arguments["moments"].weights)
    assert_close(results[1:], results[:1] * 2, tolerance=0)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_an_overflow_changes_nothing(kernel_backend, dtype, poison):
    arguments = problem(dtype)
    arguments["gradients"][-1] = poison
    assert_close(compare_with_reference(kernel_backend, update, **arguments), unchanged(arguments), tolerance=0)


def test_the_skip_flag_changes_nothing(kernel_backend):
    arguments = problem(torch.float16, skip=torch.ones(1))
    assert_close(compare_with_reference(kernel_backend, update, **arguments), unchanged(arguments), tolerance=0)


def test_groups_have_their_own_settings_and_can_be_left_out(kernel_backend):
    groups = torch.tensor([0, 1, -1, 1, 0, 0], dtype=torch.int32)
    rows = [BASE._replace(max_norm=1.0), BASE._replace(learning_rate=0.0, max_norm=1.0)]
    arguments = problem(torch.float32, rows=rows, groups=groups, amsgrad=True)
    arguments["gradients"][5:1028] = float("nan")
    steps, moments, _ = compare_with_reference(kernel_backend, update, **arguments)
    assert (steps - arguments["steps"]).tolist() == [1, 1, 0, 1, 1, 1]
    moved = moments.weights != arguments["moments"].weights
    assert moved[1] and moved[2063:].float().mean() > 0.99 and not moved[2:2063].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("follow_copy", [False, True])
def test_an_edited_weight_replaces_its_master_only_on_request(kernel_backend, dtype, follow_copy):
    arguments = problem(dtype, [(0, 100)], [BASE._replace(learning_rate=0.0)], follow_copy=follow_copy)
    arguments["copy"][7] = 50.0
    _, moments, _ = compare_with_reference(kernel_backend, update, **arguments)
    expected = arguments["moments"].weights.clone()
    if follow_copy:
        expected[7] = 50.0
    assert torch.equal(moments.weights, expected)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, TILE + 40)), min_size=1, max_size=4))
def test_any_ranges(kernel_backend, gaps_and_lengths):
    ranges, end = [], 0
    for gap, length in gaps_and_lengths:
        ranges.append((end + gap, length))
        end += gap + length
    compare_with_reference(kernel_backend, update, **problem(torch.float16, ranges[::-1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"copy": None}, "need a copy"),
        ({"copy": torch.zeros(3).half()}, "copy must have shape"),
        ({"steps": torch.zeros(6)}, "steps must be int64"),
        ({"settings": torch.zeros(1, 3).double()}, "settings must have shape"),
    ],
)
def test_mismatched_tensors_are_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        update(ReferenceBackend(), **problem(torch.float16, **change))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    from lsaccel.engine.backend import CudaBackend

    ranges, backend = [(2**31 + 3, 1025)], CudaBackend(0)
    tiling = cut_into_tiles(ranges)
    gradients, copy = torch.ones(2, 2**31 + 2048, dtype=torch.float16, device="cuda")
    moments = Moments(*(torch.full((tiling.state_size,), value, device="cuda") for value in (1.0, 0.0, 0.0)))
    rows, steps = torch.tensor([Settings(0.25, 0.9, 0.98)]).double().cuda(), torch.zeros(1).long().cuda()
    update(backend, rows, steps, gradients, moments, copy, torch.from_numpy(tiling.table).cuda())
    assert copy[2**31 + 2 : 2**31 + 1029].tolist() == [1.0] + [0.75] * 1025 + [1.0]
    assert float(gradient_norm(backend, square_sums(backend, gradients))) ** 2 == pytest.approx(2**31 + 2048, abs=1)
