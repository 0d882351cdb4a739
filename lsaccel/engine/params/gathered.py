"""Handles for weights that are whole only while their layer runs, as under FSDP."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from lsaccel.engine.params.binding import Weights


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
        for handle in self.groups:
            handle.value = handle.value.new_empty(0)

    def bring_back(self) -> None:
        for handle, weights in self.groups.items():
            handle.value = self._value(weights, handle.value.dtype)
