"""The two halves of a training step, forward and backward, with no autograd and no host reads.

Each half's work depends on its own `Shape` only, so that their graphs add up rather than multiply. They
meet in `Exchange`, which holds the cross-attention keys and values of every decoder layer.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch import FILLER, SOURCE, TARGET, DeviceBatch, Shape
from lsaccel.ops.attention import Spans
from lsaccel.ops.contract import wide
from lsaccel.ops.cross_entropy import LOG_SUM_EXP, Smoothing, cross_entropy_backward, cross_entropy_forward

_DECODER_SITES = 1 << 32
# More logits than this are made a slice at a time, and made again in the backward pass.
MOST_KEPT_LOGITS = 1 << 29


class Side(NamedTuple):
    embedding: Embedding
    stack: Stack
    first_position: int = 0  # the position table's row for a sentence's first token


class Model(NamedTuple):
    encoder: Side | None
    decoder: Side
    projection: Linear


class Exchange:
    """The tensors that outlive one half: the batch, what the halves pass each other, and the scalars."""

    def __init__(self, backend: TorchBackend, model: Model, limits: tuple[int, int], dropout: bool) -> None:
        self.batch = DeviceBatch(backend.torch_device, limits)
        self.seed = self.batch.seed if dropout else None
        table = model.decoder.embedding.table.value
        sums = getattr(torch, wide(backend.dtype(table)))
        self.totals, self.d_loss = backend.empty((LOG_SUM_EXP,), sums), backend.empty((), sums)
        memory = model.decoder.stack.memory
        shape = (0, 0) if memory is None else (limits[0], len(memory.weight.value))
        self.memory_kv = backend.empty(shape, table.dtype)
        self.d_memory_kv: torch.Tensor | None = None

    def gradient_of_memory(self) -> torch.Tensor:
        if self.d_memory_kv is None:
            self.d_memory_kv = torch.empty_like(self.memory_kv)
        return self.d_memory_kv


class EncoderPass:
    """From source ids to the decoder's keys and values. Making one runs the forward pass."""

    def __init__(self, backend: TorchBackend, model: Model, exchange: Exchange, shape: Shape, keep: bool) -> None:
        assert model.encoder is not None and model.decoder.stack.memory is not None
        self._backend, self._exchange = backend, exchange
        self._side, self._memory = model.encoder, model.decoder.stack.memory
        self._rows = rows = exchange.batch.rows(SOURCE, shape.rows)
        self._context = Context(Spans(rows.keys, rows.queries, long=shape.long), exchange.seed)
        x, self._embedded = self._side.embedding.forward(backend, rows.ids, rows.positions, self._context)
        self._output, self._tape = self._side.stack.forward(backend, x, self._context, keep=keep)
        self._memory.forward(backend, self._output, into=exchange.memory_kv[: shape.rows])

    def backward(self) -> Iterator[object]:
        """Pauses after each part whose weight matrices' gradients are done, and yields that part."""
        backend, rows, stack = self._backend, self._rows, self._side.stack
        d_output = self._memory.backward(backend, self._output, self._exchange.gradient_of_memory()[: len(rows.ids)])
        del self._output
        yield self._memory
        d_x = yield from stack.backward_by_layer(backend, d_output, self._tape, self._context)
        self._side.embedding.backward(backend, d_x, rows.ids, rows.positions, self._embedded, self._context)


class DecoderPass:
    """From target ids to the summed loss. Making one runs the forward pass."""

    def __init__(
        self, backend: TorchBackend, model: Model, exchange: Exchange, shape: Shape, keep: bool, smoothing: Smoothing
    ) -> None:
        self._backend, self._exchange, self._smoothing = backend, exchange, smoothing
        self._side, self._projection = model.decoder, model.projection
        self._rows = rows = exchange.batch.rows(TARGET, shape.rows)
        self._context = Context(Spans(rows.keys, rows.queries, long=shape.long), exchange.seed, _DECODER_SITES)
        if model.encoder is not None:
            source = exchange.batch.rows(SOURCE, len(exchange.memory_kv))
            self._context.cross_spans = Spans(rows.cross, source.cross, long=shape.long_cross)
            self._context.memory_kv = exchange.memory_kv
        x, self._embedded = self._side.embedding.forward(backend, rows.ids, rows.positions, self._context)
        self._features, self._tape = self._side.stack.forward(backend, x, self._context, keep=keep)

        count, vocabulary = shape.rows, len(self._projection.weight.value)
        step = count if count * vocabulary <= MOST_KEPT_LOGITS else max(MOST_KEPT_LOGITS // 2 // vocabulary // 8, 1) * 8
        self._slices = [slice(start, start + step) for start in range(0, count, step)]
        self._logits = self._projection.forward(backend, self._features) if step == count else None
        self._results = [
            cross_entropy_forward(backend, self._logits_of(part), rows.targets[part], smoothing, FILLER)
            for part in self._slices
        ]
        results = self._results[0] if step == count else torch.cat(self._results, dim=1)
        torch.sum(results[:LOG_SUM_EXP], dim=1, out=exchange.totals)

    def backward(self) -> Iterator[object]:
        """As `EncoderPass.backward`. It reads the loss's gradient from the exchange."""
        backend, rows, stack = self._backend, self._rows, self._side.stack
        d_features = torch.empty_like(self._features)
        for part, results in zip(self._slices, self._results, strict=True):
            operands = (self._logits_of(part), rows.targets[part], results, self._smoothing, FILLER)
            d_logits = cross_entropy_backward(backend, self._exchange.d_loss, *operands, overwrite=True)
            self._projection.backward(backend, self._features[part], d_logits, into=d_features[part])
            del operands, d_logits
        del self._features, self._logits
        yield self._projection
        if stack.memory is not None:
            self._context.d_memory_kv = self._exchange.gradient_of_memory()
        d_x = yield from stack.backward_by_layer(backend, d_features, self._tape, self._context)
        self._side.embedding.backward(backend, d_x, rows.ids, rows.positions, self._embedded, self._context)

    def _logits_of(self, part: slice) -> torch.Tensor:
        return self._projection.forward(self._backend, self._features[part]) if self._logits is None else self._logits
