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
from lsaccel.ops.attention.launch import Launch, has_tensor_cores
from lsaccel.ops.contract import CHUNK, Backend, Call, InOut, Int, Out, Tensor
from lsaccel.ops.fp8.cast import SAMPLE_CHUNKS, Scaled, pitch_for, write_by_columns
from lsaccel.ops.fp8.formats import E4M3, E5M2, Format, exponent_for

# Places among the arguments of attention/parameters.cuh.
_KV, _FORWARD_SPANS, _OUT, _KV_START = 1, 2, 3, 5
_D_OUT, _BACKWARD_SPANS, _D_Q = 0, 5, 7
_AVERAGE_GUESSED = E4M3.guessed + 1  # an average of values is smaller than the values that are sampled


def writes_fp8(backend: Backend, dtype: str, heads: Heads) -> bool:
    """Whether the kernels for these heads can. The results of the others are cast from 16 bits."""
    return has_tensor_cores(backend.device.arch, dtype, heads.size)


def forward_in_fp8(backend: Backend, launch: Launch, args: Sequence[Any], reference: Callable[..., None]) -> list[Any]:
    """After the usual results come `out` by rows and by columns. The backward pass needs it in 16 bits too."""
    variant, width = _variant(launch, "forward", parts=1), args[_OUT].shape[1]
    values = args[_KV], args[_FORWARD_SPANS], True, args[_KV_START].value + width, width
    notes = _guess_scale(backend, variant, *values, _AVERAGE_GUESSED + _is_long(launch))
    reference = functools.partial(_reference, E4M3, reference, len(args), _OUT)
    results, layouts = _launch_twice(backend, launch._replace(kernel=variant), args, args[_OUT], notes, reference)
    return [*results, *layouts]


def backward_in_fp8(backend: Backend, launch: Launch, args: Sequence[Any], reference: Callable[..., None]) -> list[Any]:
    """In the place of `d_q`, which is never written in 16 bits, comes the pair of it by rows and by columns."""
    d_q, width = args[_D_Q], backend.shape(args[_D_OUT])[1]
    variant = _variant(launch, "backward", parts=d_q.shape[1] // width)
    scaled = E5M2.guessed + 2 * _is_long(launch)
    notes = _guess_scale(backend, variant, args[_D_OUT], args[_BACKWARD_SPANS], False, 0, width, scaled)
    args = [*args[:_D_Q], None, *args[_D_Q + 1 :]]
    reference = functools.partial(_reference, E5M2, reference, len(args), _D_Q)
    results, layouts = _launch_twice(backend, launch._replace(kernel=variant), args, d_q, notes, reference)
    return [layouts, *results]


def _is_long(launch: Launch) -> bool:
    """Sums over many keys cancel more, so their guess leaves more room below it."""
    return launch.kernel.entry.startswith(("long_", "hopper_"))


def _variant(launch: Launch, direction: str, parts: int) -> Kernel:
    if launch.kernel.file == "attention/general.cu":
        raise ValueError("only attention on tensor cores can write FP8")
    name = f"{'hopper_' * launch.queued}attention_{direction}"
    defines = (*launch.kernel.defines, ("SWEEPS", int(_is_long(launch))), ("FP8_PARTS", parts))
    return Kernel(f"fp8/{name}.cu", f"fp8_{name}", defines)


def _guess_scale(
    backend: Backend, variant: Kernel, matrix: Tensor, spans: Tensor, of_keys: bool, first: int, width: int, scaled: int
) -> Tensor:
    sizes = backend.shape(spans)[0], of_keys, first, width, backend.shape(matrix)[1], scaled
    args = matrix, spans, Out((2,), "float32"), *map(Int, sizes)
    return backend.run(Call(variant._replace(entry="guess_scale"), (1,), SAMPLE_CHUNKS, args, _guess_reference))[0]


def _launch_twice(
    backend: Backend, launch: Launch, args: Sequence[Any], result: Out, notes: Tensor, reference: Callable[..., None]
) -> tuple[list[Tensor], tuple[Scaled, Scaled]]:
    """Returns what attention itself writes, and `result` by rows and by columns."""
    (rows, width), pitch = result.shape, pitch_for(result.shape[0])
    args = [*args, Out((rows, width), "uint8"), Out((width, pitch), "uint8"), InOut(notes), None, Int(pitch)]
    written = iter(run_launch(backend, launch, args, reference))
    args = [InOut(next(written)) if isinstance(arg, Out | InOut) else arg for arg in args]
    args[-2] = Out((1,), "float32")
    if not launch.queued:
        args.append(Int(launch.grid[1]))
        again = launch.kernel._replace(entry=f"{launch.kernel.entry}_again")
        launch = launch._replace(kernel=again, grid=(2 * backend.device.multiprocessors,))
    *results, by_rows, by_columns, _, scale = run_launch(backend, launch, args, reference)
    return results, (Scaled(by_rows, scale), Scaled(by_columns, scale))


def _guess_reference(
    matrix: Any, spans: Any, notes: Any, queries: int, of_keys: int, first: int, width: int, _stride: int, scaled: int
) -> None:
    steps = np.arange(SAMPLE_CHUNKS)
    own, columns = steps * queries // SAMPLE_CHUNKS, first + steps * (width // CHUNK) // SAMPLE_CHUNKS * CHUNK
    begin, end = spans[own].T.astype(np.int64)
    rows, real = (begin + end) // 2 if of_keys else own, begin < end
    sample = matrix[rows[real, None], columns[real, None] + np.arange(CHUNK)]
    notes[:] = exponent_for(np.abs(sample).max(initial=0), scaled), 0


def _reference(format_: Format, attend: Callable[..., None], count: int, place: int, *args: Any) -> None:
    own, (by_rows, by_columns, notes, scale, *_) = list(args[:count]), args[count:]
    exponent = int(notes[0]) if scale is None else format_.settle_into(scale, notes)
    if scale is not None and exponent == notes[0]:
        return
    matrix = own[place] = np.empty(by_rows.shape, np.float32) if own[place] is None else own[place]
    attend(*own)
    by_rows[...] = format_.encode(matrix, exponent)
    write_by_columns(by_columns, by_rows)
    notes[1] = np.abs(matrix).max()
