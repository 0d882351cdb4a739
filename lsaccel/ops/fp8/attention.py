"""Attention that writes the next product's factor in FP8 itself, with scales as in `ops.fp8.cast`.

`forward_in_fp8` and `backward_in_fp8` are what `ops.attention` takes as `run`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.attention import Heads, run_launch
from lsaccel.ops.attention.launch import STRIP, Launch, has_tensor_cores
from lsaccel.ops.column_sum import add_partials, write_partials
from lsaccel.ops.contract import CHUNK, Backend, Call, InOut, Int, Out, Tensor, ceil_div
from lsaccel.ops.fp8.cast import SAMPLE_CHUNKS, Scaled, pitch_for, write_by_columns
from lsaccel.ops.fp8.formats import E4M3, E5M2, Format, exponent_for
from lsaccel.ops.fp8.kv_gradient import NOTES_PITCH, KvGradient
from lsaccel.ops.rounding import rounded

# Places among the arguments of attention/parameters.cuh.
_KV, _FORWARD_SPANS, _OUT, _FORWARD_KV_START = 1, 2, 3, 5
_D_OUT, _BACKWARD_SPANS, _D_Q, _D_KV, _BACKWARD_KV_START = 0, 5, 7, 8, 10
_FIRST_PART, _KV_PARTS = 0b001, 0b110
_NO_KV = (None, None, None, Int(0))
_AVERAGE_GUESSED = E4M3.guessed + 1  # an average of values is smaller than the values that are sampled
_SUM_GUESSED = E5M2.guessed + 2  # and so are dQ alone, sums over long sequences, and some of the other layers


def writes_fp8(backend: Backend, dtype: str, heads: Heads) -> bool:
    """Whether the kernels for these heads can. The results of the others are cast from 16 bits."""
    return has_tensor_cores(backend.device.arch, dtype, heads.size)


def forward_in_fp8(backend: Backend, launch: Launch, args: Sequence[Any], reference: Callable[..., None]) -> list[Any]:
    """After the usual results come `out` by rows and by columns. The backward pass needs it in 16 bits too."""
    variant, width = _variant(launch, "forward", _FIRST_PART, packed=False), args[_OUT].shape[1]
    values = args[_KV], args[_FORWARD_SPANS], True, args[_FORWARD_KV_START].value + width, width
    notes = _guess_scale(backend, variant, *values, _AVERAGE_GUESSED + _is_long(launch))
    reference = functools.partial(_reference, E4M3, args[_OUT].dtype, _forward_results, reference, len(args))
    results, layouts = _launch_twice(backend, launch._replace(kernel=variant), args, args[_OUT], notes, reference)
    return [*results, *layouts]


def backward_in_fp8(
    backend: Backend,
    launch: Launch,
    args: Sequence[Any],
    reference: Callable[..., None],
    casts_d_q: bool = True,
    kv: KvGradient | None = None,
) -> list[Any]:
    """With `casts_d_q`, `d_q` comes as a pair, by rows and by columns. With `kv`, `d_kv` goes there, and is None."""
    args, width, packed = list(args), backend.shape(args[_D_OUT])[1], args[_D_KV] is None
    variant = _variant(launch, "backward", _FIRST_PART * casts_d_q | _KV_PARTS * (packed or kv is not None), packed)
    scaled = E5M2.guessed if packed and not _is_long(launch) else _SUM_GUESSED
    guess = functools.partial(
        _guess_scale, backend, variant, args[_D_OUT], args[_BACKWARD_SPANS], False, 0, width, scaled
    )
    d_q, start = args[_D_Q] if casts_d_q else None, args[_BACKWARD_KV_START].value
    if casts_d_q:
        args[_D_Q] = None
    if kv is None:
        notes, args = guess(), [*args, *_NO_KV]
    else:
        if not kv.guessed:
            kv.notes, kv.guessed = guess(into=kv.notes), True
        notes, args[_D_KV] = kv.notes[start // (2 * width) :][:1], None
        args += _kv_args(backend, kv, width)
    reference = functools.partial(
        _reference, E5M2, backend.dtype(args[_D_OUT]), _backward_results, reference, len(args)
    )
    results, layouts = _launch_twice(backend, launch._replace(kernel=variant), args, d_q, notes, reference)
    results = [layouts, *results] if casts_d_q else results
    if kv is None:
        return results
    if kv.bias is not None and kv.bias.trainable:
        add_partials(backend, results.pop(), [kv.bias.part(slice(start, start + 2 * width))])
    return [results[0], None, *results[1:-2]]


def _kv_args(backend: Backend, kv: KvGradient, width: int) -> list[Any]:
    keys, pitch = backend.shape(kv.by_rows)[0], backend.shape(kv.by_columns)[1]
    sums = Out((ceil_div(keys, STRIP), 2 * width), "float32") if kv.bias is not None and kv.bias.trainable else None
    return [InOut(kv.by_rows), InOut(kv.by_columns), sums, Int(pitch)]


def _is_long(launch: Launch) -> bool:
    return launch.kernel.entry.startswith(("long_", "hopper_"))


def _variant(launch: Launch, direction: str, parts: int, packed: bool) -> Kernel:
    if launch.kernel.file == "attention/general.cu":
        raise ValueError("only attention on tensor cores can write FP8")
    prefix, choices = "hopper_" * launch.queued, {"SWEEPS": +_is_long(launch), "FP8_PARTS": parts, "PACKED": +packed}
    defines = (*launch.kernel.defines, *choices.items())
    return Kernel(f"fp8/attention/{prefix}{direction}.cu", f"fp8_{prefix}attention_{direction}", defines)


def _guess_scale(
    backend: Backend,
    variant: Kernel,
    matrix: Tensor,
    spans: Tensor,
    of_keys: bool,
    first: int,
    width: int,
    scaled: int,
    into: Tensor | None = None,
) -> Tensor:
    count = 1 if into is None else backend.shape(into)[0]
    sizes = backend.shape(spans)[0], of_keys, first, width, backend.shape(matrix)[1], scaled, count
    args = matrix, spans, Out((count, NOTES_PITCH), "float32", into), *map(Int, sizes)
    return backend.run(Call(variant._replace(entry="guess_scale"), (1,), SAMPLE_CHUNKS, args, _guess_reference))[0]


def _launch_twice(
    backend: Backend,
    launch: Launch,
    args: Sequence[Any],
    cast: Out | None,
    notes: Tensor,
    reference: Callable[..., None],
) -> tuple[list[Tensor], tuple[Scaled, ...]]:
    """Returns what `args` ask for, and the result `cast` by rows and by columns."""
    rows, width = (0, 0) if cast is None else cast.shape
    layouts = [cast and Out(shape, "uint8") for shape in ((rows, width), (width, pitch_for(rows)))]
    count = sum(isinstance(arg, Out | InOut) for arg in args)
    args = [*args, *layouts, InOut(notes), None, Int(pitch_for(rows))]
    written = iter(run_launch(backend, launch, args, reference))
    args = [InOut(next(written)) if isinstance(arg, Out | InOut) else arg for arg in args]
    args[-2] = Out((1,), "float32")
    if not launch.queued:
        args.append(Int(launch.grid[1]))
        again = launch.kernel._replace(entry=f"{launch.kernel.entry}_again")
        launch = launch._replace(kernel=again, grid=(2 * backend.device.multiprocessors,))
    *results, _, scale = run_launch(backend, launch, args, reference)
    return results[:count], tuple(Scaled(data, scale) for data in results[count:])


def _guess_reference(matrix: Any, spans: Any, notes: Any, *sizes: int) -> None:
    queries, of_keys, first, width, _, scaled, _ = sizes
    steps = np.arange(SAMPLE_CHUNKS)
    own, columns = steps * queries // SAMPLE_CHUNKS, first + steps * (width // CHUNK) // SAMPLE_CHUNKS * CHUNK
    begin, end = spans[own].T.astype(np.int64)
    rows, real = (begin + end) // 2 if of_keys else own, begin < end
    sample = matrix[rows[real, None], columns[real, None] + np.arange(CHUNK)]
    notes[:] = exponent_for(np.abs(sample).max(initial=0), scaled), 0, 0, 0


def _reference(format_: Format, dtype: str, results: Any, attend: Any, count: int, *args: Any) -> None:
    """`results` runs `attend` on the first `count` arguments, and returns each matrix to cast with its two layouts."""
    *layouts, (notes,), scale = args[count : count + 4]
    exponent = int(notes[0]) if scale is None else format_.settle_into(scale, notes[:2])
    if scale is not None and exponent == notes[0]:
        return
    for result, by_rows, by_columns in results(attend, list(args[:count]), layouts):
        by_rows[...] = format_.encode(matrix := rounded(result, dtype), exponent)
        write_by_columns(by_columns, by_rows)
        notes[1] = np.abs(matrix).max(initial=notes[1])


def _forward_results(attend: Callable[..., None], args: list[Any], layouts: Sequence[Any]) -> list[Any]:
    attend(*args)
    return [(args[_OUT], *layouts)]


def _backward_results(attend: Callable[..., None], args: list[Any], layouts: Sequence[Any]) -> list[Any]:
    *args, kv_by_rows, kv_by_columns, kv_sums, _ = args
    results = []
    if args[_D_Q] is None:
        args[_D_Q] = np.empty(layouts[0].shape, np.float32)
        results.append((args[_D_Q], *layouts))
    if kv_by_rows is not None:
        own = slice(start := args[_BACKWARD_KV_START], start + 2 * args[_D_OUT].shape[1])
        args[_D_KV] = np.empty(kv_by_rows.shape, np.float32)
        results.append((args[_D_KV][:, own], kv_by_rows[:, own], kv_by_columns[own]))
    attend(*args)
    if kv_sums is not None:
        write_partials(kv_sums, results[-1][0])
    return results
