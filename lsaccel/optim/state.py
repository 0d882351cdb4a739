"""Adam's state for parameters that lie in one buffer, and the launches that update them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lsaccel.engine.backend import TorchBackend, backend_for, is_capturing
from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.launches import Repeated
from lsaccel.engine.params.flat import FlatParameters
from lsaccel.ops.adam import Moments, adam_coefficients, adam_update
from lsaccel.ops.flat_tiles import cut_into_tiles
from lsaccel.ops.gradient_norm import square_sums

_LEFT_OUT = -1  # the group of a parameter that an update must not touch


class Member(NamedTuple):
    """A parameter to optimize, with its row of the settings."""

    parameter: torch.Tensor
    group: int = 0
    amsgrad: bool = False


class AdamState:
    """Moments, step counts and, for 16-bit parameters, fp32 master weights.

    `members` are some of `flat`'s parameters, all with AMSGrad or all without. A member's position in the list
    is its slot. Step counts live on the device, which alone knows of a skipped update.
    """

    def __init__(self, flat: FlatParameters, members: Sequence[Member]) -> None:
        self.flat, self.parameters = flat, [member.parameter for member in members]
        values, self.device = flat.values, flat.values.device
        positions = {id(parameter): index for index, parameter in enumerate(flat.parameters)}
        whole = len(members) == len(positions)
        self._indices = None if whole else [positions[id(parameter)] for parameter in self.parameters]
        self._groups = [member.group for member in members]
        self._active: tuple[list[int], torch.Tensor] | None = None  # the groups of the coming update
        self._captured_groups: list[torch.Tensor] = []  # a graph goes on reading the table that it saw

        tiling = cut_into_tiles([(flat.offset(parameter), parameter.numel()) for parameter in self.parameters])
        self._tiles = torch.from_numpy(tiling.table).to(values.device)
        self.steps = values.new_zeros(len(members), dtype=torch.int64)
        has_masters = values.element_size() == 2
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * members[0].amsgrad, *["master"] * has_masters]
        dtype = torch.float32 if has_masters else values.dtype
        vectors = {name: values.new_zeros(tiling.state_size, dtype=dtype) for name in names}
        # Views of each parameter's state, under the names that torch's Adam uses.
        self.entries = [
            {"step": step, **{name: v.as_strided(p.shape, p.stride(), start) for name, v in vectors.items()}}
            for p, step, start in zip(self.parameters, self.steps, tiling.state_starts, strict=True)
        ]
        for parameter, entry in zip(self.parameters, self.entries, strict=True) if has_masters else ():
            entry["master"].copy_(parameter.detach())

        moments = Moments(vectors.get("master", values), *map(vectors.get, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")))
        backend, copy = backend_for(values), values if has_masters else None
        self._square_sums = Repeated(backend, square_sums)
        self._update = Repeated(backend, functools.partial(_update, self.steps, moments, copy, self._tiles))

    def gather_gradients(self, skip_missing: bool, replace_grad: bool) -> list[torch.Tensor]:
        """Prepares the launches that follow, and returns the parameters that they will update."""
        missing = self.flat.gather_gradients(self._indices, zero_missing=not skip_missing, replace_grad=replace_grad)
        groups, updated = self._groups, self.parameters
        if missing and skip_missing:
            groups = [_LEFT_OUT if p.grad is None else group for p, group in zip(updated, groups, strict=True)]
            updated = [parameter for parameter in updated if parameter.grad is not None]
        if updated:
            self._assign_groups(groups)
        return updated

    def square_sums(self) -> torch.Tensor:
        assert self._active is not None
        return self._square_sums(self.flat.gradients, self._tiles, self._active[1])

    def update(
        self,
        settings: torch.Tensor,
        norm: torch.Tensor | None,
        loss_scale: torch.Tensor | None,
        skip: torch.Tensor | None,
        follow_copy: bool,
    ) -> None:
        """One step of Adam; `lsaccel.ops.adam` describes the arguments."""
        assert self._active is not None
        self._update(self.flat.gradients, settings, self._active[1], norm, loss_scale, skip, follow_copy)

    def _assign_groups(self, groups: list[int]) -> None:
        capturing = is_capturing(self.device)
        if self._active is None or (self._active[0] is not groups and self._active[0] != groups):
            if capturing:
                raise RuntimeError(
                    "before capturing the optimizer, run a step in which the same parameters get gradients"
                )
            self._active = groups, to_device(np.array(groups, np.int32), self.device)
        if capturing:
            self._captured_groups.append(self._active[1])


def _update(
    steps: torch.Tensor,
    moments: Moments,
    copy: torch.Tensor | None,
    tiles: torch.Tensor,
    backend: TorchBackend,
    *inputs: Any,
) -> None:
    gradients, settings, groups, norm, loss_scale, skip, follow_copy = inputs
    coefficients, _ = adam_coefficients(
        backend, settings, steps, groups=groups, norm=norm, loss_scale=loss_scale, skip=skip
    )
    adam_update(backend, coefficients, gradients, moments, copy, tiles=tiles, follow_copy=follow_copy)
