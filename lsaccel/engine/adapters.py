"""Adapters of a token table. They touch few rows, so PyTorch's own indexing serves, which a graph records too.

Their weights and gradients are in fp32, whatever the pass's type.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from lsaccel.ops.contract import Backend, Dropout, Parameter
from lsaccel.ops.table_gradient import add_table_gradient


class LowRankTable(NamedTuple):
    """LoRA on a look-up: the table gains `scale * (up @ down).T`."""

    down: Parameter  # [rank, vocabulary]
    up: Parameter  # [width, rank]
    scale: float

    def look_up(self, backend: Backend, ids: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor:
        return y.add_(self._low(ids) @ self.up.value.T, alpha=scale)

    def look_up_backward(
        self, backend: Backend, ids: torch.Tensor, d_y: torch.Tensor, scale: float, padding_index: int
    ) -> None:
        d_y = scale * d_y.to(self.up.value.dtype)
        _add_gradient(self.up, d_y.T @ self._low(ids))
        columns = Parameter(self.down.value.T, self.down.trainable)
        add_table_gradient(backend, d_y @ self.up.value, ids, columns, self.scale, padding_index)
        if columns.gradient is not None:
            _add_gradient(self.down, columns.gradient.T)

    def _low(self, ids: torch.Tensor) -> torch.Tensor:
        return self.down.value.T.index_select(0, ids.clamp(min=0)) * (ids >= 0)[:, None] * self.scale


class NewTokens(NamedTuple):
    """Trained `rows` in the place of a frozen table's rows `ids`, for a look-up or for an output projection.

    What it adds is their difference from the table's.
    """

    rows: Parameter
    ids: Parameter  # int64
    table: Parameter
    first: int = 0  # the token of the projection's first column

    def look_up(self, backend: Backend, ids: torch.Tensor, y: torch.Tensor, scale: float) -> torch.Tensor:
        return y.add_(self._matches(ids) @ self._difference(), alpha=scale)

    def look_up_backward(
        self, backend: Backend, ids: torch.Tensor, d_y: torch.Tensor, scale: float, padding_index: int
    ) -> None:
        matches = self._matches(ids.masked_fill(ids == padding_index, -1))
        _add_gradient(self.rows, scale * (matches.T @ d_y.to(matches.dtype)))

    def part(self, columns: slice) -> NewTokens:
        return self._replace(first=self.first + columns.start)

    def forward(
        self, backend: Backend, x: torch.Tensor, y: torch.Tensor, masks: Dropout, scale: float
    ) -> tuple[torch.Tensor, None]:
        columns, inside = self._columns(y)
        return y.index_add_(1, columns, x @ self._difference().to(x.dtype).T * inside, alpha=scale), None

    def backward(
        self,
        backend: Backend,
        x: torch.Tensor,
        saved: None,
        d_y: torch.Tensor,
        d_x: torch.Tensor | None,
        masks: Dropout,
    ) -> torch.Tensor | None:
        columns, inside = self._columns(d_y)
        d_new = d_y.index_select(1, columns) * inside
        _add_gradient(self.rows, d_new.T @ x)
        return None if d_x is None else d_x.addmm_(d_new, self._difference().to(x.dtype))

    def _matches(self, ids: torch.Tensor) -> torch.Tensor:
        return (ids[:, None] == self.ids.value).to(self.rows.value.dtype)

    def _difference(self) -> torch.Tensor:
        return self.rows.value - self.table.value.index_select(0, self.ids.value)

    def _columns(self, y: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's column of `y`, and whether it has one. A graph cannot skip the others, so they get zeros."""
        columns = self.ids.value - self.first
        nearest = columns.clamp(0, y.shape[1] - 1)
        return nearest, nearest == columns


def _add_gradient(parameter: Parameter, gradient: torch.Tensor) -> None:
    if not parameter.trainable:
        return
    if parameter.gradient is None:
        parameter.gradient = torch.empty_like(parameter.value)
    (parameter.gradient.add_ if parameter.filled else parameter.gradient.copy_)(gradient)
    parameter.filled = True
