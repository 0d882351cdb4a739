"""Which attention kernel runs, and its launch geometry."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lsaccel.cuda.kernel import Device, Kernel
from lsaccel.ops.attention.relative_bias import Buckets
from lsaccel.ops.contract import CHUNK, Backend, Size, ceil_div, kernel, lanes_for

TENSOR_CORE_HEAD_SIZES = range(16, 129, 16)
STRIP = 16  # rows that a warp owns

_GENERAL_THREADS = 128  # THREADS in attention/general.cu
_FACTS_WARPS = 4
_FACTS_BYTES = 16  # QueryFacts in attention/strips.cuh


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
    preparation: Launch | None = None  # of the queries' facts, where the kernel takes those as a further argument
    bias_tiles: Size | None = None  # rows of partial sums of the position bias's gradient
    queued: bool = False  # the kernel's very last argument counts the tiles that were handed out


class Tiling(NamedTuple):
    """The choices that attention/tiles.cuh leaves open."""

    tile_warps: int
    min_blocks: int  # that a multiprocessor should hold at once, which limits registers and the window
    window: int  # rows, a multiple of 4 from one to two tiles

    @property
    def tile(self) -> int:
        return self.tile_warps * STRIP


# Each pair is for heads of up to 64 elements, and for larger ones. A card takes the first tiling that fits, which
# for heads of 64 is one each for multiprocessors with 228, 164, 100 and 64 KB of shared memory.
_FORWARD_TILINGS = (
    [Tiling(4, 5, 112), Tiling(4, 3, 112), Tiling(4, 3, 80), Tiling(4, 2, 80)],
    [Tiling(4, 3, 96), Tiling(4, 2, 96), Tiling(4, 1, 96), Tiling(4, 1, 84)],
)
_BACKWARD_TILINGS = (
    [Tiling(4, 3, 128), Tiling(4, 2, 128), Tiling(4, 2, 84), Tiling(4, 1, 108)],
    [Tiling(8, 1, 192), Tiling(8, 1, 144), Tiling(4, 1, 88)],
)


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


class Pipeline(NamedTuple):
    """The choices that attention/hopper/pipeline.cuh leaves open."""

    tile_warps: int
    window: int  # rows
    stages: int
    copying_registers: int
    heads_at_once: int = 4


_FORWARD_PIPELINE = Pipeline(12, 64, 8, 56)
_BACKWARD_PIPELINE = Pipeline(8, 64, 8, 40)


def scoring_defines(scale: float | None, buckets: Buckets | None) -> dict[str, int | str]:
    """What attention/attention.cuh and attention/relative_bias.cuh need to know of the scores."""
    defines: dict[str, int | str] = {} if scale is None else {"SCORE_SCALE": f"{float(scale)!r}f"}
    return defines if buckets is None else defines | buckets.defines()


def has_tensor_cores(arch: int, dtype: str, head_size: int) -> bool:
    """Whether the kernels for tensor cores take such heads on such a card."""
    return arch >= {"float16": 75, "bfloat16": 80}.get(dtype, arch + 1) and head_size in TENSOR_CORE_HEAD_SIZES


def has_pipeline(arch: int, dtype: str, head_size: int) -> bool:
    """Whether long sequences run on Hopper's own instructions."""
    return arch == 90 and head_size == 64 and has_tensor_cores(arch, dtype, head_size)


def forward_launch(backend: Backend, problem: Problem) -> Launch:
    device, large = backend.device, problem.head_size > 64
    if not _fits_tensor_cores(device, problem):
        return _general_launch("attention_forward", problem, problem.queries)
    if problem.long and has_pipeline(device.arch, problem.dtype, problem.head_size):
        return _pipeline_launch(backend, "forward", problem, _FORWARD_PIPELINE, problem.queries)
    if problem.long:
        return _sweep_launch(device, "forward", problem, _FORWARD_SWEEPS[large])

    def shared_memory(tiling: Tiling) -> int:
        return 4 * (tiling.window + STRIP) + _row_bytes(problem) * (tiling.tile + 2 * tiling.window)

    tiling = _fitted(device, _FORWARD_TILINGS[large], shared_memory, lambda each: _bias_bytes(problem))
    variant = _variant("attention/forward.cu", "attention_forward", problem, tiling._asdict())
    grid = (problem.heads, ceil_div(problem.queries, tiling.tile))
    return Launch(variant, grid, 32 * tiling.tile_warps, shared_memory(tiling))


def backward_launch(backend: Backend, problem: Problem) -> Launch:
    problem = problem._replace(decoding=False)
    device, large, queries, keys = backend.device, problem.head_size > 64, problem.queries, problem.keys
    if not _fits_tensor_cores(device, problem):
        return _general_launch("attention_backward", problem, queries, keys)
    if problem.long or (large and device.arch < 80):  # 64 KB hold no tile of such rows
        if has_pipeline(device.arch, problem.dtype, problem.head_size):
            launch = _pipeline_launch(backend, "backward", problem, _BACKWARD_PIPELINE, queries, keys)
        else:
            launch = _sweep_launch(device, "backward", problem, _BACKWARD_SWEEPS[large])
        return launch._replace(query_tiles=ceil_div(queries, STRIP), preparation=_facts_launch(problem))
    row_bytes = 4 * _row_bytes(problem) + _FACTS_BYTES + 4  # Q, dO, K and V; a query's facts and a key's word
    tiling = _fitted(
        device,
        _BACKWARD_TILINGS[large],
        lambda each: each.window * row_bytes,
        lambda each: _bias_bytes(problem, each.tile_warps),
    )
    tiles = ceil_div(queries + keys - backend.minimum(queries, keys), tiling.tile)
    variant = _variant("attention/backward.cu", "attention_backward", problem, tiling._asdict())
    launch = Launch(variant, (problem.heads, tiles), 32 * tiling.tile_warps, tiling.window * row_bytes)
    return launch._replace(query_tiles=ceil_div(queries, tiling.tile), bias_tiles=tiles)


def _fits_tensor_cores(device: Device, problem: Problem) -> bool:
    usual = problem.aligned and not problem.decoding and not problem.cached
    return usual and has_tensor_cores(device.arch, problem.dtype, problem.head_size)


def _row_bytes(problem: Problem) -> int:
    return 2 * (problem.head_size + CHUNK)


def _bias_bytes(problem: Problem, summing_warps: int = 0) -> int:
    """The static shared memory of the position bias, and of each warp's sums of its gradient."""
    return 0 if problem.buckets is None else (1 + summing_warps) * ceil_div(problem.buckets.array_bytes(), 16) * 16


def _fitted(
    device: Device, tilings: Sequence[Tiling], own_bytes: Callable[[Tiling], int], bias_bytes: Callable[[Tiling], int]
) -> Tiling:
    """The first tiling whose blocks fit a multiprocessor. Its window gives up rows for the position bias."""
    reserved = 1024 if device.arch >= 80 else 0  # for each block, on top of what it may ask for
    for tiling in tilings:
        room = (device.shared_memory + reserved) // tiling.min_blocks // 256 * 256 - reserved
        if own_bytes(tiling) <= room:
            for window in range(tiling.window, tiling.tile - 1, -4):
                if own_bytes(tiling._replace(window=window)) + bias_bytes(tiling) <= room:
                    return tiling._replace(window=window)
    raise ValueError(f"attention does not fit the {device.shared_memory} bytes of shared memory of this GPU")


def _variant(file: str, entry: str, problem: Problem, choices: dict[str, int]) -> Kernel:
    defines = {name.upper(): value for name, value in choices.items()}
    scoring = scoring_defines(problem.scale, problem.buckets)
    return kernel(file, entry, problem.dtype, HEAD_SIZE=problem.head_size, **defines, **scoring)


def _sweep_launch(device: Device, direction: str, problem: Problem, sweep: Sweep) -> Launch:
    row_bytes = 2 * (2 * _row_bytes(problem) + _FACTS_BYTES)  # in both windows
    if device.arch < 80 and (sweep.key_strips or problem.head_size > 64):
        # Copies pass through registers there, which leaves room for one strip only.
        sweep = sweep._replace(query_strips=1, query_pieces=2, key_strips=min(sweep.key_strips, 1))
    if sweep.window * row_bytes + _bias_bytes(problem, sweep.tile_warps) > device.shared_memory:
        sweep = sweep._replace(window=sweep.window // 2)
    choices = sweep._asdict() | {"drops": int(problem.dropout)}
    variant = _variant(f"attention/long_{direction}.cu", f"long_attention_{direction}", problem, choices)
    owners = ((problem.queries, sweep.query_strips), (problem.keys, sweep.key_strips))
    tiles = [ceil_div(rows, sweep.tile_warps * strips * STRIP) for rows, strips in owners if strips]
    grid = (problem.heads, sum(tiles))
    return Launch(variant, grid, 32 * sweep.tile_warps, sweep.window * row_bytes, bias_tiles=tiles[0])


def _pipeline_launch(backend: Backend, direction: str, problem: Problem, pipeline: Pipeline, *rows: Size) -> Launch:
    tiles, blocks = sum(ceil_div(count, pipeline.tile_warps * STRIP) for count in rows), backend.device.multiprocessors
    if problem.buckets is None:
        heads = math.gcd(pipeline.heads_at_once, problem.heads)
    else:
        heads = problem.heads
        blocks = max(blocks // heads, 1) * heads
    blocks = backend.minimum(tiles * problem.heads, blocks)
    choices = pipeline._replace(heads_at_once=heads)._asdict() | {"drops": int(problem.dropout)}
    variant = _variant(f"attention/hopper/{direction}.cu", f"hopper_attention_{direction}", problem, choices)
    # Two kilobytes more hold the barriers, and let the kernel align the windows.
    shared_memory = pipeline.stages * pipeline.window * (4 * problem.head_size + _FACTS_BYTES) + 2048
    threads = 32 * (pipeline.tile_warps + 4)
    return Launch(variant, (blocks,), threads, shared_memory, bias_tiles=blocks // heads, queued=True)


def _facts_launch(problem: Problem) -> Launch:
    defines = {"HEAD_SIZE": problem.head_size, "TILE_WARPS": _FACTS_WARPS}
    variant, threads = kernel("attention/query_facts.cu", "query_facts", problem.dtype, **defines), 32 * _FACTS_WARPS
    return Launch(variant, (ceil_div(problem.queries * problem.heads, threads),), threads)


def _general_launch(entry: str, problem: Problem, *row_counts: Size) -> Launch:
    lanes = max(4, lanes_for(problem.head_size))
    rows = _GENERAL_THREADS // (32 if problem.decoding else lanes)
    flags = {"heads_aligned": problem.aligned, "decoding": problem.decoding, "cached": problem.cached}
    choices = {"team": lanes} | {name: int(value) for name, value in flags.items()}
    grid = (sum(ceil_div(count, rows) for count in row_counts), problem.heads)
    variant = _variant("attention/general.cu", entry, problem, choices)
    return Launch(variant, grid, _GENERAL_THREADS, bias_tiles=ceil_div(problem.queries, rows))
