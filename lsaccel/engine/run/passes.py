"""The launches of a model's two sides, forward and backward, with no autograd and no host reads.

The source's pass ends in the keys and values of every cross-attention, where the target's pass takes over. Each one's
launches depend only on its own `Shape`, so the graphs of the two add up rather than multiply. A backward pass is a
generator that yields each part whose weight matrices' gradients are done.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.blocks.attention import kv_gradient_parts
from lsaccel.blocks.model import MEMORY_SITE, PROJECTION_SITE, Input, Model, Side
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context, Tap
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch.packing import Shape
from lsaccel.engine.batch.tokens import TARGET
from lsaccel.engine.params.weights import trains
from lsaccel.engine.run.fp8 import layers_use_fp8, side_with_fp8, with_fp8
from lsaccel.engine.run.loss import Loss, casts_whole
from lsaccel.ops.contract import Parameter
from lsaccel.ops.cross_entropy import Smoothing
from lsaccel.ops.fp8.cast import Factors, Scaled, cast_weight, pitch_for
from lsaccel.ops.fp8.kv_gradient import NOTES_PITCH, KvGradient, settle_kv_gradient

SITES_PER_SIDE = 1 << 32

Steps = Generator[object, None, torch.Tensor | None]  # returns the gradient of the side's features, if they need one


class Job(NamedTuple):
    """A model, and what one call wants of it. Without a projection it ends in the target's features and taps."""

    model: Model
    keep: bool  # a backward pass may come
    inputs_need_gradients: tuple[bool, bool] = (False, False)  # the source's features, and the target's
    taps: Sequence[Tap] = ()
    smoothing: Smoothing | None = None  # of the loss
    repeats_replay: bool = False  # it is launched to serve a backward pass that its graphs cannot

    def side(self, index: int) -> Side | None:
        return self.model.decoder if index == TARGET else self.model.encoder

    def encoder_runs_backward(self) -> bool:
        return self.keep and (self.inputs_need_gradients[0] or trains(self.model.encoder))

    def source_runs_backward(self) -> bool:
        return self.encoder_runs_backward() or (self.keep and trains(self.model.decoder.stack.memory))


class Start(NamedTuple):
    """A side's batch on the device. Features are not part of it, since autograd may hold those elsewhere."""

    shape: Shape
    context: Context
    ids: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    targets: torch.Tensor | None = None


class KvGradientBuffer:
    """Where the target's backward pass leaves the gradient of the source's keys and values."""

    def __init__(self, backend: TorchBackend, stack: Stack, like: torch.Tensor) -> None:
        assert stack.memory is not None
        rows, width = like.shape
        self.rows = backend.empty((pitch_for(rows), width), like.dtype)[:rows]  # in FP8 the rows are padded
        self.notes = backend.empty((kv_gradient_parts(backend, stack.layers, stack.memory), NOTES_PITCH), torch.float32)

    def in_fp8(self, bias: Parameter | None = None) -> KvGradient:
        """Its two layouts take the place of `rows`."""
        rows, width = self.rows.shape
        size = pitch_for(rows) * width
        first, second = self.rows.view(torch.uint8).as_strided((2, size), (size, 1))
        return KvGradient(first.view(-1, width)[:rows], second.view(width, -1), self.notes, bias)


class SourcePass:
    """From the source's ids or features, through the encoder if the model has one, to keys and values."""

    def __init__(self, backend: TorchBackend, job: Job, start: Start) -> None:
        self._backend, self._job, self._start = backend, job, start
        model, shape = job.model, start.shape
        assert model.decoder.stack.memory is not None
        self._product = model.decoder.stack.memory._replace(fp8=shape.fp8 and kv_product_is_fp8(model, shape.rows))
        self._side, self._masks = model.encoder, start.context.dropout(0.0, MEMORY_SITE)
        if self._side is not None:
            self._side = _with_frozen_layers(self._side, job.inputs_need_gradients[0], False)
            self._side = side_with_fp8(self._side, shape.rows, self._product.fp8) if shape.fp8 else self._side

    def forward(self, features: torch.Tensor | None, into: torch.Tensor | None) -> tuple[torch.Tensor, list[Any]]:
        """Also returns what `backward` needs."""
        start, saved = self._start, None
        if self._side is not None:
            given = Input(start.ids, start.positions, features)
            features, saved = self._side.forward(self._backend, given, start.context, self._job.encoder_runs_backward())
        keys_and_values, factor = self._product.forward_saving(self._backend, features, into, self._masks)
        self._rows = len(keys_and_values)
        return keys_and_values, [saved, factor]

    def backward(self, gradient: KvGradientBuffer, saved: list[Any]) -> Steps:
        """It empties `saved`, to free memory early."""
        start, model = self._start, self._job.model
        d_kv = self._factors(gradient) if self._product.fp8 and len(gradient.notes) else gradient.rows[: self._rows]
        goes_on = self._job.encoder_runs_backward()
        d_output = self._product.backward(self._backend, saved.pop(), d_kv, masks=self._masks, to_input=goes_on)
        del d_kv
        yield model.decoder.stack.memory
        if model.encoder is None or self._side is None or not goes_on:
            return d_output
        given = Input(start.ids, start.positions)
        steps = self._side.backward(self._backend, d_output, given, saved.pop(), start.context)
        return (yield from _as_layers_of(model.encoder, steps))

    def _factors(self, gradient: KvGradientBuffer) -> Factors:
        """The target's pass wrote as many rows as the buffer has, which may be more than this source fills."""
        by_rows, by_columns = settle_kv_gradient(self._backend, gradient.in_fp8())
        return Factors(
            Scaled(by_rows.data[: self._rows], by_rows.scale),
            Scaled(by_columns.data[:, : pitch_for(self._rows)], by_columns.scale),
            cast_weight(self._backend, self._product.matrix(self._backend).value, gradient=True),
        )


class TargetPass:
    """From the target's ids or features to its output and taps, or on to the summed loss."""

    def __init__(self, backend: TorchBackend, job: Job, start: Start) -> None:
        self._backend, self._job, self._start = backend, job, start
        model, rows = job.model, start.shape.rows
        self._side = _with_frozen_layers(model.decoder, job.inputs_need_gradients[1], job.source_runs_backward())
        self._in_fp8 = start.shape.fp8 and (not self._side.stack.layers or layers_use_fp8(self._side, rows))
        if self._in_fp8 and self._side.stack.layers:
            is_cast = model.projection is not None and model.feature_scale == 1 and casts_whole(model.projection, rows)
            self._side = side_with_fp8(self._side, rows, is_cast)
        self._loss: Loss | None = None

    def forward(
        self, features: torch.Tensor | None, keys_and_values: torch.Tensor | None, totals: torch.Tensor | None
    ) -> tuple[list[torch.Tensor], Any]:
        """Returns the output and the taps, and what `backward` needs. A loss goes into `totals` instead."""
        job, start = self._job, self._start
        context = dataclasses.replace(start.context, memory_kv=keys_and_values, taps=dict.fromkeys(job.taps))
        given = Input(start.ids, start.positions, features)
        output, saved = self._side.forward(self._backend, given, context, job.keep)
        if job.model.projection is None:
            return [output, *context.taps.values()], saved
        assert totals is not None and start.targets is not None and job.smoothing is not None
        operands = start.targets, job.smoothing, job.model.feature_scale, self._in_fp8
        self._loss = Loss(self._backend, job.model.projection, output, *operands, context.dropout(0.0, PROJECTION_SITE))
        self._loss.forward(totals)
        return [], saved

    def backward(
        self,
        d_outputs: Sequence[torch.Tensor],
        keys_and_values: torch.Tensor | None,
        gradient: KvGradientBuffer | None,
        saved: Any,
    ) -> Steps:
        """`d_outputs` has the gradient of the loss or of the output, and then those of all the taps or of none."""
        start, model, (d_output, *d_taps) = self._start, self._job.model, d_outputs
        if self._loss is not None:
            d_output = self._loss.backward(d_output)
            yield model.projection
        context = dataclasses.replace(start.context, memory_kv=keys_and_values)
        context.d_taps = dict(zip(self._job.taps, d_taps, strict=False))
        if gradient is not None and (memory := self._side.stack.memory) is not None:
            context.d_memory_kv = gradient.rows
            context.fp8_kv = gradient.in_fp8(memory.bias) if start.shape.fp8_kv and len(gradient.notes) else None
        steps = self._side.backward(self._backend, d_output, Input(start.ids, start.positions), saved, context)
        return (yield from _as_layers_of(model.decoder, steps))


def kv_product_is_fp8(model: Model, rows: int) -> bool:
    """For a source of `rows` rows. Both passes go by this: the target's writes the gradient that the source's reads."""
    encoder, memory = model.encoder, model.decoder.stack.memory
    return encoder is not None and with_fp8(memory, rows).fp8 and layers_use_fp8(encoder, rows)


def _with_frozen_layers(side: Side, input_needs_gradient: bool, source_needs_gradient: bool) -> Side:
    """Marks the layers below the lowest trained weight, where the backward pass can stop."""
    stack = side.stack
    if input_needs_gradient or source_needs_gradient or trains(side.embedding):
        return side
    # Under pre-norm a layer's last kernel applies the norm that follows it, and so makes that norm's gradient.
    following = [*(layer[0].norm for layer in stack.layers[1:]), stack.final_norm]
    needed = [trains((layer, stack.pre_norm and norm)) for layer, norm in zip(stack.layers, following, strict=False)]
    return side._replace(stack=stack._replace(frozen_layers=[*needed, True].index(True)))


def _as_layers_of(side: Side, steps: Generator[Any, None, Any]) -> Steps:
    """Callers know a layer by its identity, which its FP8 form does not share."""
    layers = reversed(side.stack.layers)
    while True:
        try:
            next(steps)
        except StopIteration as finished:
            return finished.value
        yield next(layers)
