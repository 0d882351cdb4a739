"""Token and position embeddings, with an optional norm before their dropout."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from lsaccel.blocks.sublayer import Context, Saved
from lsaccel.ops.contract import Backend, Parameter, Tensor, value_of
from lsaccel.ops.dropout import apply_dropout
from lsaccel.ops.embedding import embedding_forward
from lsaccel.ops.layer_norm import Norm, layer_norm_backward, layer_norm_forward
from lsaccel.ops.table_gradient import add_table_gradient

_SITE = 0


class TableAdapter(Protocol):
    """A term that is added to a table's rows. Each kind is a `NamedTuple`, so that its parameters can be found."""

    def look_up(self, backend: Backend, ids: Tensor, y: Tensor, scale: float) -> Tensor:
        """`y` plus `scale` times the term, which is zero for filler."""

    def look_up_backward(self, backend: Backend, ids: Tensor, d_y: Tensor, scale: float, padding_index: int) -> None:
        """Adds to the gradients of its parameters."""


class Embedding(NamedTuple):
    table: Parameter
    positions: Parameter | None = None  # sinusoids are a table that is not trainable
    scale: float = 1.0
    padding_index: int = -1  # this row of `table` gets no gradient from the look-up
    norm: Norm | None = None
    dropout: float = 0.0
    padding_position: int = -1  # nor does this row of `positions`
    adapters: tuple[TableAdapter, ...] = ()
    headroom: int = 0  # the output is stored divided by two to this power; see `blocks.headroom`

    def forward(
        self, backend: Backend, ids: Tensor, positions: Tensor | None, context: Context
    ) -> tuple[Tensor, Saved]:
        """`ids` and `positions` are int32 `[tokens]` rows of the tables, negative for filler."""
        dropout, scale, saved = context.dropout(self.dropout, _SITE), self.scale / 2**self.headroom, Saved()
        operands = (ids, self.table.value, scale, positions, value_of(self.positions))
        if self.norm is None and not self.adapters:
            return embedding_forward(backend, *operands, dropout), saved
        y = embedding_forward(backend, *operands)
        for adapter in self.adapters:
            y = adapter.look_up(backend, ids, y, scale)
        if self.norm is not None:
            normed = layer_norm_forward(backend, y, self.norm)
            y, saved = normed.output, normed[1:]
        return apply_dropout(backend, y, dropout) if dropout.rate else y, saved

    def backward(
        self, backend: Backend, d_y: Tensor, ids: Tensor, positions: Tensor | None, saved: Saved, context: Context
    ) -> None:
        dropout = context.dropout(self.dropout, _SITE)
        if dropout.rate and (self.norm is not None or self.adapters):
            d_y, dropout = apply_dropout(backend, d_y, dropout), dropout._replace(rate=0.0)
        if self.norm is not None:
            d_y, _ = layer_norm_backward(backend, d_y, saved[0], saved[1], self.norm)
        for adapter in self.adapters:
            adapter.look_up_backward(backend, ids, d_y, self.scale, self.padding_index)
        with backend.aside(d_y):  # also keeps a tied table's gradient in order with the projection's
            add_table_gradient(backend, d_y, ids, self.table, self.scale, self.padding_index, dropout)
            if self.positions is not None:
                add_table_gradient(backend, d_y, positions, self.positions, 1.0, self.padding_position, dropout)
