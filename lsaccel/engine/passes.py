"""One side's forward and backward pass as a generator, with no autograd and no host reads.

A pass yields once when its forward half is done, and then after each part whose weight matrices' gradients are done.
Its launches depend on its own `Shape` only, so the graphs of an encoder and a decoder add up rather than multiply.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from lsaccel.blocks.attention import kv_gradient_parts
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Input, Model, Side
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch import SOURCE, TARGET, DeviceBatch
from lsaccel.engine.fp8 import layers_use_fp8, side_with_fp8, with_fp8
from lsaccel.engine.loss import Loss, casts_whole
from lsaccel.engine.packing import Shape
from lsaccel.ops.contract import Parameter, wide
from lsaccel.ops.cross_entropy import LOG_SUM_EXP, Smoothing
from lsaccel.ops.fp8.cast import Factors, Scaled, cast_weight, pitch_for
from lsaccel.ops.fp8.kv_gradient import NOTES_PITCH, KvGradient, settle_kv_gradient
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
            weight, rows = memory.weight.value, limits[SOURCE]
            self.memory_kv = backend.empty((rows, len(weight)), weight.dtype)
            if keep:  # with room for `fp8_kv`, whose rows are padded
                self.d_memory_kv = backend.empty((pitch_for(rows), len(weight)), weight.dtype)[:rows]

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
        stack = model.decoder.stack
        parts = kv_gradient_parts(backend, stack.layers, stack.memory) if keep and stack.memory is not None else 0
        self.kv_notes = backend.empty((parts, NOTES_PITCH), torch.float32)

    def fp8_kv(self, bias: Parameter | None = None) -> KvGradient:
        """Its two layouts take the place of `d_memory_kv`."""
        rows, width = self.d_memory_kv.shape
        size = pitch_for(rows) * width
        first, second = self.d_memory_kv.view(torch.uint8).as_strided((2, size), (size, 1))
        return KvGradient(first.view(-1, width)[:rows], second.view(width, -1), self.kv_notes, bias)


def encoder_pass(backend: TorchBackend, model: Model, buffers: StepBuffers, shape: Shape) -> Iterator[object]:
    """From source ids to the keys and values of every decoder layer."""
    encoder, memory = model.encoder, model.decoder.stack.memory
    assert encoder is not None and memory is not None
    given, context = buffers.start(backend, SOURCE, shape)
    product = memory._replace(fp8=shape.fp8 and kv_product_is_fp8(model, shape.rows))
    side = side_with_fp8(encoder, shape.rows, product.fp8) if shape.fp8 else encoder
    output, saved = side.forward(backend, given, context, buffers.keep)
    _, output = product.forward_saving(backend, output, into=buffers.memory_kv[: shape.rows])
    if not buffers.keep:
        return
    yield None
    if product.fp8 and len(buffers.kv_notes):
        d_output = product.backward(backend, output, _kv_factors(backend, product, buffers, shape.rows))
    else:
        d_output = product.backward(backend, output, buffers.d_memory_kv[: shape.rows])
    del output
    yield memory
    yield from _as_layers_of(encoder, side.backward(backend, d_output, given, saved, context))


def kv_product_is_fp8(model: Model, rows: int) -> bool:
    """For a source of `rows` rows. Both passes go by this: the decoder writes the gradient that the encoder reads."""
    encoder, memory = model.encoder, model.decoder.stack.memory
    return encoder is not None and with_fp8(memory, rows).fp8 and layers_use_fp8(encoder, rows)


def _kv_factors(backend: TorchBackend, product: Linear, buffers: StepBuffers, rows: int) -> Factors:
    """What the decoder's pass left. That wrote as many rows as the buffers have, of which this source fills `rows`."""
    by_rows, by_columns = settle_kv_gradient(backend, buffers.fp8_kv())
    return Factors(
        Scaled(by_rows.data[:rows], by_rows.scale),
        Scaled(by_columns.data[:, : pitch_for(rows)], by_columns.scale),
        cast_weight(backend, product.to_cast, backend.dtype(product.weight.value), gradient=True),
    )


def decoder_pass(
    backend: TorchBackend, model: Model, buffers: StepBuffers, shape: Shape, smoothing: Smoothing
) -> Iterator[object]:
    """From target ids to the summed loss."""
    given, context = buffers.start(backend, TARGET, shape)
    side = model.decoder
    if in_fp8 := shape.fp8 and layers_use_fp8(side, shape.rows):
        side = side_with_fp8(side, shape.rows, model.feature_scale == 1 and casts_whole(model.projection, shape.rows))
    features, saved = side.forward(backend, given, context, buffers.keep)
    targets = buffers.batch.rows(TARGET, shape.rows).targets
    loss = Loss(backend, model.projection, features, targets, smoothing, model.feature_scale, in_fp8)
    loss.forward(buffers.totals)
    if not buffers.keep:
        return
    yield None
    d_features = loss.backward(buffers.d_loss)
    del loss, features
    yield model.projection
    if shape.fp8_kv and len(buffers.kv_notes) and (memory := side.stack.memory) is not None:
        context.fp8_kv = buffers.fp8_kv(memory.bias)
    yield from _as_layers_of(model.decoder, side.backward(backend, d_features, given, saved, context))


def _as_layers_of(side: Side, steps: Iterator[object]) -> Iterator[object]:
    """Callers know a layer by its identity, which its FP8 form does not share."""
    return (layer for _, layer in zip(steps, reversed(side.stack.layers), strict=True))
