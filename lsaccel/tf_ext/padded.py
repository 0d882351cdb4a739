"""Runs blocks on `[batch, length, width]` tensors. The Keras layers and the NeurST models both use this."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from lsaccel.blocks.decoding import with_branch
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context, Place, Sublayer
from lsaccel.ops.attention import are_long, attention_forward
from lsaccel.ops.contract import Backend, Size
from lsaccel.ops.padded_rows import narrow_ids, padded_bounds, padded_positions
from lsaccel.ops.spans import cross_spans, decoding_spans, self_spans
from lsaccel.tf_ext import checks, sizes
from lsaccel.tf_ext.backend import current_backend
from lsaccel.tf_ext.gradients import differentiable, draw_seed, outside_xla


class Memory(NamedTuple):
    """The encoder's output, as cross-attention reads it."""

    keys_and_values: tf.Tensor  # [batch, source length, 2 * width for each layer]
    lengths: tf.Tensor | None


def as_rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


def from_rows(rows: tf.Tensor, leading: Sequence[Any]) -> tf.Tensor:
    """`rows` with its first dimension split into `leading`."""
    shape = [*leading, *rows.shape[1:]]
    result = tf.reshape(rows, [sizes.as_operand(size) for size in shape])
    result.set_shape(sizes.static(shape))
    return result


def flat_ids(name: str, ids: tf.Tensor, count: int, ignored: int | None = None) -> tf.Tensor:
    """The int32 vector that kernels take. Ids are checked only on a CPU, since a check would stall a GPU."""
    backend, ids = current_backend(), tf.reshape(tf.cast(ids, tf.int64), [-1])
    return narrow_ids(backend, ids if backend.device.arch else checks.in_vocabulary(name, ids, count, ignored), ignored)


@outside_xla()
def embed(block: Embedding, ids: tf.Tensor, training: bool) -> tf.Tensor:
    """Embeds `ids`, `[batch, length]`. Column i gets row i of the block's position table."""
    backend = current_backend()
    batch, length = backend.shape(ids)
    flat = flat_ids("token ids", ids, block.table.value.shape[0])
    positions = None if block.positions is None else padded_positions(backend, batch, length)
    context = Context(seed=draw_seed() if training and block.dropout else None)

    def forward() -> Any:
        y, saved = block.forward(backend, flat, positions, context)

        def backward(d_y: tf.Tensor) -> list[tf.Tensor]:
            block.backward(backend, d_y, flat, positions, saved, context)
            return []

        return y, backward

    return from_rows(differentiable(forward, [], block), (batch, length))


@outside_xla()
def project(block: Linear, x: tf.Tensor) -> tf.Tensor:
    backend, rows = current_backend(), as_rows(x)

    def forward() -> Any:
        return block.forward(backend, rows), lambda d_y: [block.backward(backend, rows, d_y)]

    return from_rows(differentiable(forward, [rows], block), backend.shape(x)[:-1])


@outside_xla()
def run_stack(
    stack: Stack,
    x: tf.Tensor,
    lengths: tf.Tensor | None = None,
    *,
    causal: bool = False,
    memory: Memory | None = None,
    training: bool = False,
    past: list[tf.Tensor] | None = None,
) -> tf.Tensor:
    """When decoding, `past` lists each layer's keys and values so far. Those of `x` are appended to its entries."""
    backend = current_backend()
    batch, length, _ = backend.shape(x)
    context, rows, running = Context(seed=draw_seed() if training else None), batch * length, stack
    if past is None:
        bounds = _bounds("lengths", lengths, batch, length)
        context.spans = self_spans(backend, bounds, rows, causal, are_long(length, length, causal))
    else:
        running = stack._replace(layers=[[_continuing(own, past, length), *rest] for own, *rest in stack.layers])
        bounds = padded_bounds(backend, None, batch, length)
        cache_bounds = _bounds("lengths", lengths, batch, backend.shape(past[0])[1] + length)
        context.spans = decoding_spans(backend, bounds, rows, cache_bounds, causal)
    inputs = [as_rows(x)]
    if memory is not None:
        source = checks.shaped("memory", memory.keys_and_values, batch=batch, length=None, width=None)
        keys = backend.shape(source)[1]
        source_bounds = _bounds("memory_lengths", memory.lengths, batch, keys)
        if past is None:
            long = are_long(length, keys)
            context.cross_spans = cross_spans(backend, bounds, rows, source_bounds, batch * keys, long)
        else:
            context.cross_spans = decoding_spans(backend, bounds, rows, source_bounds, causal=False)
        context.memory_kv = as_rows(source)
        inputs.append(context.memory_kv)

    def forward() -> Any:
        y, tape = running.forward(backend, inputs[0], context)

        def backward(d_y: tf.Tensor) -> list[tf.Tensor]:
            # Each layer fills in its own columns of the memory's gradient.
            shared = memory is not None and len(stack.layers) > 1
            own = dataclasses.replace(context, d_memory_kv=tf.zeros_like(context.memory_kv) if shared else None)
            return [running.backward(backend, d_y, tape, own), own.d_memory_kv][: len(inputs)]

        return y, backward

    return from_rows(differentiable(forward, inputs, stack), (batch, length))


def _continuing(attention: Any, past: list[tf.Tensor], length: Any) -> Sublayer:
    """Self-attention over `past`. NeurST reorders that cache itself, so it is a plain tensor that grows."""

    def branch(backend: Backend, x: tf.Tensor, context: Context, place: Place) -> tf.Tensor:
        assert context.spans is not None
        qkv, earlier = attention.qkv.forward(backend, x), past[place.layer]
        new = from_rows(qkv[:, attention.heads.width :], (backend.shape(earlier)[0], length))
        past[place.layer] = tf.concat([earlier, new], axis=1)
        dropout = context.dropout(attention.attention_dropout, place.site)
        attended, _ = attention_forward(
            backend, qkv, as_rows(past[place.layer]), context.spans, attention.heads, dropout
        )
        return attention.output.without_bias().forward(backend, attended)

    return with_branch(attention, branch)


def _bounds(name: str, lengths: Any, batch: Size, length: Size) -> tf.Tensor:
    if lengths is not None:
        lengths = checks.shaped(name, tf.cast(checks.integers(name, lengths), tf.int64), batch=batch)
    return padded_bounds(current_backend(), lengths, batch, length)
