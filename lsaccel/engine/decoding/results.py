"""What a search found."""

from __future__ import annotations

import functools

import numpy as np
import torch

from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.decoding.decoder import Sources
from lsaccel.engine.decoding.workspace import Workspace
from lsaccel.ops.decoding.beams import trace_back
from lsaccel.ops.decoding.tables import FINISHED, Tables


class Found:
    """Each sentence's finished hypotheses, best first and without the start token.

    The `packed` tensors hold them one after another. The properties are padded to `[sentences, beam, ...]`.
    """

    def __init__(
        self, workspace: Workspace, tables: Tables, shape: tuple[int, int, int], attended: Sources | None
    ) -> None:
        """`shape` is the number of sentences, of searches for each, and of hypotheses in a search."""
        batch, beam = shape[0], shape[1] * shape[2]
        counts = tables.sentences[: batch * shape[1]].cpu().numpy()[:, FINISHED]
        endings = tables.endings[: batch * beam].cpu().numpy().reshape(batch, beam, 3)
        scores = tables.ending_scores[: batch * beam].cpu().numpy().reshape(batch, beam, 2)
        present = (np.arange(shape[2]) < counts[:, None]).reshape(batch, beam)
        order = np.argsort(np.where(present, -scores[:, :, 1], np.inf), axis=1, kind="stable")[:, :, None]
        endings, scores = (np.take_along_axis(each, order, axis=1) for each in (endings, scores))
        present = np.take_along_axis(present, order[:, :, 0], axis=1)
        self.host_lengths = np.where(present, endings[:, :, 2], 0)  # 0 where fewer than `beam` were found
        self.host_scores = np.where(present, scores[:, :, 1], np.float32(-np.inf))
        self._device = workspace.device

        lengths = self.host_lengths[present]
        traced = np.column_stack([endings[present], present.nonzero()[0], lengths.cumsum() - lengths])
        hypotheses = self._upload(traced.astype(np.int32))
        totals, self.packed_scores = (self._upload(scores[present][:, column].copy()) for column in range(2))
        attention = () if attended is None else (workspace.tensors["attention"], self._upload(attended.columns))
        results = trace_back(workspace.backend, hypotheses, totals, int(lengths.sum()), tables, *attention)
        self.packed_tokens, self.packed_token_scores = results[:2]
        self.packed_attention = None if attended is None else results[2]  # [tokens, source length]

    @functools.cached_property
    def lengths(self) -> torch.Tensor:
        return self._upload(self.host_lengths.astype(np.int64))

    @functools.cached_property
    def scores(self) -> torch.Tensor:
        return self._upload(self.host_scores)

    @functools.cached_property
    def tokens(self) -> torch.Tensor:
        """-1 follows a hypothesis' last token."""
        return self._padded(self.packed_tokens, -1)

    @functools.cached_property
    def token_scores(self) -> torch.Tensor:
        return self._padded(self.packed_token_scores, 0)

    def _padded(self, packed: torch.Tensor, filler: int) -> torch.Tensor:
        real = np.arange(self.host_lengths.max(initial=0)) < self.host_lengths[:, :, None]
        return packed.new_full(real.shape, filler).masked_scatter_(self._upload(real), packed)

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return to_device(array, self._device)
