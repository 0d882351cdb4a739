"""The one driver. It runs a described model as one autograd node, replayed from graphs or else launched.

A model is a chain: an encoder, the keys and values of its output, a decoder, and the loss. Any link but the decoder may
be absent, and the user's code then stands in its place.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.blocks.model import Model
from lsaccel.blocks.stack import finish
from lsaccel.blocks.sublayer import Tap
from lsaccel.engine.backend import backend_for
from lsaccel.engine.batch.tokens import SOURCE, TARGET, Features, Kept, Tokens, check_ids
from lsaccel.engine.checks.snapshot import Snapshot
from lsaccel.engine.graphs.capture import Capturer, capturer_for, taking_turns
from lsaccel.engine.params.binding import ComputedWeightError, Weights
from lsaccel.engine.params.delivery import Delivery
from lsaccel.engine.params.layout import Describe
from lsaccel.engine.params.weights import autocast_dtype, trains, without_autocast
from lsaccel.engine.run import fp8
from lsaccel.engine.run.autograd import run_block
from lsaccel.engine.run.launched import NAMES, Feed, InputGradients, Launched, send_feeds
from lsaccel.engine.run.passes import Job, kv_product_is_fp8
from lsaccel.engine.run.plan import Plan
from lsaccel.engine.run.replayed import Buffers, Kind, Replayed, Variant
from lsaccel.engine.torch_private import in_backward_pass
from lsaccel.errors import UserError
from lsaccel.ops.cross_entropy import Smoothing


class Call(NamedTuple):
    """One batch. A side that starts from features gives `Features`, and so does a source that is already encoded."""

    source: Tokens | Features | None
    target: Tokens | Features
    device: torch.device
    causal: bool
    seed: torch.Tensor | int | None  # dropout's. None turns it off
    kept: tuple[Kept, Kept] = (None, None)  # LayerDrop's choice for each side


class _Ahead(NamedTuple):
    """A forward pass that was started before its call."""

    plan: Plan
    call: Call
    job: Job
    feeds: dict[int, Feed]
    run: Replayed


class Chain:
    """Keeps a plan for each compute type. `name` is for logs and errors.

    `max_tokens`, if known, lets the graphs' memory be sized once. `linked` is for a trainer that owns the loop; see
    `delivery.Link`. `on_gradients_ready(end)` is called during the backward pass whenever the first `end` elements of
    the model's first flat buffer have their final gradients.
    """

    def __init__(
        self,
        name: str,
        describe: Describe,
        max_tokens: int | None,
        linked: bool,
        taps: Sequence[Tap] = (),
        smoothing: Smoothing | None = None,
    ) -> None:
        self.graphs = True
        self.replays = 0
        self.on_gradients_ready: Callable[[int], None] | None = None
        self._name, self._describe, self._max_tokens, self._linked = name, describe, max_tokens, linked
        self._taps, self._smoothing = tuple(taps), smoothing
        self._plans: dict[torch.dtype | None, Plan | None] = {}  # None where weights are computed at each call
        self._snapshot: Snapshot | None = None
        self._just_changed = False
        self._last_job: Job | None = None  # of the last call, if another like it may be started ahead
        self._ahead: _Ahead | None = None

    def reset(self) -> None:
        """Forgets the description and the graphs."""
        self._plans, self._last_job = {}, None

    def forget_ahead(self) -> None:
        self._ahead = None

    def follow(self, snapshot: Snapshot) -> None:
        """Keeps the graphs through a change of the module that leaves its description as it was."""
        if snapshot is not self._snapshot:
            self._snapshot = snapshot
            if any(plan is None or self._describe(plan.weights) != plan.model for plan in self._plans.values()):
                self._plans, self._just_changed = {}, True

    def run(self, call: Call) -> tuple[Any, torch.Tensor | None]:
        """Returns the loss with the sums of `ops.cross_entropy`'s results, or else the output, paired with any taps."""
        inputs = [batch.rows for batch in call[:2] if isinstance(batch, Features)]
        dtype = None if inputs and inputs[-1].dtype == torch.float64 else autocast_dtype(call.device)
        can_replay = self.graphs and call.target.packing.rows and not _is_checkpointing()
        capturer = capturer_for(call.device) if can_replay else None
        # Even without graphs, a whole step is quicker on a plan: its gradients then go straight into the flat buffers.
        plan = self._plan(dtype) if capturer is not None or self._smoothing is not None else None
        # A module that changes at every call, as under a dropout schedule, would be captured at every call.
        changed, self._just_changed = self._just_changed, False
        weights = Weights(dtype) if plan is None else plan.weights
        model = self._describe(weights) if plan is None else plan.model
        ahead, self._ahead, self._last_job = self._ahead, None, None
        if ahead is not None and (ahead.plan, ahead.call) != (plan, call):
            ahead = None  # which frees its slot
        feeds = self._feeds(model, plan, call) if ahead is None else ahead.feeds
        used, inputs = _used(weights, model, call.kept), []
        for side, (batch, _, _) in feeds.items():
            if isinstance(batch, Features):
                unread = side == SOURCE and not _attends(call.kept)
                inputs.append((batch.rows.detach() if unread else batch.rows).to(dtype or batch.rows.dtype))
        fed = [side for side, feed in feeds.items() if isinstance(feed.batch, Features)]
        needs = {side for side, x in zip(fed, inputs, strict=True) if x.requires_grad and torch.is_grad_enabled()}
        learns = torch.is_grad_enabled() and (trains(model) if plan is None else plan.trains)
        job = Job(model, learns or bool(needs), (SOURCE in needs, TARGET in needs), self._taps, self._smoothing)
        launch = functools.partial(_launch, job, feeds, call, fed)
        if plan is None:
            run = launch()
            return run_block(
                run.forward, lambda *args: finish(run.backward(*args)), weights, *inputs, used=used
            ), run.totals
        # The launched path has the words for inputs that do not fit.
        fits = all((x.device, x.dtype) == (plan.like.device, plan.like.dtype) for x in inputs)
        capturer = capturer if fits and not changed and not (job.keep and plan.offloads) else None
        with taking_turns(capturer):
            planned = _PlannedRun(plan, launch, self.on_gradients_ready)
            with torch.inference_mode(False):
                if learns:
                    link = plan.link if self._linked else None
                    planned.delivery = Delivery(plan.gradients, link, used, model.projection is not None)
                with torch.no_grad(), without_autocast(call.device):
                    plan.weights.frozen.follow()
                    if capturer is not None:
                        started = ahead.run if ahead is not None and ahead.job == job else None
                        planned.is_first = started is not None
                        planned.run = started or self._replayed(capturer, plan, job, feeds, call.seed)
            self.replays += planned.run is not None
            usual = planned.run is not None and learns and not inputs and call.kept == (None, None)
            self._last_job = job if usual and self.on_gradients_ready is None else None
            output = run_block(
                planned.forward, planned.backward, planned.delivery or Weights(), *inputs, on=call.device
            )
        return output, planned.totals

    def _start_ahead(self, call: Call) -> None:
        """Replays a forward pass as the last call did, without looking whether the model is still the same.

        `run` looks, while the device works, and takes the pass over if nothing differs. A stale one harms nothing.
        """
        job, self._last_job = self._last_job, None
        plan, capturer = self._plans.get(autocast_dtype(call.device)), capturer_for(call.device)
        if job is None or plan is None or capturer is None or job.model is not plan.model or plan.slots.any_busy():
            return
        with contextlib.suppress(UserError, torch.cuda.OutOfMemoryError):  # `run` meets these again
            feeds = self._feeds(plan.model, plan, call)
            with capturer.turn(), torch.no_grad(), without_autocast(call.device):
                plan.weights.frozen.follow()
                if (run := self._replayed(capturer, plan, job, feeds, call.seed, first=True)) is not None:
                    run.start(())
                    self._ahead = _Ahead(plan, call, job, feeds, run)

    def _lay_out(self) -> None:
        """Moves the parameters to where they are to stay, before a plan notes their addresses."""

    def _plan(self, dtype: torch.dtype | None) -> Plan | None:
        if (plan := self._plans.get(dtype)) is not None and not plan.weights.is_current():
            self._plans, self._just_changed = {}, self._smoothing is None
            del plan  # its memory is freed before the next one's is taken
        if dtype not in self._plans:
            with torch.inference_mode(False):
                self._lay_out()
                try:
                    self._plans[dtype] = Plan(self._name, self._describe, dtype, self._max_tokens)
                except ComputedWeightError:
                    self._plans[dtype] = None
        return self._plans[dtype]

    def _feeds(self, model: Model, plan: Plan | None, call: Call) -> dict[int, Feed]:
        """Each side that the model reads, in the order of the forward pass."""
        source = None if model.decoder.stack.memory is None else call.source
        if (source is None) != (model.decoder.stack.memory is None):
            raise ValueError("cross-attention needs the encoder's output")
        in_fp8, feeds = fp8.take_request(), {}
        if source is not None:
            shape = source.packing.shape(False, gated=call.kept[SOURCE] is not None)
            feeds[SOURCE] = Feed(source, shape._replace(fp8=in_fp8), call.kept[SOURCE])
        attended = None if source is None else source.packing
        shape = call.target.packing.shape(call.causal, attended, call.kept[TARGET] is not None)
        if in_fp8 and model.projection is not None:
            fp8.check_products(model)
        if in_fp8:
            is_fp8 = functools.partial(kv_product_is_fp8, model) if plan is None else plan.kv_is_fp8
            shape = shape._replace(fp8=True, fp8_kv=source is not None and is_fp8(feeds[SOURCE].shape.rows))
        feeds[TARGET] = Feed(call.target, shape, call.kept[TARGET])
        for side, (batch, _, _) in feeds.items():
            if isinstance(batch, Tokens) and (described := (model.encoder, model.decoder)[side]) is not None:
                batch.check(self._name if model.projection is None else NAMES[side], described)
        if model.projection is not None and isinstance(call.target, Tokens):
            check_ids("target", call.target.target_range, model.projection.outputs)
        return feeds

    def _replayed(
        self, capturer: Capturer, plan: Plan, job: Job, feeds: Mapping[int, Feed], seed: object, first: bool = False
    ) -> Replayed | None:
        """None if every slot is busy. With `first`, any present gradients will be gone by the backward pass."""
        rows, widths = [0, 0], [0, 0]
        for side, (batch, _, _) in feeds.items():
            rows[side] = batch.packing.room()
            if isinstance(batch, Features) and job.side(side) is not None:
                widths[side] = batch.rows.shape[1]
        kind = Kind(job.keep, seed is not None, (widths[SOURCE], widths[TARGET]))
        # A whole step's features without padding are clips or images of one size.
        source = feeds[SOURCE].batch if SOURCE in feeds and job.model.projection is not None else None
        is_steady = isinstance(source, Features) and source.packing.rows == source.packing.batch * source.packing.length
        make_buffers = functools.partial(Buffers, plan, job, kind)
        slot = plan.slots.take(capturer, kind, rows, make_buffers, SOURCE if is_steady else None)
        if slot is None:
            return None
        # An earlier forward pass that still waits may well have left gradients by this one's backward pass.
        is_flat = job.keep and plan.trains and plan.gradients.are_flat
        adds = is_flat and not first and (plan.gradients.are_held() or plan.slots.any_busy())
        segmented, with_taps = job.keep and self.on_gradients_ready is not None, job.keep and plan.taps_get_gradients
        return Replayed(plan, job, slot, feeds, Variant(job.inputs_need_gradients, adds, segmented, with_taps), seed)


class _PlannedRun:
    """One forward pass on a plan, and its backward passes. It launches whatever its replay, if any, cannot serve."""

    def __init__(self, plan: Plan, launch: Callable[..., Launched], announce: Callable[[int], None] | None) -> None:
        self._plan, self._launch, self._announce = plan, launch, announce
        self.run: Replayed | Launched | None = None
        self.delivery: Delivery | None = None
        self.is_first = False  # of an update's passes

    def forward(self, *arguments: Any) -> tuple[Any, Any]:
        if self.run is None:
            self._plan.weights.refresh()
            self.run = self._launch()
        result = self.run.forward(*arguments)
        self.totals = self.run.totals
        return result

    def backward(self, d_output: Any, saved: Any) -> tuple[Any, ...]:
        run, plan = self.run, self._plan
        assert run is not None
        with taking_turns(run.capturer if isinstance(run, Replayed) else None):
            if isinstance(run, Replayed) and not self._can_replay(run, d_output):
                run.give_up()
                plan.weights.frozen.follow()
                plan.weights.refresh()
                run = self._launch(repeats_replay=True)
                _, saved = run.forward(*(saved[0] if saved else ()), True)
            backward = functools.partial(self._steps, run, d_output, saved)
            if self.delivery is None:
                return finish(backward(False))
            adds = run.variant.adds if isinstance(run, Replayed) else None
            return self.delivery.run(backward, adds, plan.final_after, self._announce, self.is_first)

    def _can_replay(self, run: Replayed, d_output: Any) -> bool:
        """Not a second backward pass, the first that reaches the taps, or one whose weights FSDP has gathered anew."""
        reaches_taps = isinstance(d_output, tuple) and d_output[1] is not None
        self._plan.taps_get_gradients |= reaches_taps
        stays_put = self.totals is not None or self._plan.weights.is_current()
        return run.awaits_backward() and stays_put and (run.variant.with_taps or not reaches_taps)

    def _steps(self, run: Replayed | Launched, d_output: Any, saved: Any, adds: bool) -> InputGradients:
        if isinstance(run, Replayed):
            return run.backward(d_output, saved)
        return run.backward(d_output, saved, functools.partial(self._plan.expect_gradients, adds=adds))


def _launch(
    job: Job, feeds: Mapping[int, Feed], call: Call, fed: Sequence[int], repeats_replay: bool = False
) -> Launched:
    backend, job = backend_for(torch.empty(0, device=call.device)), job._replace(repeats_replay=repeats_replay)
    return Launched(backend, job, send_feeds(job, feeds, call.seed, call.device), fed)


def _attends(kept: tuple[Kept, Kept]) -> bool:
    """Whether LayerDrop has left any layer that reads the source."""
    return any(kept[TARGET] or (True,))


def _used(weights: Weights, model: Model, kept: tuple[Kept, Kept]) -> set[int] | None:
    """The ids of the parameters that get a gradient, or None for all. As in autograd, dropped layers get none."""
    if all(kept[SOURCE] or ()) and all(kept[TARGET] or ()):
        return None
    used = weights.used_by(model.decoder, kept[TARGET]) | weights.ids_in(model.projection)
    return used | weights.used_by(model.encoder, kept[SOURCE]) if model.encoder and _attends(kept) else used


def _is_checkpointing() -> bool:
    """Activation checkpointing frees what a forward pass saved, which a graph's pool would go on holding."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are set"):
            return in_backward_pass()
    except RuntimeError:
        return True
