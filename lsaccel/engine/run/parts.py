"""A lone layer, an embedding or the loss, for callers that bring their own spans or rows. These have no graphs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Model, Side
from lsaccel.blocks.stack import Stack, finish
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import backend_for, draw_seed
from lsaccel.engine.batch.packing import Packing, Shape, to_device
from lsaccel.engine.batch.tokens import SOURCE, TARGET, Tokens
from lsaccel.engine.params.binding import Weights
from lsaccel.engine.params.gathered import GatheredWeights
from lsaccel.engine.params.weights import Bind, autocast_dtype, compute_dtype
from lsaccel.engine.run import fp8
from lsaccel.engine.run.autograd import needs_gradients, run_block
from lsaccel.engine.run.launched import Launched
from lsaccel.engine.run.passes import Job, Start
from lsaccel.ops.attention import Spans
from lsaccel.ops.cross_entropy import Smoothing

_NO_LAYERS = Stack([], pre_norm=False)
_SITES_PER_PART = 1 << 10


class SideInParts:
    """One side's batch, for a caller that has the weights of only one part of the side at a time.

    A part that runs twice under one `number`, as under activation checkpointing, draws the same dropout masks.
    """

    def __init__(
        self, packing: Packing, device: torch.device, drops: bool, source: Packing | None, described: dict[int, Any]
    ) -> None:
        """A side with a `source` is a decoder. `described` keeps the parts' descriptions from one batch to the next."""
        self._described = described
        cross_spans = None if source is None else packing.cross_spans(device, source)
        spans, seed = packing.self_spans(device, source is not None), draw_seed(device) if drops else None
        self._device, self._context = device, Context(spans, seed, cross_spans=cross_spans)
        self._shape = Shape(packing.rows, causal=False, long=False, fp8=fp8.take_request())
        self._dtype = autocast_dtype(device)

    def run(
        self,
        number: int,
        describe: Callable[[Bind], Side],
        x: Tokens | torch.Tensor,
        memory: torch.Tensor | None = None,
        stand_ins: Mapping[int, torch.Tensor] | None = None,
        parameters: Iterable[torch.Tensor] = (),
    ) -> torch.Tensor:
        """Without autocast, all parts compute in the type of the first features. `stand_ins` are as for the weights.

        A part whose `parameters` are given is described again only when one is replaced, frozen or thawed.
        """
        if isinstance(x, torch.Tensor):
            self._dtype = self._dtype or x.dtype
        state = [(id(each), each.requires_grad, self._dtype) for each in (() if stand_ins else parameters)]
        known_state, weights, side = self._described.get(number, (None, None, None))
        if state == known_state:
            weights.bring_back()
        else:
            side = describe(weights := GatheredWeights(self._dtype, stand_ins))
            if state:
                self._described[number] = state, weights, side
        start = Start(self._shape, dataclasses.replace(self._context, first_site=number * _SITES_PER_PART))
        inputs = {} if memory is None or side.stack.memory is None else {SOURCE: memory}
        if isinstance(x, Tokens):
            x.check("source" if self._context.cross_spans is None else "target", side)
            ids, positions = (
                to_device(each, self._device).int() for each in (x.ids, x.positions + side.first_position)
            )
            start = start._replace(ids=ids, positions=positions)
        else:
            inputs[TARGET] = x
        output = _run(Model(None, side), weights, start, {each: inputs[each].to(self._dtype) for each in inputs})
        self._dtype = output.dtype
        return output


def run_stack(
    describe: Callable[[Bind], Stack],
    x: torch.Tensor,
    spans: Spans,
    *,
    training: bool,
    memory: torch.Tensor | None = None,
    cross_spans: Spans | None = None,
) -> torch.Tensor:
    """Runs layers over `x`, `[rows, width]`, attending to `memory`, `[source rows, source width]`."""
    weights = Weights(compute_dtype(x) if torch.is_autocast_enabled(x.device.type) else None)
    stack, dtype = describe(weights), weights.dtype or x.dtype
    if not stack.layers and stack.final_norm is None:
        return x
    context = Context(spans, draw_seed(x.device) if training else None, cross_spans=cross_spans)
    inputs = {TARGET: x.to(dtype)}
    if stack.memory is not None:
        if memory is None or cross_spans is None:
            raise ValueError("cross-attention needs the encoder's output")
        inputs = {SOURCE: memory.to(dtype), **inputs}
    return _run(Model(None, Side(None, stack)), weights, Start(_shape(x, fp8.take_request()), context), inputs)


def run_embedding(
    describe: Callable[[Bind], Embedding], ids: torch.Tensor, positions: torch.Tensor | None, *, training: bool
) -> torch.Tensor:
    """`[rows, width]` embeddings of `[rows]` ids, in the table's type. A negative id gives zeros."""
    weights = Weights()
    embedding = describe(weights)
    context = Context(seed=draw_seed(ids.device) if training and embedding.dropout else None)
    start = Start(_shape(ids), context, ids.int(), None if positions is None else positions.int())
    return _run(Model(None, Side(embedding, _NO_LAYERS)), weights, start, {})


def run_loss(
    describe: Callable[[Bind], Linear],
    features: torch.Tensor,
    targets: torch.Tensor,
    smoothing: Smoothing,
    scale: float,
    gathered: bool = False,
) -> torch.Tensor:
    """The summed loss of `features * scale`, `[rows, width]`, under a projection. A negative target is not scored."""
    weights = (GatheredWeights if gathered else Weights)(compute_dtype(features))
    model = Model(None, Side(None, _NO_LAYERS), describe(weights), scale)
    start = Start(_shape(features, fp8.take_request()), Context(), targets=targets)
    return _run(model, weights, start, {TARGET: features.to(weights.dtype)}, smoothing)


def _shape(rows: torch.Tensor, in_fp8: bool = False) -> Shape:
    return Shape(len(rows), causal=False, long=False, fp8=in_fp8)


def _run(
    model: Model, weights: Weights, start: Start, inputs: dict[int, torch.Tensor], smoothing: Smoothing | None = None
) -> torch.Tensor:
    starts = {SOURCE: Start(_shape(inputs[SOURCE]), Context())} if SOURCE in inputs else {}
    source, target = (side in inputs and needs_gradients([inputs[side]]) for side in (SOURCE, TARGET))
    job = Job(model, source or target or needs_gradients(weights.tensors()), (source, target), (), smoothing)
    backend = backend_for(inputs[TARGET] if start.ids is None else start.ids)
    run = Launched(backend, job, {**starts, TARGET: start}, list(inputs))
    if not isinstance(weights, GatheredWeights):
        return run_block(run.forward, lambda *args: finish(run.backward(*args)), weights, *inputs.values())

    def backward(*args: Any) -> Any:
        weights.bring_back()
        d_inputs = finish(run.backward(*args))
        weights.set_aside()
        return d_inputs

    output = run_block(run.forward, backward, weights, *inputs.values(), on=backend.torch_device)
    weights.set_aside()
    return output
