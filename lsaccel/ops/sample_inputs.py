"""The sizes and the tensors that the catalogue's samples run on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lsaccel.ops.contract import Dropout, Tensor

LENGTHS = (1, 37, 12, 25)
ROWS = sum(LENGTHS)


class Sizes(NamedTuple):
    """What kernels are compiled for. Batch shapes, lengths and vocabularies are not among them."""

    width: int
    feed_forward: int
    heads: int


class Inputs:
    """Seeded tensors, which `upload(array, dtype)` puts into a backend's framework."""

    def __init__(self, upload: Callable[[np.ndarray, str], Tensor], dtype: str) -> None:
        self.dtype = dtype
        self._upload = upload
        self._random = np.random.default_rng(0)

    def tensor(self, values: Any, dtype: str) -> Tensor:
        return self._upload(np.asarray(values), dtype)

    def normal(self, *shape: int, dtype: str | None = None) -> Tensor:
        return self.tensor(self._random.standard_normal(shape, np.float32), dtype or self.dtype)

    def indices(self, limit: int) -> Tensor:
        return self.tensor(self._random.integers(limit, size=ROWS), "int32")

    def dropout(self) -> Dropout:
        return Dropout(0.1, self.tensor([2**40 + 1], "int64"), site=2)
