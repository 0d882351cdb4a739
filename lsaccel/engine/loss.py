"""The head of a whole step: the output projection and cross-entropy, whose gradient overwrites the logits."""

from __future__ import annotations

import torch

from lsaccel.blocks.linear import Linear
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch import FILLER
from lsaccel.ops.cross_entropy import LOG_SUM_EXP, Smoothing, cross_entropy_backward, cross_entropy_forward

# More logits than this are made a slice at a time, and made again in the backward pass.
MOST_KEPT_LOGITS = 1 << 29


class Loss:
    def __init__(
        self,
        backend: TorchBackend,
        projection: Linear,
        features: torch.Tensor,
        targets: torch.Tensor,
        smoothing: Smoothing,
    ) -> None:
        self._backend, self._projection, self._smoothing = backend, projection, smoothing
        self._features, self._targets = features, targets
        rows, vocabulary = len(features), len(projection.weight.value)
        step = rows if rows * vocabulary <= MOST_KEPT_LOGITS else max(MOST_KEPT_LOGITS // 2 // vocabulary // 8, 1) * 8
        self._slices = [slice(start, start + step) for start in range(0, rows, step)]
        self._logits: torch.Tensor | None = None
        self._results: list[torch.Tensor] = []

    def forward(self, totals: torch.Tensor) -> None:
        """Writes the sums of the loss, the negative log-likelihood and the correct predictions."""
        whole = len(self._slices) == 1
        if whole:
            self._logits = self._logits_of(self._slices[0])
        self._results = [
            cross_entropy_forward(self._backend, self._logits_of(part), self._targets[part], self._smoothing, FILLER)
            for part in self._slices
        ]
        results = self._results[0] if whole else torch.cat(self._results, dim=1)
        torch.sum(results[:LOG_SUM_EXP], dim=1, out=totals)

    def backward(self, d_loss: torch.Tensor) -> torch.Tensor:
        """Returns the gradient of the features."""
        d_features = torch.empty_like(self._features)
        for part, results in zip(self._slices, self._results, strict=True):
            operands = (self._logits_of(part), self._targets[part], results, self._smoothing, FILLER)
            d_logits = cross_entropy_backward(self._backend, d_loss, *operands, overwrite=True)
            self._projection.backward(self._backend, self._features[part], d_logits, into=d_features[part])
            del operands, d_logits
        return d_features

    def _logits_of(self, part: slice) -> torch.Tensor:
        return self._projection.forward(self._backend, self._features[part]) if self._logits is None else self._logits
