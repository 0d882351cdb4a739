"""Gated linear attention over packed rows. For each head, with a state S that starts at zero in each sentence:

    S_t = diag(exp(g_t)) S_{t-1} + k_t^T v_t        out_t = q_t S_t / sqrt(key size)

Rows are cut into chunks of a fixed size, and sentences are read from attention's spans on the device, so launches
depend on the row count alone. A row outside its own span is padding: it gives zeros and leaves the state as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from lsaccel.ops.contract import (
    CHUNK,
    Backend,
    Call,
    InOut,
    Int,
    Out,
    Size,
    Tensor,
    ceil_div,
    expect,
    kernel,
    wide,
)
from lsaccel.ops.linear_attention import reference

_STATE_STAGES = 4
_STATE_BLOCKS = 2  # that a multiprocessor holds at once
_LARGE_TILE_MEMORY = 96 * 1024


class LinearHeads(NamedTuple):
    count: int  # type: ignore[assignment]
    key_size: int
    value_size: int

    @property
    def key_width(self) -> int:
        return self.count * self.key_size

    @property
    def value_width(self) -> int:
        return self.count * self.value_size


class Columns(NamedTuple):
    """The heads' columns of a matrix that may hold others too."""

    matrix: Tensor
    start: int = 0

    def args(self, backend: Backend) -> tuple[Tensor, Int, Int]:
        return self.matrix, Int(self.start), Int(backend.shape(self.matrix)[1])


class Operands(NamedTuple):
    q: Columns
    k: Columns
    v: Columns
    gates: Tensor  # [rows, key_width]: g, or with a `gate_scale`, what g is `gate_scale * logsigmoid` of
    heads: LinearHeads
    spans: Tensor | None  # `Spans.keys`, which for a reversed scan must not be causal; None for a decoding step
    gate_scale: float = 0.0
    reverse: bool = False  # scan each sentence from its end


class Chunks(NamedTuple):
    """What the forward pass leaves for the backward pass; linear_attention/scores.cu and states.cu define it."""

    marks: Tensor
    scores: Tensor
    queries: Tensor
    keys: Tensor
    decays: Tensor
    states: Tensor


class Gradients(NamedTuple):
    """The gradients of the matrices that hold q, k and v. Where those are one matrix, so are these."""

    q: Tensor
    k: Tensor
    v: Tensor


def linear_attention_forward(
    backend: Backend, operands: Operands, add_to: Tensor | None = None
) -> tuple[Tensor, Chunks]:
    """Returns `out [rows, value_width]`, plus `add_to` if that is given, and the chunks for the backward pass."""
    plan, heads = _Plan(backend, operands), operands.heads
    expect(backend, "the output to add to", add_to, (plan.rows, heads.value_width), plan.dtype)
    marks, scores, queries, keys, decays = plan.scores()
    states = plan.states(keys, operands.v, decays, marks, backward=False)
    chunks = Chunks(marks, scores, queries, keys, decays, states)
    out = Out((plan.rows, heads.value_width), plan.dtype) if add_to is None else InOut(add_to)
    return plan.values(chunks, operands.v, states, out, 0, add=add_to is not None, backward=False), chunks


def linear_attention_backward(
    backend: Backend,
    d_out: Tensor,
    operands: Operands,
    chunks: Chunks,
    into: Gradients | None = None,
    add: bool = False,
) -> tuple[Gradients, Tensor]:
    """Returns the gradients of q, k and v, and that of `gates`.

    The former overwrite their columns of `into`, or with `add` are added to them. `into` may be left out when
    the three matrices have no other columns.
    """
    plan, heads = _Plan(backend, operands), operands.heads
    expect(backend, "d_out", d_out, (plan.rows, heads.value_width), plan.dtype)
    shapes = [tuple(backend.shape(columns.matrix)) for columns in operands[:3]]
    targets: list[Out | InOut]
    if into is not None:
        for gradient, shape in zip(into, shapes, strict=True):
            expect(backend, "a gradient", gradient, shape, plan.dtype)
        targets = [InOut(gradient) for gradient in into]
    elif add or [shape[1] for shape in shapes] != [heads.key_width, heads.key_width, heads.value_width]:
        raise ValueError("gradients that are added, or that fill only some columns, need `into`")
    else:
        targets = [Out(shape, plan.dtype) for shape in shapes]
    d_states = plan.states(chunks.queries, Columns(d_out), chunks.decays, chunks.marks, backward=True)
    d_v = plan.values(chunks, Columns(d_out), d_states, targets[2], operands.v.start, add=add, backward=True)
    d_q, d_k, d_gates = plan.key_gradients(chunks, d_out, d_states, targets[0], targets[1], add)
    return Gradients(d_q, d_k, d_v), d_gates


def check_operands(backend: Backend, operands: Operands) -> None:
    q, k, v, gates, heads = operands[:5]
    if min(heads) < 1:
        raise ValueError(f"linear attention needs at least one head of at least one element, but got {heads}")
    dtype, rows = backend.dtype(q.matrix), backend.shape(q.matrix)[0]
    for name, columns, width in (("q", q, heads.key_width), ("k", k, heads.key_width), ("v", v, heads.value_width)):
        expect(backend, name, columns.matrix, (rows, None), dtype)
        if not 0 <= columns.start <= (stride := backend.shape(columns.matrix)[1]) - width:
            raise ValueError(f"{name} needs columns {columns.start} to {columns.start + width}, but there are {stride}")
    expect(backend, "the gates", gates, (rows, heads.key_width), dtype)


class _Launch(NamedTuple):
    file: str
    entry: str
    grid: tuple[Size, ...]
    threads: int
    shared_memory: int


class _Plan:
    """The four launches of one scan."""

    def __init__(self, backend: Backend, operands: Operands) -> None:
        check_operands(backend, operands)
        q, k, v, _, heads, spans = operands[:6]
        if spans is None:
            raise ValueError("a scan needs the spans of its sentences")
        self.backend, self.operands, self.heads = backend, operands, heads
        self.dtype, self.rows = backend.dtype(q.matrix), backend.shape(q.matrix)[0]
        expect(backend, "the spans of keys", spans, (self.rows, 2), "int32")
        element = 2 if self.dtype in ("float16", "bfloat16") else 4
        self.tile = 64 if element == 2 and backend.device.shared_memory >= _LARGE_TILE_MEMORY else 32
        self.area = self.tile * (self.tile + CHUNK)
        self.tile_bytes = self.area * element
        self.chunks = ceil_div(self.rows, self.tile)
        self.key_tiles, self.value_tiles = (ceil_div(size, self.tile) for size in heads[1:])
        offsets = (offset for columns in (q, k, v) for offset in (columns.start, backend.shape(columns.matrix)[1]))
        self.aligned = all(offset % CHUNK == 0 for offset in (*heads[1:], *offsets))

    def scores(self) -> list[Tensor]:
        q, k, _, gates, _, spans = self.operands[:6]
        each, keys = (self.chunks, self.heads.count), self.key_tiles * self.tile
        args = (
            *(*q.args(self.backend), *k.args(self.backend), gates, float(self.operands.gate_scale), spans),
            Out((self.chunks, 2), "int64"),
            *(Out((*each, self.tile, width), self.dtype) for width in (self.tile, keys, keys)),
            Out((*each, keys), wide(self.dtype)),
        )
        memory = 4 * self.tile_bytes + 4 * self.area
        launch = _Launch("scores.cu", "chunk_scores", (self.chunks * self.heads.count,), 4 * self.tile, memory)
        return self._run(launch, args, reference.scores)

    def states(self, left: Tensor, right: Columns, decays: Tensor, marks: Tensor, backward: bool) -> Tensor:
        tiles = self.heads.count * self.key_tiles * self.value_tiles
        shares = max(1, self.backend.device.multiprocessors * _STATE_BLOCKS // tiles)
        share = ceil_div(self.chunks + 1 - self.backend.minimum(self.chunks, 1), shares)  # at least one chunk
        shape = (self.chunks, self.heads.count, self.key_tiles * self.tile, self.value_tiles * self.tile)
        args = (left, *right.args(self.backend), decays, marks, Out(shape, self.dtype), Int(backward), Int(share))
        memory = _STATE_STAGES * (2 * self.tile_bytes + 4 * self.tile + 16) + self.tile_bytes
        launch = _Launch("states.cu", "chunk_states", (tiles, ceil_div(self.chunks, share)), 4 * self.tile, memory)
        return self._run(launch, args, reference.states, STAGES=_STATE_STAGES)[0]

    def values(
        self,
        chunks: Chunks,
        source: Columns,
        states: Tensor,
        result: Out | InOut,
        start: int,
        add: bool,
        backward: bool,
    ) -> Tensor:
        stride = (result.shape if isinstance(result, Out) else self.backend.shape(result.tensor))[1]
        args = (
            *(chunks.scores, *source.args(self.backend), chunks.keys if backward else chunks.queries),
            *(states, chunks.marks, result, *map(Int, (start, stride, add, backward))),
        )
        grid = (self.chunks * self.heads.count * self.value_tiles,)
        launch = _Launch("values.cu", "chunk_values", grid, 2 * self.tile, 4 * self.tile_bytes)
        return self._run(launch, args, reference.values)[0]

    def key_gradients(
        self, chunks: Chunks, d_out: Tensor, d_states: Tensor, d_q: Out | InOut, d_k: Out | InOut, add: bool
    ) -> list[Tensor]:
        q, k, v, gates = self.operands[:4]
        args = (
            *(arg for columns in (q, k, v) for arg in columns.args(self.backend)),
            *(gates, float(self.operands.gate_scale), d_out, chunks.states, d_states, chunks.marks),
            *(d_q, d_k, Out((self.rows, self.heads.key_width), self.dtype), Int(add)),
        )
        grid = (self.chunks * self.heads.count * self.key_tiles,)
        launch = _Launch("key_gradients.cu", "key_gradients", grid, 4 * self.tile, 8 * self.tile_bytes)
        return self._run(launch, args, reference.key_gradients)

    def _run(
        self, launch: _Launch, args: tuple[object, ...], function: Callable[..., None], **defines: int
    ) -> list[Tensor]:
        count, key_size, value_size = self.heads
        sizes = {"TILE": self.tile, "KEY_SIZE": key_size, "VALUE_SIZE": value_size, "HEADS_ALIGNED": int(self.aligned)}
        call = Call(
            kernel(f"linear_attention/{launch.file}", launch.entry, self.dtype, **sizes, **defines),
            launch.grid,
            launch.threads,
            (*args, Int(count), Int(self.rows), Int(self.operands.reverse)),
            functools.partial(function, reference.Sizes(self.tile, key_size, value_size)),
            launch.shared_memory,
        )
        return self.backend.run(call)
