"""A stage's way through graphs: its buffers, the pass that is recorded, and the copies on either side of a replay."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.blocks.model import Input, Side
from lsaccel.blocks.stack import finish
from lsaccel.blocks.sublayer import Tap
from lsaccel.engine.autograd import BlockWeights, needs_gradients, run_block
from lsaccel.engine.backend import TorchBackend, backend_for, nvtx_range
from lsaccel.engine.batch import TARGET, Contents, Kept, Tokens
from lsaccel.engine.binding import FixedWeights, Weights
from lsaccel.engine.fp8 import side_with_fp8
from lsaccel.engine.graphs import Capturer
from lsaccel.engine.packing import Packing, Shape
from lsaccel.engine.parameter_link import ParameterLink
from lsaccel.engine.passes import Buffers
from lsaccel.engine.slots import Slots
from lsaccel.engine.weights import Bind, parameters_in, without_autocast
from lsaccel.ops.contract import Parameter


class Request(NamedTuple):
    """What a stage was asked for, apart from the tensors that may need gradients."""

    tokens: Tokens | None
    packing: Packing
    source: Packing | None
    shape: Shape
    seed: torch.Tensor | None
    kept: Kept


def used_after_layer_drop(
    weights: Weights, side: Side, kept: Kept, memory: torch.Tensor | None
) -> tuple[set[int] | None, Any]:
    """As in autograd, dropped layers get no gradient, and nor does the source if no layer attends to it."""
    if kept is None or all(kept):
        return None, memory
    return weights.used_by(side, kept), memory if memory is None or any(kept) else memory.detach()


class _StageBuffers(Buffers):
    def __init__(
        self, backend: TorchBackend, plan: GraphedSide, width: int, limits: Sequence[int], drops: bool, keep: bool
    ):
        super().__init__(backend, [plan.side], limits, drops, keep)
        self._outputs, self._width = 1 + len(plan.taps), width
        dtype = next(iter(plan.weights.groups)).value.dtype
        self.features = backend.empty((limits[TARGET] if plan.side.embedding is None else 0, width), dtype)
        self._results = plan.shared("results", backend.empty((self._outputs * limits[TARGET] * width,), dtype))
        self.d_memory_kv = plan.shared("d_memory_kv", self.d_memory_kv)

    def results(self, rows: int) -> torch.Tensor:
        """`[outputs, rows, width]`: the outputs, later their gradients, and last the gradient of the features."""
        return self._results[: self._outputs * rows * self._width].view(self._outputs, rows, self._width)


class GraphedSide:
    """The side as described for one compute type, with its graphs."""

    def __init__(
        self,
        name: str,
        describe: Callable[[Bind], Side],
        dtype: torch.dtype | None,
        taps: Sequence[Tap],
        max_tokens: int | None,
        linked: bool,
    ) -> None:
        self.name, self.taps, self.weights = name, taps, FixedWeights(dtype)
        self.side = describe(self.weights)
        self.weights.seal()
        self.taps_get_gradients = False  # until one does, the backward graphs leave them out
        self._linked = linked and any(handle.trainable for handle in self.weights.groups)
        self._link: ParameterLink | None = None
        self._shared = weakref.WeakValueDictionary[object, torch.Tensor]()
        self._slots = Slots[_StageBuffers](name, max_tokens)

    def replay(
        self, capturer: Capturer, call: Request, features: torch.Tensor | None, memory: torch.Tensor | None
    ) -> Any:
        """As `run_side`, or None if graphs cannot serve this call."""
        side, weights = self.side, self.weights
        value = next(iter(weights.groups)).value
        used, memory = used_after_layer_drop(weights, side, call.kept, None if side.stack.memory is None else memory)
        inputs = [x for x in (features, memory) if x is not None]
        keep, drops = needs_gradients([*inputs, *weights.tensors()]), call.seed is not None
        # The general path has the words for inputs that do not fit.
        fits = all(x.device == value.device and (weights.dtype or x.dtype) == value.dtype for x in inputs)
        if not fits or (memory is None) != (side.stack.memory is None) or (keep and side.stack.offload):
            return None
        if call.tokens is not None:
            call.tokens.check(self.name, side)
        width = (inputs[0] if side.embedding is None else side.embedding.table.value).shape[1]
        make_buffers = functools.partial(_StageBuffers, backend_for(value), self, width, drops=drops, keep=keep)
        rows = (0 if memory is None or call.source is None else call.source.room(), call.packing.room())
        slot = self._slots.take(capturer, (keep, drops, width), rows, make_buffers)
        if slot is None:
            return None
        if keep:
            weights.allocate_gradients()
        with_taps = keep and self.taps_get_gradients
        work = functools.partial(self.side_pass, capturer.backend, slot.buffers, with_taps)
        with torch.inference_mode(False), torch.no_grad(), without_autocast(value.device):
            recording = self._slots.recording(slot, TARGET, call.shape, with_taps, work)
        run = _Run(self, capturer, call, functools.partial(make_buffers, rows))
        run.start(slot.buffers, recording.replay(), with_taps)
        slot.hold_for(run)
        shown: BlockWeights = weights
        if keep and self._linked and used is None:
            self._link = self._link or ParameterLink(weights)
            shown = self._link.for_one_pass()
        return run_block(run.forward, run.backward, shown, *(x.to(value.dtype) for x in inputs), used=used)

    def shared(self, name: str, buffer: torch.Tensor) -> torch.Tensor:
        """One buffer of this name and shape for all slots. It holds nothing from a forward to a backward pass."""
        return self._shared.setdefault((name, buffer.shape), buffer)

    def side_pass(self, backend: TorchBackend, buffers: _StageBuffers, with_taps: bool, shape: Shape) -> Iterator[None]:
        """The forward pass and, after one yield, the backward pass."""
        given, context = buffers.start(backend, TARGET, shape)
        if self.side.embedding is None:
            given = Input(features=buffers.features[: shape.rows])
        context.taps, results = dict.fromkeys(self.taps), buffers.results(shape.rows)
        side = side_with_fp8(self.side, shape.rows) if shape.fp8 else self.side
        output, saved = side.forward(backend, given, context, buffers.keep)
        torch.stack([output, *context.taps.values()], out=results)
        del output
        context.taps = {}
        if not buffers.keep:
            return
        yield
        _expect_gradients(self.weights.groups)
        context.d_taps = dict(zip(self.taps, results[1:], strict=True)) if with_taps else {}
        d_x = finish(side.backward(backend, results[0], given, saved, context))
        if self.side.embedding is None:
            results[0].copy_(d_x)


class _Run:
    """One replayed forward pass, and its backward pass if that comes.

    The source's keys and values are made outside the graphs, which therefore do not depend on the source's length.
    """

    def __init__(
        self, plan: GraphedSide, capturer: Capturer, call: Request, make_buffers: Callable[[], _StageBuffers]
    ) -> None:
        self._plan, self._capturer, self._call, self._make_buffers = plan, capturer, call, make_buffers
        self._backend = backend_for(next(iter(plan.weights.groups)).value)
        self._pending: tuple[_StageBuffers, Iterator[object], bool] | None = None

    def start(self, buffers: _StageBuffers, steps: Iterator[object], with_taps: bool) -> None:
        self._pending = buffers, steps, with_taps

    def awaits_backward(self) -> bool:
        return self._pending is not None

    def forward(self, *arguments: Any) -> tuple[Any, Any]:
        *inputs, keep = arguments
        results = self._forward(inputs)[:, : self._call.packing.rows]
        if not keep:
            self._pending = None
        output = results[0].clone()
        return (output, results[1:].clone()) if self._plan.taps else output, inputs

    def backward(self, d_outputs: Any, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        plan, shape, rows = self._plan, self._call.shape, self._call.packing.rows
        d_output, d_taps = d_outputs if plan.taps else (d_outputs, None)
        with self._capturer.turn(), nvtx_range(f"{plan.name} backward", self._backend.torch_device):
            plan.taps_get_gradients |= d_taps is not None
            if self._pending is None or (d_taps is not None and not self._pending[2]) or not plan.weights.is_current():
                # A second backward pass, the first to reach the taps, or weights that FSDP has gathered elsewhere:
                # run the forward pass again, without graphs.
                buffers = self._make_buffers()
                self.start(
                    buffers, plan.side_pass(self._backend, buffers, d_taps is not None, shape), d_taps is not None
                )
                self._forward(inputs)
            assert self._pending is not None
            (buffers, steps, with_taps), self._pending = self._pending, None
            results = buffers.results(shape.rows)
            _write_rows(results[0], d_output)
            if with_taps:
                _write_rows(results[1:], d_taps)
            next(steps, None)
            gradients = [results[0, :rows].clone()] if plan.side.embedding is None else []
            if (projection := plan.side.stack.memory) is not None:
                _expect_gradients(parameters_in(projection))
                gradients.append(projection.backward(self._backend, inputs[-1], buffers.d_memory_kv[: len(inputs[-1])]))
        return tuple(gradients)

    def _forward(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        assert self._pending is not None
        (buffers, steps, _), call, side = self._pending, self._call, self._plan.side
        source = None if call.source is None or side.stack.memory is None else Contents(call.source)
        buffers.batch.load([source, Contents(call.packing, call.tokens, side.first_position, call.kept)])
        if call.seed is not None:
            buffers.batch.seed.copy_(call.seed)
        self._plan.weights.refresh()
        if side.embedding is None:
            _write_rows(buffers.features[: call.shape.rows], inputs[0])
        if side.stack.memory is not None:
            side.stack.memory.forward(self._backend, inputs[-1], into=buffers.memory_kv[: len(inputs[-1])])
        next(steps, None)
        return buffers.results(call.shape.rows)


def _expect_gradients(handles: Iterable[Parameter]) -> None:
    for handle in handles:
        handle.filled = False


def _write_rows(buffer: torch.Tensor, rows: torch.Tensor | None) -> None:
    """Filler rows get zeros. A NaN left there by an earlier batch would reach the weights' gradients."""
    count = 0 if rows is None else rows.shape[-2]
    if rows is not None:
        buffer[..., :count, :].copy_(rows)
    if count < buffer.shape[-2]:
        buffer[..., count:, :].zero_()
