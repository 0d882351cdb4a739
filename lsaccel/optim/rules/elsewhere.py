"""The rule of a parameter that another rank updates. Here its gradient only counts in the norm."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lsaccel.engine.params.flat import FlatParameters
from lsaccel.optim.rules.state import Member, State


@dataclass(frozen=True)
class Elsewhere:
    def state(self, flat: FlatParameters, members: Sequence[Member]) -> State:
        return _NoState(flat, members)


class _NoState(State):
    def apply(self, coefficients: torch.Tensor, settings: torch.Tensor, follow_copy: bool) -> None:
        """The owner sends the new weights."""
