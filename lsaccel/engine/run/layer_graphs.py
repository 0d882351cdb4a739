"""Graphs for layers whose weights are whole only while they run, as under FSDP.

Layers that are alike share their graphs, and take turns with the buffers that those read. So nothing can stay there
from a layer's forward pass to its backward pass: autograd keeps the layer's inputs, and the backward graph runs the
forward pass again. That costs the device a third more work, and is for batches at which it would wait for the host.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.blocks.model import Model, Side
from lsaccel.blocks.stack import finish
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.batch.device_batch import Contents, DeviceBatch
from lsaccel.engine.batch.packing import Packing, Shape, capacity_for
from lsaccel.engine.batch.tokens import SOURCE, TARGET
from lsaccel.engine.checks.snapshot import Snapshot
from lsaccel.engine.graphs.capture import Capturer
from lsaccel.engine.graphs.slots import Slots
from lsaccel.engine.params.staged import StagedWeights, Staging
from lsaccel.engine.params.weights import Bind, parameters_in
from lsaccel.engine.run.autograd import needs_gradients, run_block
from lsaccel.engine.run.launched import Launched
from lsaccel.engine.run.passes import Job, Start
from lsaccel.engine.torch_private import members, tensors_in
from lsaccel.ops.contract import ceil_div

# Rows times a layer's weights. Above this, on an H100, the second forward pass costs more than the launches do.
MOST_REPLAYED_WORK = 400_000_000_000
# A decoder's graphs depend on both sides' rows, so capacities lie further apart than those of a whole side's graphs.
_COARSENESS = 4
_REQUIRES_GRAD = operator.attrgetter("requires_grad")


class LayerBatch:
    """What all layers of one side have in common in one call. A side with a `source` is a decoder."""

    def __init__(self, capturer: Capturer, packing: Packing, source: Packing | None, fp8: bool) -> None:
        self.capturer, self.packings = capturer, {TARGET: packing} | ({} if source is None else {SOURCE: source})
        self.capacities = tuple(0 if each is None else _capacity(each) for each in (source, packing))
        self.shape = packing.shape(source is not None, source)._replace(rows=self.capacities[TARGET], fp8=fp8)


class _Alike(NamedTuple):
    """One description, and the graphs of all layers that have it."""

    model: Model
    slots: Slots[_Buffers]


class _Layer:
    def __init__(self, module: torch.nn.Module) -> None:
        self._tables = [members(part)[1] for part in module.modules()]
        self.size = sum(parameter.numel() for parameter in module.parameters())
        self.described: tuple[object, StagedWeights, _Alike] | None = None

    def state(self) -> tuple[list[int], list[bool]]:
        """Changes when a parameter is replaced, frozen or thawed, which a sharded model's snapshot leaves out."""
        tensors = tensors_in(self._tables)
        return list(map(id, tensors)), list(map(_REQUIRES_GRAD, tensors))


class LayerGraphs:
    """Those of one side. `name` is for logs."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._snapshot: Snapshot | None = None
        self.just_changed = False  # a module that changes at every call would be captured at every call
        self._forget()

    def follow(self, snapshot: Snapshot) -> None:
        self.just_changed = self._snapshot not in (None, snapshot)
        self._snapshot = snapshot
        if self.just_changed:
            self._forget()

    def gains(self, module: torch.nn.Module, batch: LayerBatch) -> bool:
        if module not in self._layers:
            self._layers[module] = _Layer(module)
        return max(batch.capacities) * self._layers[module].size <= MOST_REPLAYED_WORK

    def run(
        self,
        module: torch.nn.Module,
        describe: Callable[[Bind], Side],
        batch: LayerBatch,
        inputs: Mapping[int, torch.Tensor],
        seed: torch.Tensor | None,
        stand_ins: Mapping[int, torch.Tensor],
    ) -> torch.Tensor:
        """For a module that `gains`. `inputs` has each side's features, and `stand_ins` is as for `StagedWeights`."""
        layer, dtype = self._layers[module], inputs[TARGET].dtype
        state = layer.state(), dtype, {key: each.requires_grad for key, each in stand_ins.items()}
        if layer.described is None or layer.described[0] != state:
            with torch.inference_mode(False), torch.no_grad():
                model = Model(None, describe(weights := StagedWeights(self._staging, dtype)))
            if (alike := next((each for each in self._alike if each.model == model), None)) is None:
                self._alike.append(alike := _Alike(model, Slots(f"a {self._name} layer", None)))
            layer.described = state, weights, alike
        turn = _Turn(*layer.described[1:], batch, inputs, seed, stand_ins)
        return run_block(turn.forward, turn.backward, turn, *inputs.values())

    def _forget(self) -> None:
        self._staging: Staging = {}
        self._layers: dict[torch.nn.Module, _Layer] = {}
        self._alike: list[_Alike] = []


class _Buffers:
    """The tensors at fixed addresses that a slot's graphs read and write, for up to `limits` rows a side."""

    def __init__(self, inputs: Mapping[int, torch.Tensor], is_backward: bool, limits: Sequence[int]) -> None:
        def like(sides: Sequence[int]) -> list[torch.Tensor]:
            return [inputs[side].new_empty(limits[side], inputs[side].shape[1]) for side in sides]

        self.sides = list(inputs)
        self.batch = DeviceBatch(inputs[TARGET].device, limits, 0)
        # A backward graph also reads the output's gradient, and writes only the inputs' gradients.
        self._read_sides = [*self.sides, TARGET] if is_backward else self.sides
        self._written_sides = self.sides if is_backward else [TARGET]
        self.read, self.written = like(self._read_sides), like(self._written_sides)
        self._loaded: LayerBatch | None = None

    def load(self, batch: LayerBatch, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Fills `read`, and returns the batch's rows of `written`."""
        if batch is not self._loaded:
            packings = batch.packings
            self.batch.load([Contents(packings[side]) if side in packings else None for side in (SOURCE, TARGET)])
            # A NaN that an earlier batch has left in the filler rows would reach the weights' gradients.
            self._read_rows = [x.zero_()[: packings[i].rows] for x, i in zip(self.read, self._read_sides, strict=True)]
            self._written_rows = [x[: packings[i].rows] for x, i in zip(self.written, self._written_sides, strict=True)]
            self._loaded = batch
        for rows, tensor in zip(self._read_rows, tensors, strict=True):
            rows.copy_(tensor)
        return self._written_rows


class _Turn:
    """One layer's forward pass and its backward passes. `run_block` takes it as the weights too."""

    def __init__(
        self,
        weights: StagedWeights,
        alike: _Alike,
        batch: LayerBatch,
        inputs: Mapping[int, torch.Tensor],
        seed: torch.Tensor | None,
        stand_ins: Mapping[int, torch.Tensor],
    ) -> None:
        self._weights, self._alike, self._batch, self._seed, self._stand_ins = weights, alike, batch, seed, stand_ins
        self._needs = {side: needs_gradients([x]) for side, x in inputs.items()}
        self._gradients: list[torch.Tensor | None] = []

    def tensors(self) -> list[torch.Tensor]:
        tensors = self._weights.tensors()
        return [self._stand_ins.get(id(each), each) for each in tensors] if self._stand_ins else tensors

    def take_gradients(self, used: object = None) -> list[torch.Tensor | None]:
        gradients, self._gradients = self._gradients, []
        return gradients

    def forward(self, *arguments: Any) -> tuple[torch.Tensor, Any]:
        inputs = list(arguments[:-1])
        with self._batch.capturer.turn():
            return self._replay(inputs, None)[0].clone(), inputs

    def backward(self, d_output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
        with self._batch.capturer.turn():
            d_inputs = self._replay([*inputs, d_output], (self._needs.get(SOURCE, False), self._needs[TARGET]))
            self._gradients = self._weights.copy_gradients()
            return tuple(d.clone() if need else None for d, need in zip(d_inputs, self._needs.values(), strict=True))

    def _replay(self, tensors: Sequence[torch.Tensor], needs: tuple[bool, bool] | None) -> list[torch.Tensor]:
        """`needs` says which inputs get a gradient, or is None for a forward pass."""
        (model, slots), batch = self._alike, self._batch
        is_backward, drops = needs is not None, self._seed is not None
        make_buffers = functools.partial(_Buffers, dict(zip(self._needs, tensors, strict=False)), is_backward)
        slot = slots.take(batch.capturer, is_backward, batch.capacities, make_buffers)
        assert slot is not None, "no turn holds on to a slot"
        job, source_rows = Job(model, is_backward, needs or (False, False)), batch.capacities[SOURCE]
        work = functools.partial(_to_record, batch.capturer, job, slot.buffers, drops, source_rows)
        recording = slots.recording(slot, TARGET, batch.shape, (needs, drops, source_rows), work)
        self._weights.load(self._stand_ins)
        results = slot.buffers.load(batch, tensors)
        if self._seed is not None:
            slot.buffers.batch.seed.copy_(self._seed)
        next(recording.replay(), None)
        return results


def _to_record(
    capturer: Capturer, job: Job, buffers: _Buffers, drops: bool, source_rows: int, shape: Shape
) -> Iterator[object]:
    """A forward pass, and with `job.keep` its backward pass, in one graph."""
    backend, rows = capturer.backend, {SOURCE: source_rows, TARGET: shape.rows}
    seed, is_decoder = buffers.batch.seed if drops else None, SOURCE in buffers.sides
    spans, cross_spans = buffers.batch.spans(backend, TARGET, shape, source_rows if is_decoder else None)
    starts = {TARGET: Start(shape, Context(spans, seed, cross_spans=cross_spans))}
    if is_decoder:
        starts[SOURCE] = Start(Shape(source_rows, causal=False, long=False), Context(seed=seed))
    run = Launched(backend, job, starts, buffers.sides)
    inputs = (x[: rows[side]] for x, side in zip(buffers.read, buffers.sides, strict=False))
    output, saved = run.forward(*inputs, job.keep)
    results = [output]
    if job.keep:
        for handle in parameters_in(job.model):
            handle.filled = False
        results = finish(run.backward(buffers.read[-1][: shape.rows], saved))
    for buffer, result in zip(buffers.written, results, strict=True):
        if result is not None:
            buffer[: len(result)].copy_(result)
    yield from ()


def _capacity(packing: Packing) -> int:
    return _COARSENESS * capacity_for(ceil_div(packing.room(), _COARSENESS))
