"""From padded `[batch, length, ...]` tensors to packed rows and back, on the device."""

from __future__ import annotations

import torch

from lsaccel.ops.attention import Spans, are_long


class Packing:
    """Moves the real tokens to the front, in order. `padding` is true at the others, in any pattern.

    The padded positions become filler rows of zeros at the end, so nothing is read on the host.
    """

    def __init__(self, batch: int, length: int, device: torch.device, padding: torch.Tensor | None = None) -> None:
        if padding is not None and (padding.dtype != torch.bool or padding.shape != (batch, length)):
            raise ValueError(
                f"the padding mask must be bool of shape {(batch, length)}, "
                f"but is {padding.dtype} of shape {tuple(padding.shape)}"
            )
        self.batch, self.length = batch, length
        self._real: torch.Tensor | None = None
        if padding is None:
            self._sources = torch.arange(batch * length, device=device)
            lengths = torch.full((batch,), length, device=device)
        else:
            padded, self._sources = padding.reshape(-1).to(torch.uint8).sort(stable=True)
            lengths = length - padding.sum(dim=1)
            self._real = padded == 0
        ends = lengths.cumsum(dim=0)
        self.bounds = torch.stack([ends - lengths, ends], dim=1).int()  # each sentence's rows
        self._sentences = self._sources // max(length, 1)

    def pack(self, x: torch.Tensor, filler: float = 0) -> torch.Tensor:
        rows = x.reshape(self.batch * self.length, *x.shape[2:])
        return rows if self._real is None else self._fill(rows.index_select(0, self._sources), filler)

    def unpack(self, rows: torch.Tensor) -> torch.Tensor:
        """The padded tensor, with zeros at its padding."""
        if self._real is not None:
            padded = rows.new_zeros(self.batch * self.length, *rows.shape[1:])
            rows = padded.index_copy(0, self._sources, self._fill(rows, 0))
        return rows.view(self.batch, self.length, *rows.shape[1:])

    def self_spans(self, causal: bool) -> Spans:
        whole, long = self._rows_of(self), are_long(self.length, self.length, causal)
        if not causal:
            return Spans(whole, whole, long=long)
        row = torch.arange(len(whole), dtype=torch.int32, device=whole.device)
        keys, queries = torch.stack([whole[:, 0], row + 1], dim=1), torch.stack([row, whole[:, 1]], dim=1)
        return Spans(self._fill(keys, 0), self._fill(queries, 0), long=long)

    def cross_spans(self, source: Packing) -> Spans:
        if source.batch != self.batch:
            raise ValueError(f"the source has {source.batch} sentences, but the target has {self.batch}")
        return Spans(self._rows_of(source), source._rows_of(self), long=are_long(self.length, source.length))

    def _rows_of(self, other: Packing) -> torch.Tensor:
        """For each row here, the rows of its sentence in `other`."""
        return self._fill(other.bounds[self._sentences], 0)

    def _fill(self, rows: torch.Tensor, filler: float) -> torch.Tensor:
        if self._real is None:
            return rows
        return torch.where(self._real.view(-1, *[1] * (rows.dim() - 1)), rows, filler)
