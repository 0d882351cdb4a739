"""The optimizer itself, for any parameters and rules. torch's and fairseq's interfaces are put on top of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from lsaccel.engine.backend import backend_for, is_capturing
from lsaccel.engine.launches import Repeated
from lsaccel.engine.params.flat import flatten_parameters
from lsaccel.ops.adam import Settings
from lsaccel.ops.gradient_norm import gradient_norm
from lsaccel.optim.rules.state import Entry, Member, State


class FlatOptimizer:
    """An update is `gather_gradients`, `send_settings`, perhaps `gradient_norm`, and `update`. None waits for a GPU.

    It works on the parameters where they lie now. Once they have moved, make another and `restore` its state.
    """

    @torch.inference_mode(False)
    def __init__(self, members: Sequence[Member]) -> None:
        self._states = [
            rule.state(flat, alike)
            for flat in flatten_parameters([member.parameter for member in members])
            for rule in dict.fromkeys(member.rule for member in members)
            if (alike := [member for member in members if member.parameter in flat and member.rule == rule])
        ]
        self.entries: dict[torch.Tensor, Entry] = {
            parameter: entry
            for state in self._states
            for parameter, entry in zip(state.parameters, state.entries, strict=True)
        }
        self.settings: dict[torch.device, torch.Tensor] = {}
        self._sent: list[Settings] = []
        self._active: list[State] = []
        self._devices = list(dict.fromkeys(state.device for state in self._states))
        self._norm = Repeated(backend_for(self._states[0].steps), gradient_norm)

    def restore(self, parameter: torch.Tensor, saved: Mapping[str, torch.Tensor | float]) -> None:
        """Copies in one parameter's state. What `saved` lacks starts afresh."""
        for name, view in self.entries[parameter].items():
            if name not in saved:
                view.copy_(parameter.detach()) if name == "master" else view.zero_()
                continue
            value = torch.as_tensor(saved[name])
            if name != "step" and value.shape != view.shape:
                raise ValueError(f"the saved {name} has shape {tuple(value.shape)}, not {tuple(view.shape)}")
            view.copy_(value.detach().reshape(view.shape))

    def step_counts(self) -> dict[torch.Tensor, int]:
        """Waits for the device once for each buffer."""
        return {p: count for s in self._states for p, count in zip(s.parameters, s.steps.tolist(), strict=True)}

    def gather_gradients(self, *, skip_missing: bool, replace_grad: bool) -> list[torch.Tensor]:
        """Returns the parameters to be updated. One without a gradient is skipped, or else stepped with zeros."""
        self._active, updated = [], []
        for state in self._states:
            if parameters := state.gather_gradients(skip_missing, replace_grad):
                self._active.append(state)
                updated += parameters
        return updated

    def send_settings(self, rows: list[Settings]) -> None:
        """Sets a row for each group. The tensors stay where they are, so a captured update follows them."""
        if rows == self._sent:
            return
        if any(map(is_capturing, self._devices)):
            raise RuntimeError("a CUDA graph would freeze this setting; step the scheduler outside the graph")
        for device in self._devices:
            host = torch.tensor(rows, dtype=torch.float64, device="cpu", pin_memory=device.type == "cuda")
            if len(rows) != len(self._sent):
                self.settings[device] = torch.empty_like(host, device=device, pin_memory=False)
            self.settings[device].copy_(host, non_blocking=True)
        self._sent = rows

    def gradient_norm(self) -> torch.Tensor:
        """The norm of the gathered gradients, as float64 `[1]` on the first parameter's device."""
        device = self._devices[0]
        sums = [state.square_sums() for state in self._active]
        if len(self._devices) > 1:
            sums = [part.to(device) for part in sums]
        if not sums:
            return torch.zeros(1, dtype=torch.float64, device=device)
        return self._norm(sums[0] if len(sums) == 1 else torch.cat(sums))

    def update(
        self,
        *,
        norm: torch.Tensor | None = None,
        loss_scale: torch.Tensor | None = None,
        skip: torch.Tensor | None = None,
        follow_copy: bool = False,
    ) -> None:
        """One step; `lsaccel.ops.adam` describes the arguments."""
        for state in self._active:
            norm, loss_scale, skip = _on(state.device, norm), _on(state.device, loss_scale), _on(state.device, skip)
            coefficients = state.decide(self.settings[state.device], norm, loss_scale, skip)
            state.apply(coefficients, self.settings[state.device], follow_copy)


def _on(device: torch.device, tensor: torch.Tensor | None) -> torch.Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)
