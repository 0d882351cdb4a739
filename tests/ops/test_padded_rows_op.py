import pytest
import torch

from lsaccel.ops.padded_rows import narrow_ids, padded_bounds, padded_positions
from lsaccel.ops.spans import cross_spans, decoding_spans, self_spans
from tests.support.backends import compare_with_reference, to_backend


def attends(spans, rows):
    return torch.stack([(begin <= torch.arange(rows)) & (torch.arange(rows) < end) for begin, end in spans.cpu()])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [None, [0, 3, 99, -1, 1]])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (70, 70), (2, 9), (9, 4)])
def test_spans_describe_the_mask_from_both_sides(kernel_backend, queries, keys, lengths, causal):
    real = torch.arange(keys) < torch.tensor(lengths or [keys] * 5)[:, None]
    order = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if causal else keys)
    expected = torch.block_diag(*(order & row for row in real))
    on_device = lengths and to_backend(kernel_backend, torch.tensor(lengths))
    own, other = padded_bounds(kernel_backend, None, 5, queries), padded_bounds(kernel_backend, on_device, 5, keys)
    decoding = decoding_spans(kernel_backend, own, 5 * queries, other, causal)
    assert torch.equal(attends(decoding.keys, 5 * keys), expected) and decoding.queries is None
    training = [] if causal else [cross_spans(kernel_backend, own, 5 * queries, other, 5 * keys)]
    if queries == keys:
        training.append(self_spans(kernel_backend, other, 5 * keys, causal))
    for spans in training:
        assert torch.equal(attends(spans.keys, 5 * keys), expected)
        assert torch.equal(attends(spans.queries, 5 * queries), expected.T)


def test_positions_restart_with_each_sentence(kernel_backend):
    assert padded_positions(kernel_backend, 3, 100).tolist() == [*range(100)] * 3


def test_a_huge_or_negative_id_lands_past_every_vocabulary_unless_it_is_ignored(kernel_backend):
    values, past = torch.tensor([0, 7, -100, -1, 2**32 + 5, -(2**32) + 5]), 2**31 - 1
    assert narrow_ids(kernel_backend, to_backend(kernel_backend, values)).tolist() == [0, 7, *[past] * 4]
    assert compare_with_reference(kernel_backend, narrow_ids, values, -100).tolist() == [0, 7, -100, *[past] * 3]
