"""Adam's state for parameters that lie in one buffer, and the launches that update them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lsaccel.engine.backend import TorchBackend, backend_for
from lsaccel.engine.launches import Repeated, is_capturing
from lsaccel.ops.adam import Moments, adam_coefficients, adam_update
from lsaccel.ops.flat_tiles import cut_into_tiles
from lsaccel.ops.gradient_norm import gradient_norm, square_sums

LEFT_OUT = -1  # the group of a parameter that an update must not touch


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Sends a few numbers to the device without waiting for the work that is queued there."""
    tensor = torch.tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class AdamState:
    """Moments, step counts and, for 16-bit parameters, fp32 master weights.

    `parameters` are dense views of the vector `values`, which may hold other things too. A parameter's
    position in the list is its slot. Step counts live on the device, which alone knows of a skipped update.
    """

    def __init__(self, values: torch.Tensor, parameters: Sequence[torch.Tensor], amsgrad: bool = False) -> None:
        self.values = values
        self.parameters = list(parameters)
        self.offsets = [int(p.storage_offset() - values.storage_offset()) for p in self.parameters]
        tiling = cut_into_tiles([(start, p.numel()) for start, p in zip(self.offsets, self.parameters, strict=True)])
        self._state_starts = tiling.state_starts
        self._tiles = torch.from_numpy(tiling.table).to(values.device)
        self._steps = values.new_zeros(len(self.parameters), dtype=torch.int64)
        self._groups: tuple[Sequence[int], torch.Tensor] | None = None
        self._captured_groups: list[torch.Tensor] = []  # a graph goes on reading the table that it saw

        has_masters = values.element_size() == 2
        names = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * amsgrad, *["master"] * has_masters]
        dtype = torch.float32 if has_masters else values.dtype
        self._vectors = {name: values.new_zeros(tiling.state_size, dtype=dtype) for name in names}
        moments = Moments(
            self._vectors.get("master", values), *map(self._vectors.get, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
        )
        backend, copy = backend_for(values), values if has_masters else None
        self._square_sums, self._gradient_norm = Repeated(backend, square_sums), Repeated(backend, gradient_norm)
        self._update = Repeated(backend, functools.partial(_update, self._steps, moments, copy, self._tiles))
        if has_masters:
            for slot, parameter in enumerate(self.parameters):
                self.entry(slot)["master"].copy_(parameter.detach())

    def entry(self, slot: int) -> dict[str, torch.Tensor]:
        """Views of one parameter's state, under the names that torch's Adam uses."""
        parameter, start = self.parameters[slot], self._state_starts[slot]
        views = {name: v.as_strided(parameter.shape, parameter.stride(), start) for name, v in self._vectors.items()}
        return {"step": self._steps[slot], **views}

    def restore(self, slot: int, saved: Mapping[str, Any]) -> None:
        """Copies in an `entry`. What it lacks starts afresh."""
        for name, view in self.entry(slot).items():
            if name not in saved:
                view.copy_(self.parameters[slot].detach()) if name == "master" else view.zero_()
                continue
            value = torch.as_tensor(saved[name])
            if name != "step" and value.shape != view.shape:
                raise ValueError(f"the saved {name} has shape {tuple(value.shape)}, not {tuple(view.shape)}")
            view.copy_(value.detach().reshape(view.shape))

    def assign_groups(self, groups: Sequence[int]) -> None:
        """Sets each slot's row of the settings, or `LEFT_OUT`, for the launches that follow."""
        capturing = is_capturing(self.values.device)
        if self._groups is None or self._groups[0] != groups:
            if capturing:
                raise RuntimeError(
                    "before capturing the optimizer, run a step in which the same parameters get gradients"
                )
            self._groups = groups, upload(groups, torch.int32, self.values.device)
        if capturing:
            self._captured_groups.append(self._groups[1])

    def square_sums(self, gradients: torch.Tensor) -> torch.Tensor:
        """`gradients` is laid out like `values`. Only the slots that have a group are read."""
        assert self._groups is not None
        return self._square_sums(gradients, self._tiles, self._groups[1])

    def update(
        self,
        gradients: torch.Tensor,
        settings: torch.Tensor,
        *,
        norm: torch.Tensor | None = None,
        loss_scale: torch.Tensor | None = None,
        skip: torch.Tensor | None = None,
        follow_copy: bool = False,
    ) -> None:
        """One step of Adam; `lsaccel.ops.adam` describes the arguments."""
        assert self._groups is not None
        self._update(gradients, settings, self._groups[1], norm, loss_scale, skip, follow_copy)

    def total_norm(self, sums: Sequence[torch.Tensor]) -> torch.Tensor:
        """The norm over the `square_sums` of several states, as float64 `[1]` on this one's device."""
        sums = [part.to(self.values.device) for part in sums]
        return self._gradient_norm(sums[0] if len(sums) == 1 else torch.cat(sums))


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
