"""Label-smoothed cross-entropy over `[rows, vocabulary]` logits.

    loss = smoothing.target * -log p[target] + smoothing.uniform * sum(-log p)

A row whose target is `ignore_index` gives zeros. Any other target outside the vocabulary gives NaN
and never a wild read; callers that have the targets on the host refuse them first.

cuBLAS is several times slower where a row is not a multiple of 16 bytes, as with most published vocabularies. So the
`split_` functions take the logits in two tensors, made by two products: `aligned_width` columns, and a short tail.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import CHUNK, Backend, Call, InOut, Int, Out, Tensor, expect, kernel, wide

# The rows of the forward pass's result.
LOSS, NLL, CORRECT, LOG_SUM_EXP = range(4)
_THREADS = 256
_ALIGNED_COLUMNS = 64


class Smoothing(NamedTuple):
    target: float = 1.0
    uniform: float = 0.0

    @classmethod
    def over_others(cls, epsilon: float, vocabulary: int) -> Smoothing:
        """fairseq's and NeurST's: epsilon is shared by the wrong classes."""
        share = epsilon / max(vocabulary - 1, 1)
        return cls(1.0 - epsilon - share, share)

    @classmethod
    def over_all(cls, epsilon: float, vocabulary: int) -> Smoothing:
        """PyTorch's and Keras': epsilon is shared by all classes."""
        return cls(1.0 - epsilon, epsilon / vocabulary)


def cross_entropy_forward(
    backend: Backend, logits: Tensor, targets: Tensor, smoothing: Smoothing, ignore_index: int
) -> Tensor:
    """Returns fp32 `[4, rows]`; `CORRECT` is 1 where the first largest logit is the target's. Targets are int32."""
    (rows, vocabulary), dtype = backend.shape(logits), backend.dtype(logits)
    expect(backend, "targets", targets, (rows,), "int32")
    (results,) = backend.run(
        Call(
            _kernel("cross_entropy_forward", dtype, vocabulary),
            (rows,),
            _THREADS,
            (logits, targets, Out((4, rows), wide(dtype)), Int(vocabulary), Int(ignore_index), *map(float, smoothing)),
            _forward_reference,
        )
    )
    return results


def cross_entropy_backward(
    backend: Backend,
    d_loss: Tensor,
    logits: Tensor,
    targets: Tensor,
    results: Tensor,
    smoothing: Smoothing,
    ignore_index: int,
    overwrite: bool = False,
) -> Tensor:
    """The logits' gradient, in their place with `overwrite`. `d_loss` is fp32: a scalar, or one weight a row."""
    (rows, vocabulary), dtype = backend.shape(logits), backend.dtype(logits)
    per_row = len(backend.shape(d_loss)) > 0
    expect(backend, "the loss's gradient", d_loss, (rows,) if per_row else (), wide(dtype))
    expect(backend, "targets", targets, (rows,), "int32")
    expect(backend, "the forward results", results, (4, rows), wide(dtype))
    (d_logits,) = backend.run(
        Call(
            _kernel("cross_entropy_backward", dtype, vocabulary),
            (rows,),
            _THREADS,
            (
                *(d_loss, logits, targets, results, Out((rows, vocabulary), dtype, logits if overwrite else None)),
                *(Int(int(per_row)), Int(vocabulary), Int(ignore_index), *map(float, smoothing)),
            ),
            backward_reference,
        )
    )
    return d_logits


def aligned_width(vocabulary: int, multiple: int = CHUNK) -> int:
    """How many columns come before the tail: all of them if the vocabulary divides by `multiple`."""
    if vocabulary % multiple == 0 or vocabulary < _ALIGNED_COLUMNS:
        return vocabulary
    return vocabulary - vocabulary % _ALIGNED_COLUMNS


def split_cross_entropy_forward(
    backend: Backend, logits: Tensor, tail: Tensor, targets: Tensor, smoothing: Smoothing, ignore_index: int
) -> Tensor:
    """`cross_entropy_forward` of `logits` and `tail` side by side."""
    (rows, width), dtype = backend.shape(logits), backend.dtype(logits)
    sizes = _split_sizes(backend, logits, tail, targets)
    (results,) = backend.run(
        Call(
            _kernel("split_cross_entropy_forward", dtype, width),
            (rows,),
            _THREADS,
            (logits, tail, targets, Out((4, rows), wide(dtype)), *sizes, Int(ignore_index), *map(float, smoothing)),
            _split_forward_reference,
        )
    )
    return results


def split_cross_entropy_backward(
    backend: Backend,
    d_loss: Tensor,
    logits: Tensor,
    tail: Tensor,
    targets: Tensor,
    results: Tensor,
    smoothing: Smoothing,
    ignore_index: int,
) -> list[Tensor]:
    """The gradients of `logits` and `tail`, in their places. `d_loss` is an fp32 scalar."""
    (rows, width), dtype = backend.shape(logits), backend.dtype(logits)
    sizes = _split_sizes(backend, logits, tail, targets)
    expect(backend, "the loss's gradient", d_loss, (), wide(dtype))
    expect(backend, "the forward results", results, (4, rows), wide(dtype))
    return backend.run(
        Call(
            _kernel("split_cross_entropy_backward", dtype, width),
            (rows,),
            _THREADS,
            (d_loss, InOut(logits), InOut(tail), targets, results, *sizes, Int(ignore_index), *map(float, smoothing)),
            _split_backward_reference,
        )
    )


def _split_sizes(backend: Backend, logits: Tensor, tail: Tensor, targets: Tensor) -> tuple[Int, Int]:
    (rows, width), tail_width = backend.shape(logits), backend.shape(tail)[-1]
    expect(backend, "the tail", tail, (rows, tail_width), backend.dtype(logits))
    expect(backend, "targets", targets, (rows,), "int32")
    if width != aligned_width(width + tail_width, _ALIGNED_COLUMNS):
        raise ValueError(f"{width + tail_width} logits are not split after {width}; use aligned_width")
    return Int(width), Int(width + tail_width)


def _kernel(entry: str, dtype: str, vocabulary: int) -> Kernel:
    return kernel("rowwise/cross_entropy.cu", entry, dtype, THREADS=_THREADS, WHOLE=int(vocabulary % CHUNK == 0))


def _forward_reference(
    logits: Any, targets: Any, results: Any, vocabulary: int, ignore_index: int, on_target: float, uniform: float
) -> None:
    rows, inside = np.arange(len(targets)), (targets >= 0) & (targets < vocabulary)
    best = logits.argmax(axis=1)
    shifted = logits - logits[rows, best][:, None]
    picked = np.where(inside, shifted[rows, targets * inside], np.nan)
    shifted_sum = shifted.sum(axis=1)
    log_total = np.log(np.exp(shifted, out=shifted).sum(axis=1))
    results[NLL] = log_total - picked
    results[LOSS] = on_target * results[NLL] + (uniform * (vocabulary * log_total - shifted_sum) if uniform else 0)
    results[CORRECT] = best == targets
    results[LOG_SUM_EXP] = log_total + logits[rows, best]
    results[:, targets == ignore_index] = 0


def backward_reference(
    d_loss: Any,
    logits: Any,
    targets: Any,
    results: Any,
    d_logits: Any,
    per_row: int,
    vocabulary: int,
    ignore_index: int,
    on_target: float,
    uniform: float,
) -> None:
    ignored, inside = targets == ignore_index, (targets >= 0) & (targets < vocabulary)
    np.subtract(logits, results[LOG_SUM_EXP][:, None], out=d_logits)
    d_logits[ignored] = 0
    np.exp(d_logits, out=d_logits)
    d_logits *= on_target + vocabulary * uniform
    d_logits -= uniform
    d_logits[np.flatnonzero(inside), targets[inside]] -= on_target
    d_logits *= d_loss.reshape(-1, 1)
    d_logits[~inside] = np.nan
    d_logits[ignored] = 0


def _split_forward_reference(logits: Any, tail: Any, targets: Any, results: Any, width: int, *settings: Any) -> None:
    _forward_reference(np.hstack([logits, tail]), targets, results, *settings)


def _split_backward_reference(
    d_loss: Any, logits: Any, tail: Any, targets: Any, results: Any, width: int, *settings: Any
) -> None:
    joined = np.hstack([logits, tail])
    backward_reference(d_loss, joined, targets, results, joined, 0, *settings)
    logits[...], tail[...] = joined[:, :width], joined[:, width:]
