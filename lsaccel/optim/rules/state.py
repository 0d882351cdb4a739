"""What all update rules share: gathering gradients, their norm, and the decision to clip or skip."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from lsaccel.engine.backend import TorchBackend, backend_for, is_capturing
from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.launches import Repeated
from lsaccel.engine.params.flat import FlatParameters
from lsaccel.ops.adam import adam_coefficients
from lsaccel.ops.flat_tiles import cut_into_tiles
from lsaccel.ops.gradient_norm import square_sums

Entry = dict[str, torch.Tensor]

_LEFT_OUT = -1  # the group of a parameter that an update must not touch


class Rule(Protocol):
    """How a parameter is updated, apart from the `Settings` that may change at any step. Equal rules share launches."""

    def state(self, flat: FlatParameters, members: Sequence[Member]) -> State: ...


class Member(NamedTuple):
    """A parameter to optimize, with its rule and its row of the settings."""

    parameter: torch.Tensor
    rule: Rule
    group: int = 0


class State:
    """Some of `flat`'s parameters, with one rule. A subclass adds the rule's state and its `apply`.

    A member's position in the list is its slot. Step counts live on the device, which alone knows of skipped updates.
    """

    def __init__(self, flat: FlatParameters, members: Sequence[Member]) -> None:
        self.flat, self.parameters = flat, [member.parameter for member in members]
        self.device, self.backend = flat.values.device, backend_for(flat.values)
        positions = {id(parameter): index for index, parameter in enumerate(flat.parameters)}
        whole = len(members) == len(positions)
        self._indices = None if whole else [positions[id(parameter)] for parameter in self.parameters]
        self.groups = [member.group for member in members]
        self._active: tuple[list[int], torch.Tensor] | None = None  # the groups of the coming update
        self._captured_groups: list[torch.Tensor] = []  # a graph goes on reading the table that it saw

        self.tiling = cut_into_tiles([(flat.offset(parameter), parameter.numel()) for parameter in self.parameters])
        self.tiles = torch.from_numpy(self.tiling.table).to(self.device)
        self.wide_dtype = torch.promote_types(flat.values.dtype, torch.float32)
        self.steps = flat.values.new_zeros(len(members), dtype=torch.int64)
        self.entries: list[Entry] = [{"step": step} for step in self.steps]  # views of each parameter's state
        self._square_sums = Repeated(self.backend, square_sums)
        self._decide = Repeated(self.backend, _decide)

    def add_vector(self, name: str) -> torch.Tensor:
        """Zeros for each element of the parameters, in at least 32 bits and laid out as `tiling` says."""
        vector = self.flat.values.new_zeros(self.tiling.state_size, dtype=self.wide_dtype)
        for parameter, entry, start in zip(self.parameters, self.entries, self.tiling.state_starts, strict=True):
            entry[name] = vector.as_strided(parameter.shape, parameter.stride(), start)
        return vector

    def add_masters(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The weights to update and, where those are fp32 masters, the model's 16-bit copy of them."""
        if self.flat.values.dtype == self.wide_dtype:
            return self.flat.values, None
        masters = self.add_vector("master")
        for parameter, entry in zip(self.parameters, self.entries, strict=True):
            entry["master"].copy_(parameter.detach())
        return masters, self.flat.values

    def gather_gradients(self, skip_missing: bool, replace_grad: bool) -> list[torch.Tensor]:
        """Prepares the launches that follow, and returns the parameters that they will update."""
        missing = self.flat.gather_gradients(self._indices, zero_missing=not skip_missing, replace_grad=replace_grad)
        groups, updated = self.groups, self.parameters
        if missing and skip_missing:
            groups = [_LEFT_OUT if p.grad is None else group for p, group in zip(updated, groups, strict=True)]
            updated = [parameter for parameter in updated if parameter.grad is not None]
        if updated:
            self._assign_groups(groups)
        return updated

    def square_sums(self) -> torch.Tensor:
        assert self._active is not None
        return self._square_sums(self.flat.gradients, self.tiles, self._active[1])

    def decide(
        self,
        settings: torch.Tensor,
        norm: torch.Tensor | None,
        loss_scale: torch.Tensor | None,
        skip: torch.Tensor | None,
    ) -> torch.Tensor:
        """Counts the step, and returns each slot's coefficients; `adam_coefficients` describes the arguments."""
        assert self._active is not None
        return self._decide(settings, self.steps, self._active[1], norm, loss_scale, skip)

    def apply(self, coefficients: torch.Tensor, settings: torch.Tensor, follow_copy: bool) -> None:
        """Updates the parameters whose coefficients are active."""
        raise NotImplementedError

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


def _decide(
    backend: TorchBackend, settings: torch.Tensor, steps: torch.Tensor, *optional: torch.Tensor
) -> torch.Tensor:
    groups, norm, loss_scale, skip = optional
    return adam_coefficients(backend, settings, steps, groups=groups, norm=norm, loss_scale=loss_scale, skip=skip)[0]
