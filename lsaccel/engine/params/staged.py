"""Handles at fixed addresses for weights that move, as FSDP's do. Each layer's are copied there just before it runs."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping, Sequence

import torch

from lsaccel.engine.params.binding import Weights
from lsaccel.engine.params.weights import Weight, as_tensors
from lsaccel.engine.torch_private import foreach_copy, foreach_mul
from lsaccel.ops.contract import Parameter

Staging = dict[Hashable, Parameter]


class StagedWeights(Weights):
    """Takes its handles from `staging`, so layers that differ only in their weights' values get equal descriptions."""

    def __init__(self, staging: Staging, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._staging = staging
        # A copy of many tensors is one launch only if each of its two lists has a single type.
        self._copies = collections.defaultdict[Hashable, tuple[list[torch.Tensor], list[torch.Tensor]]](
            lambda: ([], [])
        )
        self._trained: list[Weight] = []
        self._staged_gradients: list[torch.Tensor] = []

    def load(self, stand_ins: Mapping[int, torch.Tensor]) -> None:
        """`stand_ins` has tensors to read in the place of others, by the ids of those."""
        for staged, originals in self._copies.values():
            foreach_copy(staged, [stand_ins.get(id(each), each) for each in originals] if stand_ins else originals)

    def copy_gradients(self) -> list[torch.Tensor | None]:
        """One for each of `tensors()`. They are copies, since the next layer overwrites the handles' own."""
        copies = foreach_mul(self._staged_gradients, 1) if self._trained else ()
        return self.by_tensor(zip(self._trained, copies, strict=True))

    def _new_handle(self, weights: Sequence[Weight], dtype: torch.dtype, trainable: bool) -> Parameter:
        tensors = as_tensors(weights)
        sizes = [len(tensor) for tensor in tensors]
        shape = sum(sizes), *tensors[0].shape[1:]
        key = len(self.groups), shape, dtype, trainable
        if key not in self._staging:
            value = torch.empty(shape, dtype=dtype, device=tensors[0].device)
            self._staging[key] = Parameter(value, trainable, torch.empty_like(value) if trainable else None)
        handle = self._staging[key]
        for part, tensor in zip(handle.value.split(sizes), tensors, strict=True):
            staged, originals = self._copies[dtype, tensor.dtype]
            staged.append(part)
            originals.append(tensor)
        if handle.gradient is not None:
            self._trained += weights
            self._staged_gradients += handle.gradient.split(sizes)
        return handle
