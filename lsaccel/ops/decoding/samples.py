"""Two steps of a small search, for the catalogue."""

from __future__ import annotations

import numpy as np

from lsaccel.ops.attention import Heads
from lsaccel.ops.contract import Backend, Tensor, wide
from lsaccel.ops.decoding.attention import decode_cross_attention, decode_self_attention
from lsaccel.ops.decoding.beams import close_step, open_step, trace_back
from lsaccel.ops.decoding.candidates import best_tokens, mix_probabilities
from lsaccel.ops.decoding.history import extend_ancestry, mean_attention
from lsaccel.ops.decoding.sampling import draw_token
from lsaccel.ops.decoding.tables import Rules, Sampling, Tables
from lsaccel.ops.sample_inputs import Inputs, Sizes

_SENTENCES, _BEAM, _VOCABULARY = 2, 2, 40
_ROWS, _ENTRIES = _SENTENCES * _BEAM, 2 * _SENTENCES * _BEAM


def decoding(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    def zeros(*shape: int, dtype: str = "int32") -> Tensor:
        return inputs.tensor(np.zeros(shape), dtype)

    tables = Tables(
        inputs.tensor([[0, 5, 0, 2, 0], [5, 8, 0, 2, 0]], "int32"),
        *(zeros(_SENTENCES, 1), zeros(1, 1), inputs.tensor([0, _SENTENCES, 0, _SENTENCES], "int32")),
        *(inputs.tensor([0, 1], "int32"), inputs.tensor([[0, 2], [-1, -1]] * _SENTENCES, "int32")),
        *(zeros(_ROWS, dtype="float32"), zeros(_ROWS), zeros(1), zeros(_SENTENCES)),
        *(zeros(_ROWS), zeros(_ROWS), zeros(_ROWS), zeros(_ROWS), zeros(_ROWS, 2), zeros(2, _ROWS, 2)),
        *(zeros(_ENTRIES, 2), zeros(_ENTRIES, dtype="float32"), zeros(_ROWS, 3), zeros(_ROWS, 2, dtype="float32")),
    )
    heads, rules, results = Heads(2, sizes.width // sizes.heads), Rules(_BEAM, end=2), []
    cache, memory = inputs.normal(_ENTRIES, 2 * heads.width), inputs.normal(8, 2 * heads.width)
    scores, weights = zeros(_ROWS, 2, 5, dtype=wide(inputs.dtype)), zeros(_ENTRIES, 5, dtype=wide(inputs.dtype))
    mixed = zeros(_ROWS, _VOCABULARY, dtype="float32")
    for _ in range(2):
        open_step(backend, tables, _SENTENCES, _BEAM)
        history = (tables.index, tables.parents, tables.entries, tables.ancestry)
        extend_ancestry(backend, *history)
        qkv, q, logits = (inputs.normal(_ROWS, width) for width in (3 * heads.width, heads.width, _VOCABULARY))
        results.append(decode_self_attention(backend, qkv, cache, *history, heads))
        results.append(decode_cross_attention(backend, q, memory, tables.sources, heads, scores=scores))
        mean_attention(backend, scores, tables.sources, tables.entries, weights, heads.count)
        mix_probabilities(backend, logits, _VOCABULARY, tables.entries, mixed, False, 1.0)
        close_step(backend, best_tokens(backend, logits, _VOCABULARY, tables, rules), tables, rules)
    sampling = Sampling(top_k=5, top_p=0.9)
    candidates = best_tokens(backend, logits, _VOCABULARY, tables, rules._replace(sampling=sampling))
    results.append(
        draw_token(backend, candidates, tables._replace(slots=zeros(_ROWS)), sampling, zeros(1, dtype="int64")).values
    )
    traced = trace_back(backend, inputs.tensor([[_ROWS, 2, 2, 0, 0]], "int32"), zeros(1, dtype="float32"), 2, tables)
    return [*results, weights, mixed, tables.endings, tables.ending_scores, *traced]
