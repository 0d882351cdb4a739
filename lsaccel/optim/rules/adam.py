"""Adam as an update rule."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.launches import Repeated
from lsaccel.engine.params.flat import FlatParameters
from lsaccel.ops.adam import Moments, adam_update
from lsaccel.optim.rules.state import Member, State


@dataclass(frozen=True)
class Adam:
    amsgrad: bool = False

    def state(self, flat: FlatParameters, members: Sequence[Member]) -> State:
        return _AdamState(flat, members, self)


class _AdamState(State):
    """Moments, under the names that torch's Adam uses, and fp32 master weights for 16-bit parameters."""

    def __init__(self, flat: FlatParameters, members: Sequence[Member], rule: Adam) -> None:
        super().__init__(flat, members)
        moments = [self.add_vector(name) for name in ("exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * rule.amsgrad)]
        weights, copy = self.add_masters()
        update = functools.partial(_update, flat.gradients, Moments(weights, *moments), copy, self.tiles)
        self._update = Repeated(self.backend, update)

    def apply(self, coefficients: torch.Tensor, settings: torch.Tensor, follow_copy: bool) -> None:
        self._update(coefficients, follow_copy)


def _update(
    gradients: torch.Tensor,
    moments: Moments,
    copy: torch.Tensor | None,
    tiles: torch.Tensor,
    backend: TorchBackend,
    coefficients: torch.Tensor,
    follow_copy: bool,
) -> None:
    adam_update(backend, coefficients, gradients, moments, copy, tiles=tiles, follow_copy=follow_copy)
