"""Token and position embeddings, with an optional norm before their dropout."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.blocks.sublayer import Context, Saved
from lsaccel.ops.contract import Backend, Parameter, Tensor, value_of
from lsaccel.ops.dropout import apply_dropout
from lsaccel.ops.embedding import embedding_forward
from lsaccel.ops.layer_norm import Norm, layer_norm_backward, layer_norm_forward
from lsaccel.ops.table_gradient import add_table_gradient

_SITE = 0


class Embedding(NamedTuple):
    table: Parameter
    positions: Parameter | None = None  # sinusoids are a table that is not trainable
    scale: float = 1.0
    padding_index: int = -1  # this row of `table` gets no gradient from the look-up
    norm: Norm | None = None
    dropout: float = 0.0
    padding_position: int = -1  # nor does this row of `positions`

    def forward(
        self, backend: Backend, ids: Tensor, positions: Tensor | None, context: Context
    ) -> tuple[Tensor, Saved]:
        """`ids` and `positions` are int32 `[tokens]` rows of the tables, negative for filler."""
        dropout = context.dropout(self.dropout, _SITE)
        operands = (ids, self.table.value, self.scale, positions, value_of(self.positions))
        if self.norm is None:
            return embedding_forward(backend, *operands, dropout), ()
        y, total, statistics = layer_norm_forward(backend, embedding_forward(backend, *operands), self.norm)
        return apply_dropout(backend, y, dropout) if dropout.rate else y, (total, statistics)

    def backward(
        self, backend: Backend, d_y: Tensor, ids: Tensor, positions: Tensor | None, saved: Saved, context: Context
    ) -> None:
        dropout = context.dropout(self.dropout, _SITE)
        if self.norm is not None:
            d_normed = apply_dropout(backend, d_y, dropout) if dropout.rate else d_y
            d_y, _ = layer_norm_backward(backend, d_normed, saved[0], saved[1], self.norm)
            dropout = dropout._replace(rate=0.0)
        with backend.aside(d_y):  # also keeps a tied table's gradient in order with the projection's
            add_table_gradient(backend, d_y, ids, self.table, self.scale, self.padding_index, dropout)
            if self.positions is not None:
                add_table_gradient(backend, d_y, positions, self.positions, 1.0, self.padding_position, dropout)
