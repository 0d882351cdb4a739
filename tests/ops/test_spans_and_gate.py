"""The kernel that makes attention's spans, and LayerDrop's gate."""

import numpy as np
import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.engine.batch.packing import Packing
from lsaccel.ops.gate import apply_gate
from lsaccel.ops.spans import NO_SENTENCE, cross_spans, self_spans
from tests.support.backends import FLOAT_DTYPES, compare_with_reference

TARGET = np.array([[1, 1, 1, 1], [0, 0, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0]] * 10, dtype=bool)
SOURCE = np.array([[0, 1, 0], [1, 1, 1], [1, 1, 0], [0, 0, 0]] * 10, dtype=bool)
FILLER_ROWS = 5


def layout(kind, real):
    """Bounds with unused ones after them, and each row's sentence and whether it is a key."""
    packing = getattr(Packing, kind)(real)
    bounds = torch.tensor(np.concatenate([packing.bounds, np.full((3, 4), NO_SENTENCE)]), dtype=torch.int32)
    sentences = packing.select(np.arange(len(real))[:, None].repeat(real.shape[1], axis=1))
    return bounds, np.append(sentences, [-1] * FILLER_ROWS), np.append(packing.select(real), [False] * FILLER_ROWS)


def assert_spans_say(spans, visible):
    for span, expected in ((spans.keys, visible), (spans.queries, visible.T)):
        columns = np.arange(expected.shape[1])
        assert ((span[:, :1].numpy() <= columns) & (columns < span[:, 1:].numpy()) == expected).all()


@pytest.mark.parametrize("kind", ["packed", "padded"])
def test_spans_are_the_masks_of_self_and_cross_attention(kind, kernel_backend):
    (bounds, sentence, is_key), (source, source_sentence, is_source_key) = layout(kind, TARGET), layout(kind, SOURCE)
    for causal in (False, True):
        visible = (sentence[:, None] == sentence) & is_key
        spans = compare_with_reference(kernel_backend, self_spans, bounds, len(sentence), causal)
        assert_spans_say(spans, np.tril(visible) if causal else visible)
    spans = compare_with_reference(kernel_backend, cross_spans, bounds, len(sentence), source, len(source_sentence))
    assert_spans_say(spans, (sentence[:, None] == source_sentence) & is_source_key)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_gate_passes_one_input_and_nothing_of_the_other(dtype, kernel_backend):
    gates, x, junk = torch.tensor([0, 1], dtype=torch.int32), torch.randn(23, 131).to(dtype), torch.nan
    junk = torch.full_like(x, junk)
    for index, inputs, expected in ((1, (x, junk), x), (0, (junk, x), x), (0, (junk, None), torch.zeros_like(x))):
        assert torch.equal(compare_with_reference(kernel_backend, apply_gate, gates, index, *inputs), expected)
        assert torch.equal(apply_gate(ReferenceBackend(), gates, index, *inputs), expected)
