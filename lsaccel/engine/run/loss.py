"""The head of a whole step: the output projection and cross-entropy, whose gradient overwrites the logits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from lsaccel.blocks.linear import Linear
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch.tokens import FILLER
from lsaccel.engine.params.weights import parameters_in
from lsaccel.engine.run.fp8 import with_fp8
from lsaccel.ops.contract import NO_DROPOUT, Dropout, Tensor, ceil_div
from lsaccel.ops.cross_entropy import (
    LOG_SUM_EXP,
    Smoothing,
    aligned_width,
    cross_entropy_backward,
    cross_entropy_forward,
    split_cross_entropy_backward,
    split_cross_entropy_forward,
)
from lsaccel.ops.fp8.cast import MULTIPLE, Source
from lsaccel.ops.fp8.cross_entropy import cast_loss_gradient

# More logits than this are made a slice at a time, and made again in the backward pass.
MOST_KEPT_LOGITS = 1 << 29
# Up to this many for each weight of the projection are kept all the same: training those weights takes more memory.
KEPT_LOGITS_PER_WEIGHT = 6
# A gradient in FP8 cannot overwrite the logits. It is made in halves, or beyond this in quarters, to save memory.
_MOST_HALVED_LOGITS = 1 << 27
_SITES_PER_SLICE = 1 << 16  # above those of the layers


class Loss:
    """`scale` multiplies the features before the projection, which `fp8` allows to run in FP8.

    `masks` is for the dropout of its adapters. Where `casts_whole` holds and nothing scales them, the features may
    be a `Source`.
    """

    def __init__(
        self,
        backend: TorchBackend,
        projection: Linear,
        features: Tensor,
        targets: torch.Tensor,
        smoothing: Smoothing,
        scale: float = 1.0,
        fp8: bool = False,
        masks: Dropout = NO_DROPOUT,
    ) -> None:
        projection = projection._replace(weight=projection.matrix(backend))
        self._masks = masks
        self._backend, self._projection, self._smoothing, self._scale = backend, projection, smoothing, scale
        features = features if isinstance(features, Source) else features.detach()
        self._features, self._targets = features if scale == 1 else features * scale, targets
        self._outline = features.x if isinstance(features, Source) else features  # has their shape and type
        rows, step = len(targets), _slice_rows(projection, len(targets))
        self._slices = [slice(start, start + step) for start in range(0, rows, step)]
        self._fp8_rows = min(rows, step) if fp8 else None
        self._logits: list[torch.Tensor] = []
        self._saved: list[Tensor] = []  # what each piece's backward pass needs of the latest slice's features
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
        for parameter in parameters_in(self._projection):  # the pieces write parts of one gradient
            if parameter.trainable and parameter.gradient is None:
                parameter.gradient = torch.empty_like(parameter.value)
        d_features, pieces = torch.empty_like(self._outline), self._pieces()
        if len(pieces) == 1 and pieces[0].fp8:
            count = _fp8_pieces(len(d_features), pieces[0].outputs)
            width = ceil_div(pieces[0].outputs, count * MULTIPLE) * MULTIPLE
            pieces = [piece._replace(fp8=True) for piece in self._split(width)]
        for rows, results in zip(self._slices, self._results, strict=True):
            gradients, masks = self._gradients(pieces, rows, results, d_loss), self._masks_of(rows)
            for piece in pieces:
                piece.backward(self._backend, *next(gradients), d_features[rows], piece is not pieces[0], masks)
            del gradients
        self._logits, self._saved = [], []  # the logits are overwritten, so another backward pass makes them again
        for parameter in parameters_in(self._projection):
            parameter.filled |= parameter.trainable
        return d_features if self._scale == 1 else d_features.mul_(self._scale)

    def _pieces(self) -> list[Linear]:
        """The projection, in two if its vocabulary is of a size that cuBLAS is slow on."""
        if self._fp8_rows is not None:
            head, *tail = self._split(aligned_width(self._projection.outputs, MULTIPLE))
            if (head := with_fp8(head, self._fp8_rows, fused=not tail)).fp8:
                return [head, *tail]
        return self._split(aligned_width(self._projection.outputs))

    def _split(self, width: int) -> list[Linear]:
        whole = self._projection
        if width == whole.outputs:
            return [whole]
        return [whole.part(slice(first, first + width)) for first in range(0, whole.outputs, width)]

    def _masks_of(self, rows: slice) -> Dropout:
        return self._masks.moved(self._slices.index(rows) * _SITES_PER_SLICE)

    def _logits_of(self, rows: slice) -> list[torch.Tensor]:
        if self._logits:
            return self._logits
        features = self._features if len(self._slices) == 1 else self._features[rows]
        products = [
            piece.forward_saving(self._backend, features, None, self._masks_of(rows)) for piece in self._pieces()
        ]
        self._saved = [saved for _, saved in products]
        return [logits for logits, _ in products]

    def _results_of(self, rows: slice) -> torch.Tensor:
        (logits, *tail), operands = self._logits_of(rows), (self._targets[rows], self._smoothing, FILLER)
        if tail:
            return split_cross_entropy_forward(self._backend, logits, tail[0], *operands)
        return cross_entropy_forward(self._backend, logits, *operands)

    def _gradients(
        self, pieces: Sequence[Linear], rows: slice, results: torch.Tensor, d_loss: torch.Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each piece, its saved input and the gradient of its logits."""
        (logits, *tail), operands = self._logits_of(rows), (self._targets[rows], results, self._smoothing, FILLER)
        backend, saved = self._backend, self._saved
        if tail:
            d_logits = split_cross_entropy_backward(backend, d_loss, logits, tail[0], *operands)
            yield from zip(saved, d_logits, strict=True)
        elif pieces[0].fp8:
            for piece, first in zip(pieces, itertools.count(0, pieces[0].outputs)):
                part = piece.matrix(backend).value, piece.bias, first
                yield saved[0], cast_loss_gradient(backend, d_loss, logits, *operands, *part)
        else:
            yield saved[0], cross_entropy_backward(backend, d_loss, logits, *operands, overwrite=True)


def casts_whole(projection: Linear, rows: int) -> bool:
    """Whether, in FP8, one cast is all that reads the features."""
    return _slice_rows(projection, rows) >= rows and with_fp8(projection, rows, fused=True).fp8


def _slice_rows(projection: Linear, rows: int) -> int:
    vocabulary = projection.outputs
    kept = rows * vocabulary <= max(MOST_KEPT_LOGITS, KEPT_LOGITS_PER_WEIGHT * vocabulary * projection.inputs)
    return rows if kept else max(MOST_KEPT_LOGITS // 2 // vocabulary // 8, 1) * 8


def fp8_gradient_bytes(rows: int, vocabulary: int) -> int:
    """For each row, what the gradient of the logits takes beside them. It is in two layouts."""
    return 2 * vocabulary // _fp8_pieces(rows, vocabulary)


def _fp8_pieces(rows: int, vocabulary: int) -> int:
    return 2 if rows * vocabulary <= _MOST_HALVED_LOGITS else 4
