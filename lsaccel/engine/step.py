"""A whole training step, from token ids to the summed loss, as one autograd node.

Its backward pass writes weight gradients straight into the flat buffer. On a GPU both directions are
replayed from CUDA graphs; without graphs the same launches give the same bits.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from lsaccel.engine import fp8
from lsaccel.engine.backend import TorchBackend, backend_for, draw_seed, nvtx_range
from lsaccel.engine.batch import SOURCE, TARGET, Contents, Kept, PackedBatch, check_ids
from lsaccel.engine.changes import Snapshot
from lsaccel.engine.flat import flatten
from lsaccel.engine.graphs import Capturer, capturer_for, taking_turns
from lsaccel.engine.layout import Describe, FlatModel
from lsaccel.engine.packing import Shape
from lsaccel.engine.passes import StepBuffers, decoder_pass, encoder_pass, kv_product_is_fp8
from lsaccel.engine.slots import Slots
from lsaccel.engine.weights import autocast_dtype, without_autocast
from lsaccel.errors import UserError
from lsaccel.ops.cross_entropy import LOSS, Smoothing

_HOST = torch.device("cpu")
_NAMES = {SOURCE: "encoder", TARGET: "decoder"}


class _Plan(NamedTuple):
    """The model as described for one compute type, with its graphs."""

    bound: FlatModel
    slots: Slots[StepBuffers]
    kv_is_fp8: Callable[[int], bool]  # for the source's rows. Small models wait on the host, so it is cached


class _Variant(NamedTuple):
    """What a graph depends on besides its shape."""

    accumulates: bool
    segmented: bool  # cut after each layer, so that ranks can reduce gradients in between
    reads_copies: bool


class TrainingStep:
    """The summed loss of `module`, which `describe` presents to the blocks. Dropout follows the module's mode.

    `max_tokens`, if known, lets the graphs' memory be sized once, for the largest batch that will come.
    `on_gradients_ready(end)` is called during the backward pass whenever the first `end` elements of
    the flat gradients have become final.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        describe: Describe,
        smoothing: Smoothing,
        graphs: bool = True,
        max_tokens: int | None = None,
    ) -> None:
        self.graphs = graphs
        self.on_gradients_ready: Callable[[int], None] | None = None
        self.replays = 0
        self._module, self._describe, self._smoothing, self._max_tokens = module, describe, smoothing, max_tokens
        self._anchor = torch.zeros((), requires_grad=True)  # gives the loss a place in autograd's graph
        self._plans: dict[torch.dtype | None, _Plan] = {}
        self._device = next(module.parameters()).device
        self._snapshot: Snapshot | None = None
        self._just_changed = self._may_start_ahead = False
        self._ahead: tuple[tuple[object, ...], _Run] | None = None

    def reset(self) -> None:
        """Forgets the description, the graphs and the weights' FP8 copies."""
        for bound, *_ in self._plans.values():
            bound.flat.fp8_copies = None
        self._plans = {}

    def start_ahead(self, batch: PackedBatch) -> None:
        """Starts the forward pass of an update's first batch, so that the GPU works while the caller gets ready.

        A call for that batch takes the pass over, if it would have replayed the same. Until then, or until
        `forget_ahead`, the caller must keep the weights' values as they are. PyTorch's generator stays as it is.
        """
        plan, kept = self._plans.get(autocast_dtype(self._device)), (None, None)
        if plan is not None and self._may_start_ahead and self.on_gradients_ready is None:
            state = torch.get_rng_state()
            seed = int(draw_seed(_HOST))
            torch.set_rng_state(state)
            with contextlib.suppress(UserError, torch.cuda.OutOfMemoryError):  # the call itself meets these again
                self._ahead = self._key(plan, batch, kept, seed), self._forward(plan, batch, kept, seed, first=True)

    def forget_ahead(self) -> None:
        if self._ahead is not None:  # so that passes are not wasted at every update
            self._ahead, self._may_start_ahead = None, False

    def _key(self, plan: _Plan, batch: PackedBatch, kept: tuple[Kept, Kept], seed: int | None) -> tuple[object, ...]:
        return plan.slots, batch, kept, seed, torch.is_grad_enabled(), self.on_gradients_ready

    def follow(self, snapshot: Snapshot) -> None:
        """Keeps the graphs through a change of the module that leaves its description as it was."""
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            if any(self._describe(bound.weights) != bound.model for bound, *_ in self._plans.values()):
                self.reset()
                self._just_changed = True

    def __call__(
        self, batch: PackedBatch, kept: tuple[Kept, Kept] = (None, None), seed: int | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and the detached sums of loss, negative log-likelihood and correct predictions.

        `kept` is LayerDrop's choice for the encoder and for the decoder. `seed` is dropout's, in training mode;
        by default it is drawn from PyTorch's CPU generator.
        """
        if not self._module.training:
            seed = None
        elif seed is None:
            seed = int(draw_seed(_HOST))
        plan = self._plans.get(autocast_dtype(self._device))
        run = None
        if plan is not None and self._ahead is not None and self._ahead[0] == self._key(plan, batch, kept, seed):
            (_, run), self._ahead = self._ahead, None
        elif plan is not None and self.replays:
            # The GPU is waiting, so a replay goes first and is checked afterwards. A stale one harms nothing.
            self._ahead = None
            run = self._forward(plan, batch, kept, seed)
        if plan is not None and not plan.bound.weights.is_current():
            self.reset()
            plan = run = None
        run = run or self._forward(plan or self._new_plan(), batch, kept, seed)
        return _Loss.apply(self._anchor, run) if run.passes else run.totals[LOSS].clone(), run.totals

    def _new_plan(self) -> _Plan:
        with torch.inference_mode(False):
            flat = flatten(self._module, recount=True)
            self._device = flat.values.device
            dtype = autocast_dtype(self._device)
            bound = FlatModel(self._describe, flat, dtype)
            kv_is_fp8 = functools.cache(functools.partial(kv_product_is_fp8, bound.model))
            self._plans[dtype] = _Plan(bound, Slots("the model", self._max_tokens), kv_is_fp8)
        return self._plans[dtype]

    def _forward(
        self, plan: _Plan, batch: PackedBatch, kept: tuple[Kept, Kept], seed: int | None, first: bool = False
    ) -> _Run:
        """With `first`, the gradients that the parameters hold will be gone by the backward pass."""
        bound, slots = plan.bound, plan.slots
        contents, shapes = _contents(bound, batch, kept), _shapes(batch, kept)
        rows = [0 if each is None else each.packing.room() for each in contents]
        if fp8.take_request():
            bound.prepare_fp8(fp8.custody(), rows, self._max_tokens)
            shapes = {side: shape._replace(fp8=True) for side, shape in shapes.items()}
            if SOURCE in shapes and plan.kv_is_fp8(shapes[SOURCE].rows):
                shapes[TARGET] = shapes[TARGET]._replace(fp8_kv=True)
        keep, drops = torch.is_grad_enabled() and bound.any_trainable(), seed is not None
        backend = backend_for(bound.flat.values)
        make_buffers = functools.partial(StepBuffers, backend, bound.model, drops=drops, keep=keep)
        offloads = keep and any(side and side.stack.offload for side in (bound.model.encoder, bound.model.decoder))
        # A module that changes at every call, as under a dropout schedule, would be captured at every call.
        changed, self._just_changed = self._just_changed, False
        capturer = capturer_for(self._device) if self.graphs and not (offloads or changed) else None
        with torch.no_grad(), without_autocast(self._device), taking_turns(capturer):
            slot = None if capturer is None else slots.take(capturer, (keep, drops), rows, make_buffers)
            run = _Run(bound, make_buffers(rows) if slot is None else slot.buffers, kept, self.on_gradients_ready)
            if slot is None:
                run.passes = {side: self._pass(backend, run, side, shape) for side, shape in shapes.items()}
            else:
                # An earlier forward pass that still waits may well have left gradients by this one's backward pass.
                accumulates = (
                    keep and not first and bound.writes_in_place and (bound.holds_gradients() or slots.any_busy())
                )
                variant = _Variant(accumulates, keep and run.on_ready is not None, bound.fp8_copies is not None)
                for side, shape in shapes.items():
                    work = functools.partial(self._pass_to_record, slot.capturer.backend, run, side, variant)
                    run.passes[side] = slots.recording(slot, side, shape, variant, work).replay()
                run.graphs_accumulate, run.capturer = accumulates, capturer
                slot.hold_for(run)
                self.replays += 1
            self._may_start_ahead = slot is not None and keep and drops and kept == (None, None)
            run.forward(contents, seed or 0)
        return run

    def _pass(self, backend: TorchBackend, run: _Run, side: int, shape: Shape) -> Iterator[object]:
        # The pass must not refer to `run`, whose end frees the activations.
        return _side_pass(backend, run.bound, run.buffers, side, shape, self._smoothing)

    def _pass_to_record(
        self, backend: TorchBackend, run: _Run, side: int, variant: _Variant, shape: Shape
    ) -> Iterator[object]:
        run.bound.expect_gradients(side, variant.accumulates)
        return (part for part in self._pass(backend, run, side, shape) if part is None or variant.segmented)


def _side_pass(
    backend: TorchBackend, bound: FlatModel, buffers: StepBuffers, side: int, shape: Shape, smoothing: Smoothing
) -> Iterator[object]:
    if side == SOURCE or bound.model.encoder is None:
        bound.weights.refresh()
        if shape.fp8 and bound.fp8_copies is not None:
            bound.fp8_copies.settle(backend)
    if side == SOURCE:
        yield from encoder_pass(backend, bound.model, buffers, shape)
    else:
        yield from decoder_pass(backend, bound.model, buffers, shape, smoothing)


class _Run:
    """One forward pass, and its backward pass if that comes."""

    def __init__(
        self, bound: FlatModel, buffers: StepBuffers, kept: tuple[Kept, Kept], on_ready: Callable[[int], None] | None
    ) -> None:
        self.bound, self.buffers, self.on_ready = bound, buffers, on_ready
        self.passes: dict[int, Iterator[object]] = {}
        self.capturer: Capturer | None = None  # if the passes are replays
        self.graphs_accumulate = False
        self._kept, self._device = kept, bound.flat.values.device

    def awaits_backward(self) -> bool:
        return bool(self.passes)

    def forward(self, contents: list[Contents | None], seed: int) -> None:
        self.buffers.batch.load(contents, seed)
        for side, steps in self.passes.items():
            with nvtx_range(f"{_NAMES[side]} forward", self._device):
                next(steps, None)
        self.totals = self.buffers.totals.clone()
        if not self.buffers.keep:
            self.passes = {}

    def backward(self, d_loss: torch.Tensor) -> None:
        if not self.passes:
            raise RuntimeError("the fused step overwrites its activations, so it allows one backward pass only")
        with without_autocast(self._device), taking_turns(self.capturer):
            passes, self.passes = self.passes, {}
            self.buffers.d_loss.copy_(d_loss)
            self._backward(passes)
        self.bound.attach_gradients(self._used())

    def _backward(self, passes: dict[int, Iterator[object]]) -> None:
        bound, holds = self.bound, self.bound.holds_gradients()
        accumulates = self.graphs_accumulate if self.capturer else holds and bound.writes_in_place
        if holds or accumulates:
            bound.gather_gradients()
        earlier = None
        if holds and bound.writes_in_place and not accumulates:  # they arrived after graphs that overwrite were chosen
            earlier = bound.flat.gradients.clone()
            bound.flat.gradients.zero_()
        delivered = 0
        for side in sorted(passes, reverse=True):
            if self.capturer is None:
                bound.expect_gradients(side, accumulates)
            with nvtx_range(f"{_NAMES[side]} backward", self._device):
                for part in passes.pop(side):
                    if self.on_ready is not None and earlier is None:
                        bound.deliver(delivered, final := bound.final_after(part), holds)
                        self.on_ready(delivered := final)
        bound.deliver(delivered, bound.end, holds)
        if earlier is not None:
            bound.flat.gradients += earlier

    def _used(self) -> set[int] | None:
        """The ids of the parameters that get a gradient, or None for all. As in autograd, dropped layers get none."""
        (source, target), weights, model = self._kept, self.bound.weights, self.bound.model
        if all(source or ()) and all(target or ()):
            return None
        used = weights.used_by(model.decoder, target) | weights.ids_in(model.projection)
        reaches_encoder = target is None or any(target)
        return used | weights.used_by(model.encoder, source) if model.encoder and reaches_encoder else used


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, run: _Run) -> torch.Tensor:
        ctx.run = run
        return run.totals[LOSS].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: torch.Tensor) -> tuple[None, None]:
        ctx.run.backward(d_loss)
        return None, None


def _contents(bound: FlatModel, batch: PackedBatch, kept: tuple[Kept, Kept]) -> list[Contents | None]:
    model = bound.model
    if (batch.source is None) != (model.encoder is None):
        raise ValueError("a batch has source sentences if and only if the model has an encoder")
    contents: list[Contents | None] = [None, None]
    for side, name, tokens, described in (
        (SOURCE, "source", batch.source, model.encoder),
        (TARGET, "target", batch.target, model.decoder),
    ):
        if tokens is not None and described is not None:
            tokens.check(name, described)
            contents[side] = Contents(tokens.packing, tokens, described.first_position, kept[side])
    check_ids("target", batch.target.target_range, len(model.projection.weight.value))
    return contents


def _shapes(batch: PackedBatch, kept: tuple[Kept, Kept]) -> dict[int, Shape]:
    """Of each side that the batch has, in the order of the forward pass."""
    source = None if batch.source is None else batch.source.packing
    target = {TARGET: batch.target.packing.shape(True, source, kept[TARGET] is not None)}
    return target if source is None else {SOURCE: source.shape(False, gated=kept[SOURCE] is not None), **target}
