"""Label-smoothed cross-entropy over `[rows, vocabulary]` logits.

    loss = smoothing.target * -log p[target] + smoothing.uniform * sum(-log p)

A row whose target is `ignore_index` gives zeros. Any other target outside the vocabulary gives NaN
and never a wild read; callers that have the targets on the host refuse them first.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import CHUNK, Backend, Call, Int, Out, Tensor, expect, kernel, wide

# The rows of the forward pass's result.
LOSS, NLL, CORRECT, LOG_SUM_EXP = range(4)
_THREADS = 256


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
            _backward_reference,
        )
    )
    return d_logits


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


def _backward_reference(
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
