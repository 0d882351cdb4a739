"""Runs a model's passes from graphs: their buffers, what is recorded, and the copies on either side of a replay."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.blocks.stack import finish
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import TorchBackend, backend_for, nvtx_range
from lsaccel.engine.batch.device_batch import Contents, DeviceBatch
from lsaccel.engine.batch.packing import Shape
from lsaccel.engine.batch.tokens import SOURCE, TARGET, Tokens
from lsaccel.engine.graphs.capture import Capturer
from lsaccel.engine.graphs.slots import Slot
from lsaccel.engine.run.launched import NAMES, Feed, InputGradients, totals_for
from lsaccel.engine.run.passes import SITES_PER_SIDE, Job, KvGradientBuffer, SourcePass, Start, Steps, TargetPass
from lsaccel.engine.run.plan import Plan
from lsaccel.ops.cross_entropy import LOSS


class Kind(NamedTuple):
    """Passes of each kind have slots of their own."""

    keep: bool
    drops: bool
    widths: tuple[int, int]  # of the features that each side's graphs start from, or 0


class Variant(NamedTuple):
    """What else a graph depends on, besides its shape."""

    inputs_need_gradients: tuple[bool, bool]
    adds: bool  # to the gradients that are there
    segmented: bool  # cut after each layer, so that ranks can reduce gradients in between
    with_taps: bool  # the taps' gradients are read


class Buffers:
    """The tensors at fixed addresses that a slot's graphs read and write, for up to `limits` rows a side."""

    def __init__(self, plan: Plan, job: Job, kind: Kind, limits: Sequence[int]) -> None:
        model, like, self._drops = job.model, plan.like, kind.drops
        backend, stack = backend_for(like), model.decoder.stack
        depth = max(len(side.stack.layers) for side in (model.encoder, model.decoder) if side is not None)
        self.batch = DeviceBatch(backend.torch_device, limits, depth)
        self.features = [like.new_empty(shape) for shape in zip(limits, kind.widths, strict=True)]
        self.d_features = [
            plan.shared((side, x.shape), x.clone) if kind.keep else x for side, x in enumerate(self.features)
        ]
        self.keys_and_values = self.kv_gradient = None
        if stack.memory is not None:
            self.keys_and_values = like.new_empty(limits[SOURCE], stack.memory.outputs)
            make = functools.partial(KvGradientBuffer, backend, stack, self.keys_and_values)
            self.kv_gradient = plan.shared(("kv", limits[SOURCE]), make) if kind.keep else None
        self.totals = None if model.projection is None else totals_for(backend, model.projection)
        if self.totals is not None:
            self.d_loss = self.totals.new_empty(())
        else:
            embedding = model.decoder.embedding
            self._outputs = 1 + len(job.taps)
            self._width = kind.widths[TARGET] if embedding is None else embedding.table.value.shape[1]
            size = self._outputs * limits[TARGET] * self._width
            self._results = plan.shared(("results", size), functools.partial(like.new_empty, size))

    def results(self, rows: int) -> torch.Tensor:
        """`[outputs, rows, width]`: the output and the taps, and later their gradients."""
        return self._results[: self._outputs * rows * self._width].view(self._outputs, rows, self._width)

    def start(self, backend: TorchBackend, side: int, shape: Shape) -> Start:
        """Launches the kernels that make the side's spans."""
        rows, memory = self.batch.rows(side, shape.rows), self.keys_and_values if side == TARGET else None
        spans, cross_spans = self.batch.spans(backend, side, shape, None if memory is None else len(memory))
        context = Context(spans, self.batch.seed if self._drops else None, side * SITES_PER_SIDE)
        context.gates, context.cross_spans = rows.gates if shape.gated else None, cross_spans
        return Start(shape, context, rows.ids, rows.positions, rows.targets)


class Replayed:
    """One replayed forward pass, and one backward pass if that comes. It holds its slot in between.

    Without an encoder, the source's keys and values are made outside the graphs, which therefore do not depend on the
    source's length.
    """

    def __init__(
        self, plan: Plan, job: Job, slot: Slot[Buffers], feeds: Mapping[int, Feed], variant: Variant, seed: Any
    ) -> None:
        self._plan, self._job, self._feeds, self._seed, self.variant = plan, job, feeds, seed, variant
        self._buffers, self.capturer = slot.buffers, slot.capturer
        self._fed = [side for side, feed in feeds.items() if not isinstance(feed.batch, Tokens)]
        self._steps: dict[int, Iterator[object]] = {}
        for side in (side for side in feeds if job.side(side) is not None):
            work = functools.partial(_to_record, plan, job, slot.capturer, slot.buffers, side, variant)
            self._steps[side] = plan.slots.recording(slot, side, feeds[side].shape, variant, work).replay()
        self._source: SourcePass | None = None
        self._started = False
        self.totals: torch.Tensor | None = None
        slot.hold_for(self)

    def awaits_backward(self) -> bool:
        return bool(self._steps)

    def give_up(self) -> None:
        """Frees the slot."""
        self._steps = {}

    def start(self, inputs: Sequence[torch.Tensor]) -> Any:
        """Queues the forward pass. Returns what the part outside the graphs saved."""
        buffers, saved, self._started = self._buffers, None, True
        self._load()
        for side, x in zip(self._fed, inputs, strict=True):
            if side in self._steps:
                _write_rows(buffers.features[side][: self._feeds[side].shape.rows], x)
            else:
                assert buffers.keys_and_values is not None
                self._plan.weights.refresh()
                context = Context(seed=None if self._seed is None else buffers.batch.seed)
                self._source = SourcePass(backend_for(x), self._job, Start(self._feeds[side].shape, context))
                _, saved = self._source.forward(x.contiguous(), buffers.keys_and_values[: len(x)])
        for side, steps in self._steps.items():
            with nvtx_range(f"{NAMES[side]} forward", self._plan.like.device):
                next(steps, None)
        return saved

    def forward(self, *arguments: Any) -> tuple[Any, Any]:
        """As `run_block` wants it."""
        (*inputs, keep), buffers = arguments, self._buffers
        saved = None if self._started else self.start(inputs)
        kept = (inputs, saved) if inputs else None  # from ids, the slot holds all that the backward pass needs
        if not keep:
            self.give_up()
        if buffers.totals is not None:
            self.totals = buffers.totals.clone()
            return self.totals[LOSS].clone(), kept
        results = self._results()[:, : self._feeds[TARGET].batch.packing.rows]
        output = results[0].clone()
        return (output, results[1:].clone()) if self._job.taps else output, kept

    def backward(self, d_output: Any, kept: Any) -> InputGradients:
        (inputs, saved), buffers, d_features = kept or ([], []), self._buffers, {}
        steps, self._steps = self._steps, {}
        if buffers.totals is not None:
            buffers.d_loss.copy_(d_output)
        else:
            d_output, d_taps = d_output if self._job.taps else (d_output, None)
            _write_rows(self._results()[0], d_output)
            if self.variant.with_taps:
                _write_rows(self._results()[1:], d_taps)
        for side in sorted(steps, reverse=True):
            with nvtx_range(f"{NAMES[side]} backward", self._plan.like.device):
                yield from steps[side]
        needs = self._job.inputs_need_gradients
        if self._source is not None and buffers.kv_gradient is not None and (needs[SOURCE] or self._plan.trains_source):
            self._plan.expect_gradients(SOURCE, self.variant.adds)
            d_features[SOURCE] = yield from self._source.backward(buffers.kv_gradient, saved)
        for side, x in zip(self._fed, inputs, strict=True):
            if needs[side] and side in steps:
                d_features[side] = buffers.d_features[side][: len(x)].clone()
        return tuple(d_features[side] if needs[side] else None for side in self._fed)

    def _load(self) -> None:
        contents: list[Contents | None] = [None, None]
        for side, (batch, _, kept) in self._feeds.items():
            first_position = getattr(self._job.side(side), "first_position", 0)
            contents[side] = Contents(batch.packing, batch if isinstance(batch, Tokens) else None, first_position, kept)
        self._buffers.batch.load(contents, self._seed if isinstance(self._seed, int) else 0)
        if isinstance(self._seed, torch.Tensor):
            self._buffers.batch.seed.copy_(self._seed)

    def _results(self) -> torch.Tensor:
        return self._buffers.results(self._feeds[TARGET].shape.rows)


def _to_record(
    plan: Plan, job: Job, capturer: Capturer, buffers: Buffers, side: int, variant: Variant, shape: Shape
) -> Iterator[object]:
    """A side's forward pass and, after one yield, its backward pass."""
    model = job.model
    if side == SOURCE or model.decoder.stack.memory is None:
        plan.weights.refresh()
    start = buffers.start(capturer.backend, side, shape)
    features = buffers.features[side][: shape.rows] if buffers.features[side].shape[1] else None
    forward = _source_forward if side == SOURCE else functools.partial(_target_forward, with_taps=variant.with_taps)
    backward = forward(capturer.backend, job, buffers, start, features)
    if backward is None:
        return
    yield None
    plan.expect_gradients(side, variant.adds)
    steps, backward = backward(), None
    d_features = (yield from steps) if variant.segmented else finish(steps)
    if job.inputs_need_gradients[side]:
        buffers.d_features[side][: shape.rows].copy_(d_features)


def _source_forward(
    backend: TorchBackend, job: Job, buffers: Buffers, start: Start, features: torch.Tensor | None
) -> Callable[[], Steps] | None:
    """Returns what starts the backward pass, if there is one."""
    assert buffers.keys_and_values is not None
    source = SourcePass(backend, job, start)
    _, saved = source.forward(features, buffers.keys_and_values[: start.shape.rows])
    if buffers.kv_gradient is None or not job.source_runs_backward():
        return None
    return functools.partial(source.backward, buffers.kv_gradient, saved)


def _target_forward(
    backend: TorchBackend, job: Job, buffers: Buffers, start: Start, features: torch.Tensor | None, with_taps: bool
) -> Callable[[], Steps] | None:
    target = TargetPass(backend, job, start)
    outputs, saved = target.forward(features, buffers.keys_and_values, buffers.totals)
    if outputs:
        torch.stack(outputs, out=(results := buffers.results(start.shape.rows)))
        d_outputs = list(results if with_taps else results[:1])
    else:
        d_outputs = [buffers.d_loss]
    operands = d_outputs, buffers.keys_and_values, buffers.kv_gradient, saved
    return functools.partial(target.backward, *operands) if job.keep else None


def _write_rows(buffer: torch.Tensor, rows: torch.Tensor | None) -> None:
    """Filler rows get zeros. A NaN left there by an earlier batch would reach the weights' gradients."""
    count = 0 if rows is None else rows.shape[-2]
    if rows is not None:
        buffer[..., :count, :].copy_(rows)
    if count < buffer.shape[-2]:
        buffer[..., count:, :].zero_()
