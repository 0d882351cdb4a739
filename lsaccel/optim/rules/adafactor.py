"""Adafactor as an update rule."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lsaccel.engine.launches import Repeated
from lsaccel.engine.params.flat import FlatParameters
from lsaccel.ops.adafactor import Factored, Options, Placed, Tables, adafactor_update, lay_out
from lsaccel.optim.rules.state import Member, State


@dataclass(frozen=True)
class Adafactor:
    options: Options
    has_momentum: bool = False

    def state(self, flat: FlatParameters, members: Sequence[Member]) -> State:
        return _AdafactorState(flat, members, self)


class _AdafactorState(State):
    """Factored second moments and the rest, under the names that transformers' Adafactor uses."""

    def __init__(self, flat: FlatParameters, members: Sequence[Member], rule: Adafactor) -> None:
        super().__init__(flat, members)
        places = zip(self.parameters, self.groups, self.tiling.state_starts, strict=True)
        tables, bounds = lay_out([Placed(p.shape, group, flat.offset(p), start) for p, group, start in places])
        moments, rms = (flat.values.new_zeros(size, dtype=self.wide_dtype) for size in (bounds[-1], len(members)))
        factors = moments.tensor_split(bounds[1:-1])
        for slot, (entry, shape) in enumerate(zip(self.entries, (p.shape for p in self.parameters), strict=True)):
            rows, columns = factors[2 * slot : 2 * slot + 2]
            if len(shape) < 2:
                entry["exp_avg_sq"] = columns.view(shape)
            else:
                entry["exp_avg_sq_row"] = rows.view(shape[:-1])
                entry["exp_avg_sq_col"] = columns.view(*shape[:-2], shape[-1])
            entry["RMS"] = rms[slot]
        update = functools.partial(
            adafactor_update,
            steps=self.steps,
            tables=Tables(*(torch.from_numpy(table).to(self.device) for table in tables)),
            gradients=flat.gradients,
            state=Factored(flat.values, moments, rms, self.add_vector("exp_avg") if rule.has_momentum else None),
            options=rule.options,
        )
        self._update = Repeated(self.backend, update)

    def apply(self, coefficients: torch.Tensor, settings: torch.Tensor, follow_copy: bool) -> None:
        self._update(coefficients, settings)
