"""Brings the singular values of a batch of matrices near 1, by matrix products alone.

An iteration is `X = (a + b R + c R²) X` with the Gram matrix `R = X Xᵀ`. It takes each singular value x to
`a x + b x³ + c x⁵`, and leaves the singular vectors alone.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

Quintic = tuple[float, float, float]

_HEADROOM = 1.02  # rounding may lift a singular value above the largest that a quintic was fitted for
_CUSHION = 0.03  # a quintic that is fitted on a wider range takes some large values almost to zero
_LONGEST_RUN = 3  # of iterations on one Gram matrix. Each multiplies its rounding errors by a²
_LEAST_ASPECT = 2  # from which a run is cheaper than its iterations one by one


@functools.cache
def fitted_quintics(iterations: int) -> tuple[Quintic, ...]:
    """For each iteration, the quintic that is nearest to 1 on the range that the earlier ones leave (Polar Express).

    Few iterations cannot lift every singular value. The range begins where they end within about a half of 1.
    """
    lower, upper, quintics = max(0.4 / 4**iterations, 1e-3), 1.0, []
    for _ in range(iterations):
        (a, b, c), error = _nearest_to_one(min(max(lower, _CUSHION * upper), 0.9), upper * _HEADROOM)
        quintics.append((a, b, c))
        lower, upper = a * lower + b * lower**3 + c * lower**5, 1 + error
    return tuple(quintics)


def _nearest_to_one(lower: float, upper: float) -> tuple[Quintic, float]:
    """Remez's method: the best quintic errs alike, in turn down and up, at both ends and at its two extremes."""
    points = np.linspace(lower, upper, 4)
    for _ in range(20):
        system = np.stack([points, points**3, points**5, np.array([1, -1, 1, -1])], axis=1)
        a, b, c, error = np.linalg.solve(system, np.ones(4)).tolist()
        points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a])))
    return (a, b, c), error


def scratch_size(rows: int, columns: int) -> int:
    """The elements that `orthogonalise` needs for each matrix, beside the matrix itself."""
    return rows * columns + (4 if _has_runs(rows, columns) else 2) * min(rows, columns) ** 2


def _has_runs(rows: int, columns: int) -> bool:
    return max(rows, columns) >= _LEAST_ASPECT * min(rows, columns)


def orthogonalise(x: torch.Tensor, quintics: Sequence[Quintic], scratch: torch.Tensor) -> torch.Tensor:
    """For `x` of shape `[matrices, rows, columns]`, each with a norm of at most 1. It allocates nothing.

    `x` and the vector `scratch` are overwritten, and the result lies in one of them.
    """
    count, rows, columns = x.shape
    side = min(rows, columns)
    y = scratch[: x.numel()].view_as(x)
    gram, *spare = scratch[x.numel() : count * scratch_size(rows, columns)].view(-1, count, side, side)
    runs = math.ceil(len(quintics) / _LONGEST_RUN) if _has_runs(rows, columns) else len(quintics)
    for run in range(runs):
        own = quintics[run * len(quintics) // runs : (run + 1) * len(quintics) // runs]
        if rows > columns:
            torch.bmm(x, _multiplier(torch.bmm(x.mT, x, out=gram), own, spare), out=y)
        else:
            torch.bmm(_multiplier(torch.bmm(x, x.mT, out=gram), own, spare), x, out=y)
        x, y = y, x
    return x


def _multiplier(gram: torch.Tensor, quintics: Sequence[Quintic], spare: Sequence[torch.Tensor]) -> torch.Tensor:
    """The matrix by which these iterations together multiply X, from its Gram matrix alone (Gram Newton-Schulz)."""
    free, total = list(spare), None
    for remaining, (a, b, c) in zip(reversed(range(len(quintics))), quintics, strict=True):
        factor = free.pop()
        if remaining or not c:
            torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=factor)
            _diagonal(factor).add_(a)
        else:  # Completing the square spoils the Gram matrix, but saves copying it.
            _diagonal(gram).add_(b / (2 * c))
            factor.baddbmm_(gram, gram, beta=0, alpha=c)
            _diagonal(factor).add_(a - b * b / (4 * c))
        if remaining:
            torch.bmm(factor, torch.bmm(gram, factor, out=free[-1]), out=gram)
        if total is None:
            total = factor
        else:
            total, free = torch.bmm(factor, total, out=free.pop()), [*free, factor, total]
    assert total is not None
    return total


def _diagonal(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.diagonal(dim1=1, dim2=2)
