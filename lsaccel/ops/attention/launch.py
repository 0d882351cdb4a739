"""Which attention kernel runs, and its launch geometry."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.cuda.kernel import Device, Kernel
from lsaccel.ops.attention.relative_bias import Buckets
from lsaccel.ops.contract import CHUNK, Backend, Size, ceil_div, kernel

TENSOR_CORE_HEAD_SIZES = range(16, 129, 16)

_STRIP = 16  # rows that a warp owns
_GENERAL_THREADS = 128  # THREADS in attention/general.cu


class Problem(NamedTuple):
    dtype: str
    heads: int
    head_size: int
    aligned: bool  # every head of every row starts at a multiple of 16 bytes
    queries: Size
    keys: Size
    decoding: bool
    long: bool
    dropout: bool
    scale: float | None  # of the scores, where it is not the usual one
    buckets: Buckets | None  # of the position bias
    cached: bool  # that bias is for keys in a cache


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[Size, ...]
    block: int
    shared_memory: int = 0
    query_tiles: Size | None = None  # rows of partial column sums, where the kernel offers them
    preparation: Launch | None = None  # of the queries' facts, where the kernel takes those as its last argument
    bias_tiles: Size | None = None  # rows of partial sums of the position bias's gradient


class Tiling(NamedTuple):
    """The choices that attention/tiles.cuh leaves open."""

    warps: int
    blocks: int  # that a multiprocessor should hold at once, which limits registers
    window: int  # rows, a multiple of 4 from one to two tiles

    @property
    def tile(self) -> int:
        return self.warps * _STRIP


# Each pair is for heads of up to 64 elements, and for larger ones. The backward pass takes the first that fits.
_FORWARD_TILINGS = (Tiling(4, 5, 112), Tiling(4, 3, 96))
_BACKWARD_TILINGS = ([Tiling(4, 3, 128)], [Tiling(8, 1, 192), Tiling(8, 1, 144), Tiling(4, 1, 88)])


class Sweep(NamedTuple):
    """The choices that attention/sweep.cuh leaves open."""

    tile_warps: int
    min_blocks: int
    window: int  # rows
    query_strips: int  # that a warp owns
    query_pieces: int  # that it takes at once
    key_strips: int = 0
    key_pieces: int = 0


# For heads of up to 64 elements, and for larger ones.
_FORWARD_SWEEPS = (Sweep(4, 3, 64, 2, 1), Sweep(4, 2, 64, 2, 1))
_BACKWARD_SWEEPS = (Sweep(4, 2, 64, 2, 1, 2, 1), Sweep(4, 2, 64, 1, 2, 1, 1))


def scoring_defines(scale: float | None, buckets: Buckets | None) -> dict[str, int | str]:
    """What attention/attention.cuh and attention/relative_bias.cuh need to know of the scores."""
    defines: dict[str, int | str] = {} if scale is None else {"SCORE_SCALE": f"{float(scale)!r}f"}
    return defines if buckets is None else defines | buckets.defines()


def forward_launch(backend: Backend, problem: Problem) -> Launch:
    if not _fits_tensor_cores(backend.device, problem):
        return _general_launch("attention_forward", problem, problem.queries)
    if problem.long:
        return _sweep_launch("long_attention_forward", problem, _FORWARD_SWEEPS[problem.head_size > 64])
    tiling = _FORWARD_TILINGS[problem.head_size > 64]
    shared_memory = 4 * (tiling.window + _STRIP) + _row_bytes(problem) * (tiling.tile + 2 * tiling.window)
    grid = (problem.heads, ceil_div(problem.queries, tiling.tile))
    return Launch(_tiled_kernel("attention_forward", problem, tiling), grid, 32 * tiling.warps, shared_memory)


def backward_launch(backend: Backend, problem: Problem) -> Launch:
    problem = problem._replace(decoding=False)
    queries, keys = problem.queries, problem.keys
    if not _fits_tensor_cores(backend.device, problem):
        return _general_launch("attention_backward", problem, queries, keys)
    if problem.long:
        launch = _sweep_launch("long_attention_backward", problem, _BACKWARD_SWEEPS[problem.head_size > 64])
        grid = (ceil_div(queries * problem.heads, launch.block),)
        return launch._replace(preparation=Launch(launch.kernel._replace(entry="query_facts"), grid, launch.block))
    row_bytes = 4 * _row_bytes(problem) + 20  # Q, dO, K and V; a query's facts and a key's word
    tilings = _BACKWARD_TILINGS[problem.head_size > 64]
    if problem.buckets is not None:
        # The bias and each warp's sums of its gradient take the place of some of the window's rows.
        taken = [4 * ceil_div((each.warps + 1) * problem.buckets.array_bytes(), 4 * row_bytes) for each in tilings]
        tilings = [each._replace(window=each.window - rows) for each, rows in zip(tilings, taken, strict=True)]
    else:
        taken = [0] * len(tilings)
    fitting = (
        each
        for each, rows in zip(tilings, taken, strict=True)
        if each.tile <= each.window and (each.window + rows) * row_bytes <= backend.device.shared_memory
    )
    tiling = next(fitting, tilings[-1])
    tiles = ceil_div(queries + keys - backend.minimum(queries, keys), tiling.tile)
    variant = _tiled_kernel("attention_backward", problem, tiling)
    launch = Launch(variant, (problem.heads, tiles), 32 * tiling.warps, tiling.window * row_bytes)
    return launch._replace(query_tiles=ceil_div(queries, tiling.tile), bias_tiles=tiles)


def _fits_tensor_cores(device: Device, problem: Problem) -> bool:
    return (
        device.arch >= 80
        and problem.dtype in ("float16", "bfloat16")
        and problem.head_size in TENSOR_CORE_HEAD_SIZES
        and problem.aligned
        and not problem.decoding
        and not problem.cached
    )


def _row_bytes(problem: Problem) -> int:
    return 2 * (problem.head_size + CHUNK)


def _file_of(entry: str) -> str:
    return f"attention/{entry.replace('attention_', '')}.cu"


def _tiled_kernel(entry: str, problem: Problem, tiling: Tiling) -> Kernel:
    return kernel(
        _file_of(entry),
        entry,
        problem.dtype,
        HEAD_SIZE=problem.head_size,
        TILE_WARPS=tiling.warps,
        MIN_BLOCKS=tiling.blocks,
        WINDOW=tiling.window,
        **scoring_defines(problem.scale, problem.buckets),
    )


def _sweep_launch(entry: str, problem: Problem, sweep: Sweep) -> Launch:
    defines = {name.upper(): value for name, value in sweep._asdict().items()}
    defines |= scoring_defines(problem.scale, problem.buckets)
    variant = kernel(
        _file_of(entry), entry, problem.dtype, HEAD_SIZE=problem.head_size, DROPS=int(problem.dropout), **defines
    )
    owners = ((problem.queries, sweep.query_strips), (problem.keys, sweep.key_strips))
    tiles = sum(ceil_div(rows, sweep.tile_warps * strips * _STRIP) for rows, strips in owners if strips)
    shared_memory = 2 * sweep.window * (2 * _row_bytes(problem) + 16)
    bias_tiles = ceil_div(problem.queries, sweep.tile_warps * sweep.query_strips * _STRIP)
    return Launch(variant, (problem.heads, tiles), 32 * sweep.tile_warps, shared_memory, bias_tiles=bias_tiles)


def _general_launch(entry: str, problem: Problem, *row_counts: Size) -> Launch:
    lanes = min(32, max(4, 1 << (ceil_div(problem.head_size, CHUNK) - 1).bit_length()))
    rows = _GENERAL_THREADS // (32 if problem.decoding else lanes)
    variant = kernel(
        "attention/general.cu",
        entry,
        problem.dtype,
        HEAD_SIZE=problem.head_size,
        TEAM=lanes,
        HEADS_ALIGNED=int(problem.aligned),
        DECODING=int(problem.decoding),
        CACHED=int(problem.cached),
        **scoring_defines(problem.scale, problem.buckets),
    )
    grid = (sum(ceil_div(count, rows) for count in row_counts), problem.heads)
    return Launch(variant, grid, _GENERAL_THREADS, bias_tiles=ceil_div(problem.queries, rows))
