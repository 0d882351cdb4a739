"""One side's forward and backward pass as a generator, with no autograd and no host reads.

A pass yields once when its forward half is done, and then after each part whose weight matrices' gradients are done.
Its launches depend on its own `Shape` only, so the graphs of an encoder and a decoder add up rather than multiply.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Input, Model, Side
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch import SOURCE, TARGET, DeviceBatch
from lsaccel.engine.fp8 import side_with_fp8, with_fp8
from lsaccel.engine.loss import Loss, casts_whole
from lsaccel.engine.packing import Shape
from lsaccel.ops.contract import wide
from lsaccel.ops.cross_entropy import LOG_SUM_EXP, Smoothing
from lsaccel.ops.fp8.cast import Factors, cast_gradient, pitch_for
from lsaccel.ops.spans import cross_spans, self_spans

SITES_PER_SIDE = 1 << 32


class Buffers:
    """The tensors at fixed addresses that a side's passes start from: the batch, and the source's keys and values."""

    def __init__(
        self, backend: TorchBackend, sides: Sequence[Side], limits: Sequence[int], drops: bool, keep: bool
    ) -> None:
        self.batch = DeviceBatch(backend.torch_device, limits, max(len(side.stack.layers) for side in sides))
        self.drops, self.keep = drops, keep
        self.memory_kv = self.d_memory_kv = torch.empty(0)
        if (memory := sides[-1].stack.memory) is not None:
            weight = memory.weight.value
            self._kv_memory = backend.empty((pitch_for(limits[SOURCE]), len(weight)), weight.dtype)
            self.memory_kv = self._kv_memory[: limits[SOURCE]]
            self.d_memory_kv = torch.empty_like(self.memory_kv) if keep else self.d_memory_kv

    def cast_kv_gradient(self, backend: TorchBackend, product: Linear, rows: int) -> Factors:
        """Its two layouts in FP8 take the place of the keys and values, which the decoder is done with."""
        first, second = self._kv_memory.view(torch.uint8).view(2, -1)
        width, pitch = product.outputs, pitch_for(rows)
        into = first[: rows * width].view(rows, width), second[: width * pitch].view(width, pitch)
        return cast_gradient(backend, self.d_memory_kv[:rows], product.to_cast, product.bias, into)

    def start(self, backend: TorchBackend, side: int, shape: Shape) -> tuple[Input, Context]:
        """Launches the kernels that make the side's spans."""
        rows = self.batch.rows(side, shape.rows)
        spans = self_spans(backend, rows.bounds, shape.rows, shape.causal, shape.long)
        context = Context(spans, self.batch.seed if self.drops else None, side * SITES_PER_SIDE)
        context.gates = rows.gates if shape.gated else None
        if side == TARGET and (source_rows := len(self.memory_kv)):
            source = self.batch.rows(SOURCE, source_rows).bounds
            context.cross_spans = cross_spans(backend, rows.bounds, shape.rows, source, source_rows, shape.long_cross)
            context.memory_kv, context.d_memory_kv = self.memory_kv, self.d_memory_kv
        return Input(rows.ids, rows.positions), context


class StepBuffers(Buffers):
    """Those of a whole step, which ends in the sums of `ops.cross_entropy`'s results."""

    def __init__(self, backend: TorchBackend, model: Model, limits: Sequence[int], drops: bool, keep: bool) -> None:
        super().__init__(backend, [model.encoder or model.decoder, model.decoder], limits, drops, keep)
        sums = getattr(torch, wide(backend.dtype(model.projection.weight.value)))
        self.totals, self.d_loss = backend.empty((LOG_SUM_EXP,), sums), backend.empty((), sums)


def encoder_pass(backend: TorchBackend, model: Model, buffers: Buffers, shape: Shape) -> Iterator[object]:
    """From source ids to the keys and values of every decoder layer."""
    encoder, memory = model.encoder, model.decoder.stack.memory
    assert encoder is not None and memory is not None
    given, context = buffers.start(backend, SOURCE, shape)
    product = with_fp8(memory, shape.rows) if shape.fp8 else memory
    side = side_with_fp8(encoder, shape.rows, product.fp8) if shape.fp8 else encoder
    output, saved = side.forward(backend, given, context, buffers.keep)
    _, output = product.forward_saving(backend, output, into=buffers.memory_kv[: shape.rows])
    if not buffers.keep:
        return
    yield None
    d_kv = buffers.cast_kv_gradient(backend, product, shape.rows) if product.fp8 else buffers.d_memory_kv[: shape.rows]
    d_output = product.backward(backend, output, d_kv)
    del output, d_kv
    yield memory
    yield from _as_layers_of(encoder, side.backward(backend, d_output, given, saved, context))


def decoder_pass(
    backend: TorchBackend, model: Model, buffers: StepBuffers, shape: Shape, smoothing: Smoothing
) -> Iterator[object]:
    """From target ids to the summed loss."""
    given, context = buffers.start(backend, TARGET, shape)
    side = model.decoder
    if shape.fp8:
        side = side_with_fp8(side, shape.rows, model.feature_scale == 1 and casts_whole(model.projection, shape.rows))
    features, saved = side.forward(backend, given, context, buffers.keep)
    targets = buffers.batch.rows(TARGET, shape.rows).targets
    loss = Loss(backend, model.projection, features, targets, smoothing, model.feature_scale, shape.fp8)
    loss.forward(buffers.totals)
    if not buffers.keep:
        return
    yield None
    d_features = loss.backward(buffers.d_loss)
    del loss, features
    yield model.projection
    yield from _as_layers_of(model.decoder, side.backward(backend, d_features, given, saved, context))


def _as_layers_of(side: Side, steps: Iterator[object]) -> Iterator[object]:
    """Callers know a layer by its identity, which its FP8 form does not share."""
    return (layer for _, layer in zip(steps, reversed(side.stack.layers), strict=True))
