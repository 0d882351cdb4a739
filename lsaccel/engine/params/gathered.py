"""Handles for weights that are whole only while their layer runs, as under FSDP."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from lsaccel.engine.params.binding import Weights
from lsaccel.engine.params.weights import tensor_of
from lsaccel.ops.contract import Parameter


class GatheredWeights(Weights):
    """Keeps no stacked or cast copy from the forward pass to the backward pass, which would undo the sharding.

    `stand_ins` has tensors to bind in the place of others, by the ids of those.
    """

    def __init__(self, dtype: torch.dtype | None, stand_ins: Mapping[int, torch.Tensor] | None = None) -> None:
        super().__init__(dtype)
        self._stand_ins = stand_ins or {}

    def __call__(self, *weights: Any, dtype: torch.dtype | None = None) -> Any:
        return super().__call__(*(self._stand_ins.get(id(weight), weight) for weight in weights), dtype=dtype)

    def set_aside(self) -> None:
        for handle in self._copied:
            handle.value = handle.value.new_empty(0)

    def bring_back(self) -> None:
        for handle in self._copied:
            handle.value = self._value(self.groups[handle], handle.value.dtype)

    @functools.cached_property
    def _copied(self) -> list[Parameter]:
        """The other handles share their weights' storage, which FSDP frees and fills again in place."""
        sizes = ((handle, len(weights), tensor_of(weights[0]).dtype) for handle, weights in self.groups.items())
        return [handle for handle, count, dtype in sizes if count > 1 or dtype != handle.value.dtype]
