"""A whole training step, from token ids to the summed loss, as one autograd node.

Its backward pass writes weight gradients straight into the flat buffer. On a GPU both directions are
replayed from CUDA graphs; without graphs the same launches give the same bits.
"""

from __future__ import annotations

import functools
import logging
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from lsaccel.engine.backend import TorchBackend, backend_for, draw_seed
from lsaccel.engine.batch import SOURCE, TARGET, PackedBatch, PackedSide, Shape, capacity_for
from lsaccel.engine.flat import flatten
from lsaccel.engine.graphs import CapturingBackend, GraphSet, Pass, idle_pool_bytes
from lsaccel.engine.layout import Describe, FlatModel, parameter_groups
from lsaccel.engine.passes import DecoderPass, EncoderPass, Exchange, Model, Side
from lsaccel.errors import UserError
from lsaccel.ops.cross_entropy import LOSS, Smoothing

__all__ = ["Model", "Side", "TrainingStep", "parameter_groups"]

logger = logging.getLogger("lsaccel")

_HEADROOM = 1.25  # over the largest batch so far, so that graphs are rarely captured again
_HOST = torch.device("cpu")


class _Graphs:
    """Graphs for batches of up to `limits` rows. They stand and fall together with their exchange."""

    def __init__(self, exchange: Exchange, backend: CapturingBackend) -> None:
        self.exchange = exchange
        exchange.gradient_of_memory()
        self.sets = [GraphSet(backend), GraphSet(backend)]
        self.idle_bytes: int | None = None
        self.user: Callable[[], _Run | None] = lambda: None

    def busy(self) -> bool:
        """Whether the pools hold a forward pass whose backward pass may still come."""
        run = self.user()
        return run is not None and bool(run.passes)


class _Run:
    """One forward pass that awaits its backward pass."""

    def __init__(self, bound: FlatModel, exchange: Exchange, on_ready: Callable[[int], None] | None) -> None:
        self.bound, self.exchange, self.on_ready = bound, exchange, on_ready
        self.passes: dict[int, Pass] = {}
        self.graphs_accumulate: bool | None = None  # which kind of graph was chosen, if any

    def backward(self, d_loss: torch.Tensor) -> None:
        if not self.passes:
            raise RuntimeError("the fused step overwrites its activations, so it allows one backward pass only")
        bound, passes, self.passes = self.bound, self.passes, {}
        self.exchange.d_loss.copy_(d_loss)
        holds = bound.holds_gradients()
        accumulate = holds if self.graphs_accumulate is None else self.graphs_accumulate
        if holds or accumulate:
            bound.flat.gather_gradients()
        earlier = None
        if holds and not accumulate:  # gradients arrived after graphs that overwrite were chosen
            earlier = bound.flat.gradients.clone()
            bound.flat.gradients.zero_()
        for side in sorted(passes, reverse=True):
            if self.graphs_accumulate is None:
                bound.expect_gradients(accumulate, after_decoder=side == SOURCE)
            for part in passes.pop(side).backward():
                if self.on_ready is not None and earlier is None:
                    self.on_ready(bound.final_after(part))
        if earlier is not None:
            bound.flat.gradients += earlier
        bound.attach_gradients()


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, run: _Run) -> torch.Tensor:
        ctx.run = run
        return run.exchange.totals[LOSS].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: torch.Tensor) -> tuple[None, None]:
        ctx.run.backward(d_loss)
        return None, None


class TrainingStep:
    """The summed loss of `module`, which `describe` presents to the blocks.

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
        self.capture_seconds = 0.0
        self.replays = 0
        self._module, self._describe, self._smoothing, self._max_tokens = module, describe, smoothing, max_tokens
        self._anchor = torch.zeros((), requires_grad=True)
        self._short_of_memory = False
        self._bound: FlatModel | None = None
        self._graphs: _Graphs | None = None
        self._capturer: CapturingBackend | None = None  # outlives the graphs: each new stream costs a cuBLAS workspace

    def reset(self) -> None:
        """Forgets the description and the graphs."""
        self._bound = self._graphs = self._capturer = None

    def graph_memory(self) -> int:
        """The bytes that graph pools hold beyond `torch.cuda.memory_allocated`."""
        if self._graphs is None:
            return 0
        if self._graphs.idle_bytes is None:
            self._graphs.idle_bytes = idle_pool_bytes(self._graphs.sets)
        return self._graphs.idle_bytes

    def __call__(self, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss, and the detached sums of loss, negative log-likelihood and correct predictions."""
        # The GPU is waiting, so a replay goes first and is checked afterwards. A stale one harms nothing.
        run = self._forward(batch) if self._graphs is not None else None
        if self._bound is None or not self._bound.current():
            self.reset()
            self._bound, run = FlatModel(self._describe, flatten(self._module)), None
        run = run or self._forward(batch)
        totals = run.exchange.totals.clone()
        return _Loss.apply(self._anchor, run) if run.passes else totals[LOSS].clone(), totals

    def _forward(self, batch: PackedBatch) -> _Run:
        bound, training = self._bound, self._module.training
        assert bound is not None
        _check(batch, bound.model)
        shapes = batch.shapes()
        keep = torch.is_grad_enabled() and bound.any_trainable()
        replay = self.graphs and training and keep and bound.flat.values.is_cuda
        with torch.no_grad():
            if replay and not (self._graphs and self._graphs.busy()):
                return self._replay(bound, batch, shapes)
            backend = backend_for(bound.flat.values)
            run = _Run(bound, Exchange(backend, bound.model, _counts(shapes), training), self.on_gradients_ready)
            _load(run.exchange, batch, bound.model)
            passes = {side: self._start(backend, run.exchange, side, shape, keep) for side, shape in shapes.items()}
        run.passes = passes if keep else {}
        return run

    def _start(self, backend: TorchBackend, exchange: Exchange, side: int, shape: Shape, keep: bool) -> Pass:
        assert self._bound is not None
        if side == SOURCE:
            return EncoderPass(backend, self._bound.model, exchange, shape, keep)
        return DecoderPass(backend, self._bound.model, exchange, shape, keep, self._smoothing)

    def _replay(self, bound: FlatModel, batch: PackedBatch, shapes: dict[int, Shape]) -> _Run:
        kind = (bound.holds_gradients(), self.on_gradients_ready is not None)
        graphs = self._graphs
        if graphs is None or any((shape, kind) not in graphs.sets[side].captured for side, shape in shapes.items()):
            del graphs  # so that old pools can be freed before new ones are made
            try:
                graphs = self._capture_missing(bound, shapes, kind)
            except torch.cuda.OutOfMemoryError:
                self._short_of_memory = True
                raise
        run = _Run(bound, graphs.exchange, self.on_gradients_ready)
        run.graphs_accumulate, graphs.user = kind[0], weakref.ref(run)
        _load(graphs.exchange, batch, bound.model)
        for side, shape in shapes.items():
            run.passes[side] = captured = graphs.sets[side].captured[shape, kind]
            captured.forward.replay()
        self.replays += 1
        return run

    def _capture_missing(self, bound: FlatModel, shapes: dict[int, Shape], kind: tuple[bool, bool]) -> _Graphs:
        began, counts = time.perf_counter(), _counts(shapes)
        limits = (0, 0) if self._graphs is None else self._graphs.exchange.batch.limits
        if counts[SOURCE] > limits[SOURCE] or counts[TARGET] > limits[TARGET]:
            limit = max(*limits, self._limit_for(max(counts)))
            limits, self._graphs = (limit if counts[SOURCE] else 0, limit), None
            logger.info("capturing CUDA graphs for up to %d tokens, and later one for each new batch size", limit)
            torch.cuda.synchronize(bound.flat.values.device)
            torch.cuda.empty_cache()
        # A failure leaves no graphs, rather than a pool in an unknown state.
        graphs, self._graphs = self._graphs, None
        backend = self._capturer = self._capturer or CapturingBackend(backend_for(bound.flat.values), bound.flat.values)
        if graphs is None:
            graphs = _Graphs(Exchange(backend, bound.model, limits, True), backend)
        for side, shape in shapes.items():
            graph_set = graphs.sets[side]
            # The largest comes first and sizes the pool; the others then fit in its blocks.
            for each in (shape,) if graph_set.captured else (shape._replace(rows=limits[side]), shape):
                if (each, kind) not in graph_set.captured:
                    bound.expect_gradients(kind[0], after_decoder=side == SOURCE)
                    start = functools.partial(self._start, backend, graphs.exchange, side, each, True)
                    graph_set.capture((each, kind), start, segmented=kind[1])
        graphs.idle_bytes, self._graphs = None, graphs
        self.capture_seconds += time.perf_counter() - began
        return graphs

    def _limit_for(self, count: int) -> int:
        if self._short_of_memory:  # room for larger batches must not cost the ones that fit
            return count
        most = 0 if self._max_tokens is None else capacity_for(self._max_tokens)
        # Batches far below `max_tokens` are limited by something else, such as a number of sentences.
        return most if count <= most <= 2 * count else capacity_for(int(count * _HEADROOM))


def _counts(shapes: dict[int, Shape]) -> tuple[int, int]:
    return shapes[SOURCE].rows if SOURCE in shapes else 0, shapes[TARGET].rows


def _load(exchange: Exchange, batch: PackedBatch, model: Model) -> None:
    first_positions = (0 if model.encoder is None else model.encoder.first_position, model.decoder.first_position)
    exchange.batch.load(batch, first_positions, 0 if exchange.seed is None else int(draw_seed(_HOST)))


def _check(batch: PackedBatch, model: Model) -> None:
    if (batch.source is None) != (model.encoder is None):
        raise ValueError("a batch has source sentences if and only if the model has an encoder")
    if batch.source is not None and model.encoder is not None:
        _check_side("source", batch.source, model.encoder)
    _check_side("target", batch.target, model.decoder)
    _check_ids("target", batch.target_range, len(model.projection.weight.value))


def _check_side(name: str, sentences: PackedSide, side: Side) -> None:
    _check_ids(name, sentences.id_range, len(side.embedding.table.value))
    positions = side.embedding.positions
    if positions is not None and sentences.longest > (most := len(positions.value) - side.first_position):
        raise UserError(
            f"a {name} sentence has {sentences.longest} tokens, but the model has {most} positions; "
            f"shorten it or raise --max-{name}-positions"
        )


def _check_ids(name: str, id_range: tuple[int, int], vocabulary: int) -> None:
    for token in id_range:
        if not 0 <= token < vocabulary:
            raise UserError(
                f"{name} token id {token} is outside the vocabulary of {vocabulary}; "
                "the data was probably binarised with another dictionary"
            )
