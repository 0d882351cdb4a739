"""A lone layer, an embedding or the loss, for callers that bring their own spans or rows. These have no graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Model, Side
from lsaccel.blocks.stack import Stack, finish
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import backend_for, draw_seed
from lsaccel.engine.batch.packing import Shape
from lsaccel.engine.batch.tokens import SOURCE, TARGET
from lsaccel.engine.params.binding import Weights
from lsaccel.engine.params.gathered import GatheredWeights
from lsaccel.engine.params.weights import Bind, compute_dtype
from lsaccel.engine.run import fp8
from lsaccel.engine.run.autograd import needs_gradients, run_block
from lsaccel.engine.run.launched import Launched
from lsaccel.engine.run.passes import Job, Start
from lsaccel.ops.attention import Spans
from lsaccel.ops.cross_entropy import Smoothing

_NO_LAYERS = Stack([], pre_norm=False)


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
    return launch_part(Model(None, Side(None, stack)), weights, Start(_shape(x, fp8.take_request()), context), inputs)


def run_embedding(
    describe: Callable[[Bind], Embedding], ids: torch.Tensor, positions: torch.Tensor | None, *, training: bool
) -> torch.Tensor:
    """`[rows, width]` embeddings of `[rows]` ids, in the table's type. A negative id gives zeros."""
    weights = Weights()
    embedding = describe(weights)
    context = Context(seed=draw_seed(ids.device) if training and embedding.dropout else None)
    start = Start(_shape(ids), context, ids.int(), None if positions is None else positions.int())
    return launch_part(Model(None, Side(embedding, _NO_LAYERS)), weights, start, {})


def run_loss(
    describe: Callable[[Bind], Linear],
    features: torch.Tensor,
    targets: torch.Tensor,
    smoothing: Smoothing,
    scale: float,
    gathered: bool = False,
) -> torch.Tensor:
    """The summed training loss of `features * scale`, `[rows, width]`. A negative target is not scored."""
    weights = (GatheredWeights if gathered else Weights)(compute_dtype(features))
    model = Model(None, Side(None, _NO_LAYERS), describe(weights), scale)
    drops = any(getattr(adapter, "dropout", 0) for adapter in model.head.adapters)
    context = Context(seed=draw_seed(features.device) if drops else None)
    start = Start(_shape(features, fp8.take_request()), context, targets=targets)
    return launch_part(model, weights, start, {TARGET: features.to(weights.dtype)}, smoothing)


def _shape(rows: torch.Tensor, in_fp8: bool = False) -> Shape:
    return Shape(len(rows), causal=False, long=False, fp8=in_fp8)


def launch_part(
    model: Model, weights: Weights, start: Start, inputs: dict[int, torch.Tensor], smoothing: Smoothing | None = None
) -> torch.Tensor:
    """`inputs` has the features of each side that starts from those. `start` is the target's."""
    starts = {SOURCE: Start(_shape(inputs[SOURCE]), Context(seed=start.context.seed))} if SOURCE in inputs else {}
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
