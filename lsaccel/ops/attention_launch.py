"""Which attention kernel runs, and its launch geometry."""

from __future__ import annotations

import math
from typing import NamedTuple

from lsaccel.cuda.kernel import Device, Kernel
from lsaccel.ops.contract import CHUNK, Backend, Size, ceil_div, kernel

TENSOR_CORE_HEAD_SIZES = range(16, 129, 16)

_STRIP = 16  # rows that a warp owns
_GENERAL_THREADS = 128  # THREADS in attention_general.cu


class Problem(NamedTuple):
    dtype: str
    heads: int
    head_size: int
    aligned: bool  # every head of every row starts at a multiple of 16 bytes
    queries: Size
    keys: Size
    packed: bool
    decoding: bool


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[Size, ...]
    block: int
    shared_memory: int = 0
    query_tiles: Size | None = None  # rows of partial column sums, where the kernel offers them


class Tiling(NamedTuple):
    """The choices that attention_tiles.cuh leaves open."""

    warps: int
    blocks: int  # that a multiprocessor should hold at once, which limits registers
    window: int  # rows, a multiple of 4 from one to two tiles
    roles: int = 1  # 2 gives queries and keys to different blocks of the backward pass
    head_group: int = 16  # heads that neighbouring blocks take, before the next tile
    ahead: int = 0  # the distance in tiles at which blocks prefetch; 0 for not at all

    @property
    def tile(self) -> int:
        return self.warps * _STRIP


def forward_tiling(device: Device, problem: Problem) -> Tiling:
    if problem.head_size > 64:
        return Tiling(warps=4, blocks=3, window=96)
    return Tiling(warps=4, blocks=5, window=112)


def backward_tiling(device: Device, problem: Problem) -> Tiling:
    if problem.head_size > 64:
        return Tiling(warps=4, blocks=2, window=96 if device.shared_memory > 96 * 1024 else 64, roles=2)
    if problem.packed and device.shared_memory > 160 * 1024:
        return Tiling(warps=4, blocks=3, window=128)
    return Tiling(warps=4, blocks=3, window=128, roles=2)


def forward_launch(backend: Backend, problem: Problem) -> Launch:
    if not _fits_tensor_cores(backend.device, problem):
        return _general_launch("attention_forward", problem, problem.queries)
    tiling = forward_tiling(backend.device, problem)
    shared_memory = 4 * (tiling.window + _STRIP) + _row_bytes(problem) * (tiling.tile + 2 * tiling.window)
    grid = _tile_grid(problem, tiling, problem.queries)
    variant = _tiled_kernel("attention_forward", problem, tiling)
    return Launch(variant, grid, 32 * tiling.warps, shared_memory)


def backward_launch(backend: Backend, problem: Problem) -> Launch:
    problem = problem._replace(decoding=False)
    queries, keys = problem.queries, problem.keys
    if not _fits_tensor_cores(backend.device, problem):
        return _general_launch("attention_backward", problem, queries, keys)
    tiling = backward_tiling(backend.device, problem)
    key_rows = tiling.window if tiling.roles == 1 else tiling.tile
    shared_memory = 16 * tiling.window + 4 * key_rows + 2 * _row_bytes(problem) * (tiling.window + key_rows)
    grid = _tile_grid(problem, tiling, queries + keys - backend.minimum(queries, keys))
    variant = _tiled_kernel("attention_backward", problem, tiling)
    return Launch(variant, grid, 32 * tiling.warps, shared_memory, ceil_div(queries, tiling.tile))


def _fits_tensor_cores(device: Device, problem: Problem) -> bool:
    return (
        device.arch >= 80
        and problem.dtype in ("float16", "bfloat16")
        and problem.head_size in TENSOR_CORE_HEAD_SIZES
        and problem.aligned
        and not problem.decoding
    )


def _row_bytes(problem: Problem) -> int:
    return 2 * (problem.head_size + CHUNK)


def _tiled_kernel(entry: str, problem: Problem, tiling: Tiling) -> Kernel:
    return kernel(
        f"{entry}.cu",
        entry,
        problem.dtype,
        HEAD_SIZE=problem.head_size,
        TILE_WARPS=tiling.warps,
        MIN_BLOCKS=tiling.blocks,
        WINDOW=tiling.window,
        ROLES=tiling.roles,
        AHEAD=tiling.ahead,
    )


def _tile_grid(problem: Problem, tiling: Tiling, rows: Size) -> tuple[Size, ...]:
    group = math.gcd(problem.heads, tiling.head_group)
    return group * tiling.roles, ceil_div(rows, tiling.tile), problem.heads // group


def _general_launch(entry: str, problem: Problem, *row_counts: Size) -> Launch:
    lanes = min(32, max(4, 1 << (ceil_div(problem.head_size, CHUNK) - 1).bit_length()))
    rows = _GENERAL_THREADS // (32 if problem.decoding else lanes)
    variant = kernel(
        "attention_general.cu",
        entry,
        problem.dtype,
        HEAD_SIZE=problem.head_size,
        TEAM=lanes,
        HEADS_ALIGNED=int(problem.aligned),
        DECODING=int(problem.decoding),
    )
    return Launch(variant, (sum(ceil_div(count, rows) for count in row_counts), problem.heads), _GENERAL_THREADS)
