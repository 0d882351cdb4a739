"""The fused loss inside a user's subclass of the label-smoothed criterion, whose own code runs as it is."""

from __future__ import annotations

from typing import Any

import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion

from lsaccel.engine.batch.tokens import check_ids
from lsaccel.engine.checks.provenance import change_in_function
from lsaccel.engine.run.cross_entropy import cross_entropy
from lsaccel.fairseq_ext.classes import changed, insert_class
from lsaccel.fairseq_ext.criterion import id_range_of, without_prefix
from lsaccel.fairseq_ext.model.obstacles import softmax_obstacle
from lsaccel.ops.cross_entropy import Smoothing

_LOGIT_TYPES = (torch.float16, torch.bfloat16, torch.float32)


class FusedComputeLoss(LabelSmoothedCrossEntropyCriterion):
    failed_rehearsal: str | None = None

    def compute_loss(self, model: Any, net_output: Any, sample: Any, reduce: bool = True) -> tuple[Any, Any]:
        if not self._computes_stocks_loss() or softmax_obstacle(model):
            return super().compute_loss(model, net_output, sample, reduce)
        logits, target = net_output[0], model.get_targets(sample, net_output)
        if logits.dtype not in _LOGIT_TYPES or logits.ndim != 3 or logits.shape[:2] != target.shape:
            return super().compute_loss(model, net_output, sample, reduce)
        vocabulary, prefix = logits.shape[2], self.ignore_prefix_size
        target = without_prefix(target, prefix, self.padding_idx)
        check_ids("target", id_range_of(target, self.padding_idx), vocabulary)
        smoothing = Smoothing.over_others(self.eps, vocabulary)
        results = cross_entropy(logits.flatten(0, 1), target.flatten(), smoothing, self.padding_idx, shared=True)[:2]
        loss, nll = (rows.sum() if reduce else rows.view(target.shape)[:, prefix:].reshape(-1, 1) for rows in results)
        return loss, nll

    def _computes_stocks_loss(self) -> bool:
        return (
            not self.failed_rehearsal
            and isinstance(self.eps, (int, float))
            and not changed(self, LabelSmoothedCrossEntropyCriterion, ["compute_loss"])
            and not change_in_function("fairseq", super().compute_loss)
        )


def fuse_compute_loss(criterion: Any) -> bool:
    """Converts a subclass in place. Returns whether it is one."""
    if isinstance(criterion, LabelSmoothedCrossEntropyCriterion):
        insert_class(criterion, FusedComputeLoss)
    return isinstance(criterion, FusedComputeLoss)
