"""An encoder or a decoder as one autograd node, replayed from graphs, with the user's code before and after it.

Inputs are copied to fixed addresses and outputs are copied out, so callers get ordinary tensors. Parameters stay where
they are, and their gradients go through autograd.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lsaccel.blocks.model import Input, Side
from lsaccel.blocks.sublayer import Context, Tap
from lsaccel.engine import fp8
from lsaccel.engine.autograd import run_side
from lsaccel.engine.backend import draw_seed, nvtx_range
from lsaccel.engine.batch import TARGET, Kept, Tokens
from lsaccel.engine.binding import ComputedWeightError, Weights
from lsaccel.engine.changes import Snapshot
from lsaccel.engine.graphed_side import GraphedSide, Request, used_after_layer_drop
from lsaccel.engine.graphs import capturer_for
from lsaccel.engine.packing import Packing, to_device
from lsaccel.engine.passes import SITES_PER_SIDE
from lsaccel.engine.torch_private import in_backward_pass
from lsaccel.engine.weights import Bind, autocast_dtype


class Output(NamedTuple):
    features: torch.Tensor  # [rows, width]
    taps: torch.Tensor | None  # [taps, rows, width]


class Stage:
    """Runs the side that `describe` presents. `taps` are places at which the residual stream is handed back too.

    `max_tokens`, if known, lets the graphs' memory be sized once. `name` is for logs and profiles.
    `linked` is for a trainer that owns the loop; see `parameter_link`.
    """

    def __init__(
        self,
        name: str,
        describe: Callable[[Bind], Side],
        taps: Sequence[Tap] = (),
        max_tokens: int | None = None,
        linked: bool = False,
    ) -> None:
        self.graphs = True
        self.replays = 0
        self._name, self._describe, self._taps, self._max_tokens = name, describe, tuple(taps), max_tokens
        self._plans: dict[torch.dtype | None, GraphedSide | None] = {}  # None where graphs cannot serve
        self._linked = linked
        self._snapshot: Snapshot | None = None
        self._just_changed = False

    def follow(self, snapshot: Snapshot) -> None:
        """Keeps the graphs through a change of the module that leaves its description as it was."""
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            if any(plan is None or self._describe(plan.weights) != plan.side for plan in self._plans.values()):
                self._plans, self._just_changed = {}, True

    def __call__(
        self,
        x: torch.Tensor | Tokens,
        packing: Packing,
        device: torch.device,
        *,
        causal: bool,
        drops: bool,
        memory: torch.Tensor | None = None,
        source: Packing | None = None,
        kept: Kept = None,
    ) -> Output:
        """`x` is tokens if the side has an embedding, and `[packing.rows, width]` features otherwise.

        `memory` is the `[source.rows, width]` features that a decoder attends to. `drops` turns dropout on.
        """
        tokens, features = (x, None) if isinstance(x, Tokens) else (None, x)
        shape = packing.shape(causal, source, kept is not None)
        shape = shape._replace(fp8=True) if fp8.take_request() else shape
        call = Request(tokens, packing, source, shape, draw_seed(device) if drops else None, kept)
        dtype = None if features is not None and features.dtype == torch.float64 else autocast_dtype(device)
        capturer = capturer_for(device) if self.graphs and packing.rows and not _is_checkpointing() else None
        with nvtx_range(f"{self._name} forward", device):
            result = None
            if capturer is not None and (plan := self._plan(dtype)) is not None:
                with capturer.turn():
                    result = plan.replay(capturer, call, features, memory)
                self.replays += result is not None
            if result is None:
                result = self._launch(device, dtype, call, features, memory)
        return Output(*result) if self._taps else Output(result, None)

    def _plan(self, dtype: torch.dtype | None) -> GraphedSide | None:
        if (plan := self._plans.get(dtype)) is not None and not plan.weights.is_current():
            self._plans, self._just_changed = {}, True
        if dtype not in self._plans:
            try:
                with torch.inference_mode(False):
                    self._plans[dtype] = GraphedSide(
                        self._name, self._describe, dtype, self._taps, self._max_tokens, self._linked
                    )
            except ComputedWeightError:
                self._plans[dtype] = None
        # A module that changes at every call, as under a dropout schedule, would be captured at every call.
        changed, self._just_changed = self._just_changed, False
        return None if changed else self._plans[dtype]

    def _launch(
        self,
        device: torch.device,
        dtype: torch.dtype | None,
        call: Request,
        features: torch.Tensor | None,
        memory: torch.Tensor | None,
    ) -> Any:
        weights = Weights(dtype)
        side, given = self._describe(weights), Input(features=features)
        context = Context(call.packing.self_spans(device, call.shape.causal), call.seed, TARGET * SITES_PER_SIDE)
        if call.source is not None:
            context.cross_spans = call.packing.cross_spans(device, call.source)
        if call.kept is not None:
            context.gates = to_device(np.array(call.kept, dtype=np.int32), device)
        if call.tokens is not None:
            call.tokens.check(self._name, side)
            rows = (call.tokens.ids, call.tokens.positions + side.first_position)
            given = Input(*(to_device(values.astype(np.int32), device) for values in rows))
        used, memory = used_after_layer_drop(weights, side, call.kept, memory)
        side = fp8.side_with_fp8(side, call.shape.rows) if call.shape.fp8 and call.packing.rows else side
        return run_side(side, weights, given, context, memory, self._taps, used)


def _is_checkpointing() -> bool:
    """Activation checkpointing frees what a forward pass saved, which a graph's pool would go on holding."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are set"):
            return in_backward_pass()
    except RuntimeError:
        return True
