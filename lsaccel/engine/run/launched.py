"""Runs a model's passes kernel by kernel.

This serves whatever a graph cannot: the CPU, a capture of the caller's own, and activation checkpointing. What the
backward pass needs goes through autograd's saved tensors, so the caller's hooks can drop or move it.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Side
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import TorchBackend, nvtx_range
from lsaccel.engine.batch.packing import Shape, to_device
from lsaccel.engine.batch.tokens import FILLER, SOURCE, TARGET, Features, Kept, Tokens
from lsaccel.engine.run.passes import SITES_PER_SIDE, Job, KvGradientBuffer, SourcePass, Start, TargetPass
from lsaccel.ops.contract import wide
from lsaccel.ops.cross_entropy import LOG_SUM_EXP, LOSS

NAMES = {SOURCE: "source", TARGET: "target"}

InputGradients = Generator[object, None, tuple[torch.Tensor | None, ...]]


class Feed(NamedTuple):
    """What one side gets in one call."""

    batch: Tokens | Features
    shape: Shape
    kept: Kept = None


class Launched:
    """One forward pass and its backward passes. `fed` names the sides that start from features, in order."""

    def __init__(self, backend: TorchBackend, job: Job, starts: Mapping[int, Start], fed: Sequence[int]) -> None:
        self._backend, self._job, self._starts, self._fed = backend, job, starts, fed
        self._source = SourcePass(backend, job, starts[SOURCE]) if SOURCE in starts else None
        self._target = TargetPass(backend, job, starts[TARGET])
        self.totals: torch.Tensor | None = None

    def forward(self, *arguments: Any) -> tuple[Any, Any]:
        """As `run_block` wants it."""
        job, device = self._job, self._backend.torch_device
        features = {side: self._padded(side, x) for side, x in zip(self._fed, arguments, strict=False)}
        self._rows = [len(x) for x in arguments[:-1]]
        keys_and_values: torch.Tensor | None = None
        source_saved: Any = None
        if self._source is not None:
            with nvtx_range("source forward", device):
                keys_and_values, source_saved = self._source.forward(features.get(SOURCE), None)
        if job.model.projection is not None:
            self.totals = totals_for(self._backend, job.model.projection)
        with nvtx_range("target forward", device):
            outputs, saved = self._target.forward(features.get(TARGET), keys_and_values, self.totals)
        if job.model.encoder is None and job.model.decoder.stack.recompute:  # one product makes them again
            keys_and_values, source_saved = None, [features.get(SOURCE)]
        if self.totals is not None:
            return self.totals[LOSS].clone(), (source_saved, keys_and_values, saved)
        output = (outputs[0], torch.stack(outputs[1:])) if job.taps else outputs[0]
        return output, (source_saved, keys_and_values, saved)

    def backward(self, d_output: Any, kept: Any, before: Callable[[int], None] = lambda side: None) -> InputGradients:
        """`before(side)` is called as each side's pass begins."""
        (source_saved, keys_and_values, saved), device = kept, self._backend.torch_device
        d_output, stacked = d_output if self._job.taps else (d_output, None)
        d_taps = [] if stacked is None else list(stacked)
        d_outputs = [torch.zeros_like(d_taps[0]) if d_output is None else d_output, *d_taps]
        if self.totals is None and self._job.repeats_replay:
            d_outputs = [self._padded(TARGET, each) for each in d_outputs]
        gradient, d_features = None, {}
        if self._source is not None:
            if keys_and_values is None:
                keys_and_values, source_saved = self._source.forward(source_saved[0], None)
            gradient = KvGradientBuffer(self._backend, self._job.model.decoder.stack, keys_and_values)
        before(TARGET)
        with nvtx_range("target backward", device):
            d_features[TARGET] = yield from self._target.backward(d_outputs, keys_and_values, gradient, saved)
        if self._source is not None and gradient is not None and self._job.source_runs_backward():
            before(SOURCE)
            with nvtx_range("source backward", device):
                d_features[SOURCE] = yield from self._source.backward(gradient, source_saved)
        wanted = [d_features.get(side) if self._job.inputs_need_gradients[side] else None for side in self._fed]
        return tuple(None if d_x is None else d_x[:rows] for d_x, rows in zip(wanted, self._rows, strict=True))

    def _padded(self, side: int, x: torch.Tensor) -> torch.Tensor:
        filler = self._starts[side].shape.rows - len(x) if _fills_capacity(self._job, side) else 0
        return torch.nn.functional.pad(x, (0, 0, 0, filler)) if filler else x.contiguous()


def _fills_capacity(job: Job, side: int) -> bool:
    """A whole step, or a replay's repeat, is launched with its graphs' filler rows, so that both give the same bits."""
    return job.model.projection is not None or (job.repeats_replay and job.side(side) is not None)


def totals_for(backend: TorchBackend, projection: Linear) -> torch.Tensor:
    """Room for the sums of `ops.cross_entropy`'s results."""
    return backend.scratch((LOG_SUM_EXP,), wide(projection.dtype(backend)))


def send_feeds(
    job: Job, feeds: Mapping[int, Feed], seed: torch.Tensor | int | None, device: torch.device
) -> dict[int, Start]:
    """Sends each side's batch to the device, and launches the kernels that make its spans."""
    if isinstance(seed, int):
        seed = to_device(np.array([seed], np.int64), device)
    rows = {
        side: feed.shape.rows if _fills_capacity(job, side) else feed.batch.packing.rows for side, feed in feeds.items()
    }
    starts = {}
    for side, (batch, shape, kept) in feeds.items():
        described, context = job.side(side), Context(seed=seed, first_site=side * SITES_PER_SIDE)
        if described is not None:
            context.spans = batch.packing.self_spans(device, shape.causal, rows[side])
        if side == TARGET and SOURCE in feeds:
            context.cross_spans = batch.packing.cross_spans(
                device, feeds[SOURCE].batch.packing, rows[side], rows[SOURCE]
            )
        if kept is not None:
            context.gates = to_device(np.array(kept, dtype=np.int32), device)
        columns = _columns(batch, described, rows[side], device) if described and isinstance(batch, Tokens) else ()
        starts[side] = Start(shape._replace(fp8=shape.fp8 and rows[side] > 0), context, *columns)
    return starts


def _columns(tokens: Tokens, side: Side, rows: int, device: torch.device) -> list[torch.Tensor]:
    """The ids, the positions and any targets."""
    given = [each for each in (tokens.ids, tokens.positions + side.first_position, tokens.targets) if each is not None]
    padded = (np.pad(values.astype(np.int32), (0, rows - len(values)), constant_values=FILLER) for values in given)
    return [to_device(values, device) for values in padded]
