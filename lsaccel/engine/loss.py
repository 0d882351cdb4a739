"""The head of a whole step: the output projection and cross-entropy, whose gradient overwrites the logits."""

from __future__ import annotations

import torch

from lsaccel.blocks.linear import Linear
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch import FILLER
from lsaccel.engine.weights import parameters_in
from lsaccel.ops.contract import Parameter
from lsaccel.ops.cross_entropy import (
    LOG_SUM_EXP,
    Smoothing,
    aligned_width,
    cross_entropy_backward,
    cross_entropy_forward,
    split_cross_entropy_backward,
    split_cross_entropy_forward,
)

# More logits than this are made a slice at a time, and made again in the backward pass.
MOST_KEPT_LOGITS = 1 << 29
# Up to this many for each weight of the projection are kept all the same: training those weights takes more memory.
KEPT_LOGITS_PER_WEIGHT = 6


class Loss:
    """`scale` multiplies the features before the projection."""

    def __init__(
        self,
        backend: TorchBackend,
        projection: Linear,
        features: torch.Tensor,
        targets: torch.Tensor,
        smoothing: Smoothing,
        scale: float = 1.0,
    ) -> None:
        self._backend, self._projection, self._smoothing, self._scale = backend, projection, smoothing, scale
        self._features, self._targets = features if scale == 1 else features * scale, targets
        rows, vocabulary = len(features), len(projection.weight.value)
        kept = rows * vocabulary <= max(MOST_KEPT_LOGITS, KEPT_LOGITS_PER_WEIGHT * projection.weight.value.numel())
        step = rows if kept else max(MOST_KEPT_LOGITS // 2 // vocabulary // 8, 1) * 8
        self._slices = [slice(start, start + step) for start in range(0, rows, step)]
        self._logits: list[torch.Tensor] = []
        self._results: list[torch.Tensor] = []

    def forward(self, totals: torch.Tensor) -> None:
        """Writes the sums of the loss, the negative log-likelihood and the correct predictions."""
        whole = len(self._slices) == 1
        if whole:
            self._logits = self._logits_of(self._slices[0])
        self._results = [self._results_of(rows) for rows in self._slices]
        results = self._results[0] if whole else torch.cat(self._results, dim=1)
        torch.sum(results[:LOG_SUM_EXP], dim=1, out=totals)

    def backward(self, d_loss: torch.Tensor) -> torch.Tensor:
        """Returns the gradient of the features."""
        d_features, pieces = torch.empty_like(self._features), self._pieces()
        for rows, results in zip(self._slices, self._results, strict=True):
            for piece, d_logits in zip(pieces, self._d_logits(rows, results, d_loss), strict=True):
                piece.backward(self._backend, self._features[rows], d_logits, d_features[rows], piece is not pieces[0])
            del d_logits
        self._logits = []  # overwritten by now, so another backward pass makes them again
        for parameter in parameters_in(self._projection):
            parameter.filled |= parameter.trainable
        return d_features if self._scale == 1 else d_features.mul_(self._scale)

    def _pieces(self) -> list[Linear]:
        """The projection, in two if its vocabulary is of a size that cuBLAS is slow on."""
        weight, bias = self._projection.weight, self._projection.bias
        if (width := aligned_width(len(weight.value))) == len(weight.value):
            return [self._projection]
        cuts = (slice(width), slice(width, None))
        return [Linear(_part_of(weight, cut), bias and _part_of(bias, cut)) for cut in cuts]

    def _logits_of(self, rows: slice) -> list[torch.Tensor]:
        return self._logits or [piece.forward(self._backend, self._features[rows]) for piece in self._pieces()]

    def _results_of(self, rows: slice) -> torch.Tensor:
        (logits, *tail), operands = self._logits_of(rows), (self._targets[rows], self._smoothing, FILLER)
        if tail:
            return split_cross_entropy_forward(self._backend, logits, tail[0], *operands)
        return cross_entropy_forward(self._backend, logits, *operands)

    def _d_logits(self, rows: slice, results: torch.Tensor, d_loss: torch.Tensor) -> list[torch.Tensor]:
        (logits, *tail), operands = self._logits_of(rows), (self._targets[rows], results, self._smoothing, FILLER)
        if tail:
            return split_cross_entropy_backward(self._backend, d_loss, logits, tail[0], *operands)
        return [cross_entropy_backward(self._backend, d_loss, logits, *operands, overwrite=True)]


def _part_of(parameter: Parameter, rows: slice) -> Parameter:
    gradient = None if parameter.gradient is None else parameter.gradient[rows]
    return Parameter(parameter.value[rows], parameter.trainable, gradient, parameter.filled)
