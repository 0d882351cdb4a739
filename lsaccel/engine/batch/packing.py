"""Where the positions of a padded `[batch, length]` batch lie as rows."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from lsaccel.engine.backend import backend_for, is_capturing
from lsaccel.ops.attention import Spans, are_long
from lsaccel.ops.contract import ceil_div
from lsaccel.ops.spans import cross_spans, self_spans


def capacity_for(rows: int) -> int:
    """Rounds up by at most 3% (or 31 rows), to a size that graphs can be keyed by."""
    step = max(32, (1 << (max(rows, 1) - 1).bit_length()) // 64)
    return max(ceil_div(rows, step), 1) * step


def to_device(array: np.ndarray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Sends a host array without waiting for the work that is queued on the device."""
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and tensor.is_cpu else tensor


def count_runs(real: np.ndarray) -> np.ndarray:
    """How many unbroken runs of tokens each sentence of a `[batch, length]` mask has."""
    return real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(axis=1)


def token_positions(real: np.ndarray) -> np.ndarray:
    """Each token's place among its sentence's real ones, and -1 at padding."""
    return real.cumsum(axis=1) * real - 1


class Shape(NamedTuple):
    """All that one side's launches depend on."""

    rows: int
    causal: bool
    long: bool  # as in `Spans`, for self-attention
    long_cross: bool = False
    gated: bool = False  # LayerDrop is on
    fp8: bool = False
    fp8_kv: bool = False  # cross-attention writes the gradient of the source's keys and values in FP8


class Packing:
    """Each position is a row, sentence after sentence. The subclasses leave padding out."""

    def __init__(self, batch: int, length: int, bounds: np.ndarray | torch.Tensor) -> None:
        self.batch, self.length = batch, length
        self.bounds = bounds  # as in `ops.spans`
        self.rows = batch * length
        self.typical_length: float = length  # of the sentence that a row is in

    @staticmethod
    def packed(real: np.ndarray) -> Packing:
        """Only the tokens that are `real`, in any pattern."""
        return _HostPacking(real)

    @staticmethod
    def padded(real: np.ndarray) -> Packing | None:
        """Padding keeps its rows, and attends to its sentence. None if padding lies between a sentence's tokens."""
        batch, length = real.shape
        if not real.size or count_runs(real).max() > 1:
            return None
        begin = np.arange(batch) * length
        first_key = begin + real.argmax(axis=1)
        return Packing(batch, length, _bounds(begin, begin + length, first_key, first_key + real.sum(axis=1)))

    @staticmethod
    def on_device(batch: int, length: int, device: torch.device, padding: torch.Tensor | None = None) -> Packing:
        """As `packed`, but the host reads nothing, so padding becomes filler rows at the end."""
        if padding is not None:
            return _DevicePacking(batch, length, padding)
        if not is_capturing(device):
            begin = np.arange(batch) * length
            return Packing(batch, length, _bounds(begin, begin + length, begin, begin + length))
        return Packing(batch, length, _whole_bounds(torch.full((batch,), length, device=device)))

    def select(self, array: np.ndarray) -> np.ndarray:
        """`pack`, for a `[batch, length]` array on the host."""
        return array.reshape(-1)

    def pack(self, x: torch.Tensor, filler: float = 0) -> torch.Tensor:
        return x.reshape(self.batch * self.length, *x.shape[2:])

    def unpack(self, rows: torch.Tensor) -> torch.Tensor:
        """The padded tensor, with zeros at the positions that have no row."""
        return rows.view(self.batch, self.length, *rows.shape[1:])

    def room(self) -> int:
        """The rows that buffers must have. They also hold the bounds, and a sentence may be empty."""
        return capacity_for(max(self.rows, self.batch))

    def shape(self, causal: bool, source: Packing | None = None, gated: bool = False) -> Shape:
        """For graphs, with the rows rounded up to a capacity."""
        if source is not None and source.batch != self.batch:
            raise ValueError(f"the source has {source.batch} sentences, but the target has {self.batch}")
        length = self.typical_length
        long_cross = source is not None and are_long(length, source.typical_length)
        return Shape(capacity_for(self.rows), causal, are_long(length, length, causal), long_cross, gated)

    def self_spans(self, device: torch.device, causal: bool, rows: int | None = None) -> Spans:
        """`rows`, if given, includes filler."""
        bounds = self._bounds_on(device)
        return self_spans(backend_for(bounds), bounds, rows or self.rows, causal, self.shape(causal).long)

    def cross_spans(
        self, device: torch.device, source: Packing, rows: int | None = None, source_rows: int | None = None
    ) -> Spans:
        bounds, long = self._bounds_on(device), self.shape(False, source).long_cross
        keys = source._bounds_on(device), source_rows or source.rows
        return cross_spans(backend_for(bounds), bounds, rows or self.rows, *keys, long)

    def _bounds_on(self, device: torch.device) -> torch.Tensor:
        return to_device(self.bounds, device)


class _HostPacking(Packing):
    def __init__(self, real: np.ndarray) -> None:
        lengths = real.sum(axis=1)
        end = lengths.cumsum()
        super().__init__(len(real), real.shape[1], _bounds(end - lengths, end, end - lengths, end))
        self._places = np.flatnonzero(real)
        self._places_on_device: torch.Tensor | None = None
        self.rows = len(self._places)
        self.typical_length = int(lengths @ lengths) / max(self.rows, 1)

    def select(self, array: np.ndarray) -> np.ndarray:
        return array.take(self._places)

    def pack(self, x: torch.Tensor, filler: float = 0) -> torch.Tensor:
        return super().pack(x).index_select(0, self._places_for(x))

    def unpack(self, rows: torch.Tensor) -> torch.Tensor:
        padded = rows.new_zeros(self.batch * self.length, *rows.shape[1:])
        return super().unpack(padded.index_copy_(0, self._places_for(rows), rows))

    def _places_for(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._places_on_device is None:
            self._places_on_device = to_device(self._places, tensor.device)
        return self._places_on_device


class _DevicePacking(Packing):
    def __init__(self, batch: int, length: int, padding: torch.Tensor) -> None:
        if padding.dtype != torch.bool or padding.shape != (batch, length):
            raise ValueError(
                f"the padding mask must be bool of shape {(batch, length)}, "
                f"but is {padding.dtype} of shape {tuple(padding.shape)}"
            )
        super().__init__(batch, length, _whole_bounds(length - padding.sum(dim=1)))
        is_filler, self._places = padding.reshape(-1).to(torch.uint8).sort(stable=True)
        self._real = is_filler == 0

    def select(self, array: np.ndarray) -> np.ndarray:
        raise TypeError("only the device knows where these rows lie; use Packing.packed")

    def pack(self, x: torch.Tensor, filler: float = 0) -> torch.Tensor:
        return self._fill(super().pack(x).index_select(0, self._places), filler)

    def unpack(self, rows: torch.Tensor) -> torch.Tensor:
        return super().unpack(torch.zeros_like(rows).index_copy_(0, self._places, self._fill(rows, 0)))

    def _fill(self, rows: torch.Tensor, filler: float) -> torch.Tensor:
        return torch.where(self._real.view(-1, *[1] * (rows.dim() - 1)), rows, filler)


def _bounds(*columns: np.ndarray) -> np.ndarray:
    return np.array(columns, dtype=np.int32).T.copy()


def _whole_bounds(lengths: torch.Tensor) -> torch.Tensor:
    end = lengths.cumsum(dim=0)
    begin = end - lengths
    return torch.stack([begin, end, begin, end], dim=1).int()
