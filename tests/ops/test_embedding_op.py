import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from lsaccel.ops.contract import Parameter
from lsaccel.ops.embedding import embedding_forward
from lsaccel.ops.table_gradient import add_table_gradient
from tests.support.backends import FLOAT_DTYPES, PoisonedCudaBackend, assert_close, compare_with_reference, to_backend
from tests.support.op_inputs import REFERENCE, Inputs, dropout, every_dtype, leaves, mask_of, seeded

SCALE, PAD, POSITIONS = 3.5, 1, 9


def both_ways(backend, ids, table, positions, position_table, d_y, drop):
    y = embedding_forward(backend, ids, table.value, SCALE, positions, position_table and position_table.value, drop)
    add_table_gradient(backend, d_y, ids, table, SCALE, PAD, drop)
    if position_table:
        add_table_gradient(backend, d_y, positions, position_table, dropout=drop)
    return y, table.gradient


def make(dtype, rows, width, vocabulary, positioned=True, rate=0.2):
    inputs = Inputs(dtype)
    return {
        "ids": inputs.indices(rows, vocabulary),
        "table": inputs.parameter(vocabulary, width),
        "positions": inputs.indices(rows, POSITIONS) if positioned else None,
        "position_table": inputs.parameter(POSITIONS, width) if positioned else None,
        "d_y": inputs.normal(rows, width),
        "drop": dropout(rate),
    }


def test_reference_matches_autograd():
    case = make(torch.float64, 40, 21, 7)
    table, position_table = leaves(case["table"].value, case["position_table"].value)
    expected = SCALE * F.embedding(case["ids"], table, PAD) + F.embedding(case["positions"], position_table)
    expected = expected * mask_of(case["drop"], expected)
    expected.backward(case["d_y"])
    actual = both_ways(REFERENCE, **case)
    assert_close((actual, case["position_table"].gradient), (expected, table.grad, position_table.grad))


@every_dtype
@pytest.mark.parametrize("width", [37, 512])
def test_kernel_matches_reference(kernel_backend, dtype, width):
    compare_with_reference(kernel_backend, both_ways, **make(dtype, 90, width, 30))


@seeded
@given(
    rows=st.integers(1, 200),
    width=st.sampled_from([37, 512]),
    vocabulary=st.sampled_from([1, 3, 7, 1001]),
    dtype=st.sampled_from(FLOAT_DTYPES),
    positioned=st.booleans(),
    rate=st.sampled_from([0.0, 0.1]),
)
def test_any_shape(kernel_backend, rows, width, vocabulary, dtype, positioned, rate):
    compare_with_reference(kernel_backend, both_ways, **make(dtype, rows, width, vocabulary, positioned, rate))


def test_a_frequent_token_is_summed_in_fp32(kernel_backend):
    case = make(torch.bfloat16, 600, 37, 3, positioned=False, rate=0) | {"ids": torch.full((600,), 2).int()}
    case["d_y"].fill_(1)
    _, gradient = compare_with_reference(kernel_backend, both_ways, **case)
    assert_close(gradient, torch.tensor([0, 0, 600 * SCALE])[:, None].expand(3, 37))


def shuffled(counts):
    ids = torch.tensor(list(counts)).repeat_interleave(torch.tensor(list(counts.values())))
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))].int()


@pytest.mark.parametrize("runs", [(63, 1, 64, 2), (64, 65, 1), (1, 127, 129, 31), (30, 0, 600, 35, 64)], ids=str)
def test_runs_of_one_id_across_blocks(kernel_backend, runs):
    case = make(torch.float32, sum(runs), 72, len(runs) + 2) | {"ids": shuffled(dict(enumerate(runs, 2)))}
    compare_with_reference(kernel_backend, both_ways, **case)


@pytest.mark.parametrize(("width", "dtype"), [(72, torch.float32), (1032, torch.float16)], ids=str)
def test_rare_common_and_frequent_ids(kernel_backend, width, dtype):
    # Ids 128 apart share a family, and those 32 apart a group of blocks.
    ids = shuffled({PAD: 40, 2: 1, 130: 12, 3: 13, 131: 70, 4: 104, 5: 105, 133: 400, 37: 300})
    case = make(dtype, len(ids), width, 134, positioned=False) | {"ids": ids}
    compare_with_reference(kernel_backend, both_ways, **case)


@pytest.mark.parametrize("rows", [127, 128, 129, 4096, 4099, 131_072 + 200])
def test_ids_in_every_word_of_the_marks(kernel_backend, rows):
    case = make(torch.float32, rows, 8, 7, positioned=False)
    case["ids"][:] = -1
    case["ids"][::97], case["ids"][5 :: rows // 20], case["ids"][[0, rows // 2, -1]] = 2, 3, 4
    compare_with_reference(kernel_backend, both_ways, **case)


def test_frequent_ids_at_both_ends_of_a_large_table(kernel_backend):
    ids = shuffled({0: 120, 1030: 120, 33_023: 120, 20_000: 20, 32_999: 2})
    case = make(torch.float32, len(ids), 8, 33_024, positioned=False) | {"ids": ids}
    compare_with_reference(kernel_backend, both_ways, **case)


def test_no_rows_give_a_gradient_of_zeros(kernel_backend):
    assert not compare_with_reference(kernel_backend, both_ways, **make(torch.float32, 0, 37, 7))[1].any()


@pytest.mark.gpu
def test_a_large_skewed_batch_repeats_bit_for_bit():
    backend, case = PoisonedCudaBackend(), make(torch.float16, 20_000, 1024, 32_768)
    case["ids"] = (1 / torch.arange(2, 32_770)).multinomial(20_000, True, generator=torch.Generator()).int()
    first = compare_with_reference(backend, both_ways, **case)
    for _ in range(5):
        assert_close(both_ways(backend, **to_backend(backend, case)), first, tolerance=0)


def test_a_tied_table_keeps_the_gradient_that_it_has(kernel_backend):
    case = make(torch.float32, 50, 37, 7)
    _, alone = compare_with_reference(kernel_backend, both_ways, **case)
    earlier = Inputs(seed=1).normal(7, 37)
    for filled in (True, False):
        case["table"] = Parameter(case["table"].value, gradient=earlier, filled=filled)
        assert_close(compare_with_reference(kernel_backend, both_ways, **case)[1], alone + earlier * filled)


def test_filler_rows_are_zero_and_add_nothing(kernel_backend):
    case = make(torch.float32, 20, 37, 7, positioned=False)
    real = case | {"ids": case["ids"][:12], "d_y": case["d_y"][:12]}
    case["ids"][12:], case["d_y"][12:] = -1, math.nan
    y, gradient = compare_with_reference(kernel_backend, both_ways, **case)
    assert not y[12:].any()
    assert_close((y[:12], gradient), compare_with_reference(kernel_backend, both_ways, **real), tolerance=0)


def test_an_index_past_its_table_gives_nan_and_no_wild_access(kernel_backend):
    case = make(torch.float32, 6, 37, 7)
    case["ids"][0], case["ids"][1], case["positions"][2], case["positions"][3] = 7, 2**31 - 1, POSITIONS, -1
    y, gradient = compare_with_reference(kernel_backend, both_ways, **case)
    assert y[:4].isnan().all() and y[4:].isfinite().all() and gradient.isfinite().all()


def test_ids_of_another_type_are_refused():
    with pytest.raises(TypeError, match="ids must be int32"):
        embedding_forward(REFERENCE, torch.arange(3), torch.ones(3, 8))
