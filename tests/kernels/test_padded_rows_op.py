import pytest
import torch

from lsaccel.ops.padded_rows import narrow_ids, padded_positions, padded_spans
from tests.support.backends import to_backend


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
    spans = padded_spans(kernel_backend, on_device, 5, queries, keys, causal=causal)
    assert torch.equal(attends(spans.keys, 5 * keys), expected)
    assert torch.equal(attends(spans.queries, 5 * queries), expected.T)
    decoding = padded_spans(kernel_backend, on_device, 5, queries, keys, causal=causal, decoding=True)
    assert torch.equal(decoding.keys, spans.keys) and decoding.queries is None


def test_positions_restart_with_each_sentence(kernel_backend):
    assert padded_positions(kernel_backend, 3, 100).tolist() == [*range(100)] * 3


def test_a_huge_id_does_not_wrap_into_the_vocabulary(kernel_backend):
    ids = to_backend(kernel_backend, torch.tensor([0, 7, -100, 2**32 + 5, -(2**32) + 5]))
    assert narrow_ids(kernel_backend, ids).tolist() == [0, 7, -100, 2**31 - 1, 2**31 - 1]
