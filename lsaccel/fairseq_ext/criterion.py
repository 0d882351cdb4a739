"""Stock's two cross-entropy criteria on the fused loss.

With an unmodified fused model they run model and loss as one `TrainingStep`. With any other they take its
logits. They fall back on stock's code where the model's probabilities are no plain softmax of those.
"""

from __future__ import annotations

import functools
import logging
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.models import BaseFairseqModel, FairseqDecoder
from fairseq.models.transformer import TransformerModelBase

from lsaccel.engine.autograd import cross_entropy
from lsaccel.engine.batch import FILLER, PackedBatch, pack_batch
from lsaccel.engine.step import TrainingStep
from lsaccel.fairseq_ext.classes import overridden
from lsaccel.fairseq_ext.model.checks import check_ids
from lsaccel.fairseq_ext.model.whole_step import PROBABILITY_METHODS, WholeStep
from lsaccel.ops.cross_entropy import CORRECT, NLL, Smoothing

logger = logging.getLogger("lsaccel")

PACKED_BATCH = "lsaccel_batch"
_PAIR_INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}
_LANGUAGE_MODEL_INPUTS = {"src_tokens", "src_lengths"}
_LOSS_METHODS = ("compute_loss", "get_lprobs_and_target", "compute_accuracy")

Result = tuple[torch.Tensor, int, dict[str, Any]]


class FusedCriterion:
    """What the two share. The defaults of stock's settings are those of plain cross-entropy."""

    stock: Any
    padding_idx: int
    sentence_avg: bool
    eps = 0.0
    ignore_prefix_size = 0
    report_accuracy = False

    _graphs = True
    _max_tokens: int | None = None
    _obstacle: str | None = None

    def configure(self, graphs: bool, max_tokens: int | None, obstacle: str | None) -> None:
        """`obstacle` is a reason, known to the trainer alone, to keep model and loss apart."""
        self._graphs, self._max_tokens, self._obstacle = graphs, max_tokens, obstacle

    def training_step(self, model: Any) -> TrainingStep | None:
        """None where the model and the loss cannot run as one step."""
        whole = vars(model).get("parameter_groups")
        if not isinstance(whole, WholeStep):
            return None
        step = self._obstacle or self._override() or whole.find(self.eps, self._max_tokens)
        if isinstance(step, str):
            _note_general_path(step)
            return None
        step.graphs = self._graphs
        return step

    def pack(self, model: Any, sample: dict[str, Any]) -> None:
        """Packs a sample that is still on the host. `forward` then needs none of its tensors on the device."""
        own_forward = getattr(self.forward, "__func__", None) is FusedCriterion.forward
        if not own_forward or PACKED_BATCH in sample or self.training_step(model) is None:
            return
        if (batch := self._packed(model, sample)) is not None:
            sample[PACKED_BATCH] = batch

    def forward(self, model: Any, sample: dict[str, Any], reduce: bool = True) -> Result:
        autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        step = self.training_step(model) if reduce and not autocast else None
        batch = None if step is None else sample.get(PACKED_BATCH) or self._packed(model, sample)
        if step is not None and batch is not None:
            model.parameter_groups.admit(batch, step)
            loss, totals = step(batch)
            scored = int(np.count_nonzero(batch.target.targets != FILLER)) if self.report_accuracy else 0
            return self._result(sample, loss, totals[NLL], totals[CORRECT], scored)
        if PACKED_BATCH in sample:  # hooks came after it was packed, as in the search for a NaN
            device = next(model.parameters()).device
            sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
        if self._override() or not _has_plain_softmax(model):
            return self.stock.forward(self, model, sample, reduce)
        return self._from_logits(model, sample, reduce)

    def _override(self) -> str | None:
        return overridden(self, _LOSS_METHODS, self.stock)

    def _packed(self, model: Any, sample: dict[str, Any]) -> PackedBatch | None:
        inputs, target = sample["net_input"], sample["target"]
        paired = "encoder" in model._modules
        if inputs.keys() != (_PAIR_INPUTS if paired else _LANGUAGE_MODEL_INPUTS) or not torch.is_tensor(target):
            _note_general_path("the task's batches hold more than a source and a target")
            return None
        source, previous = (
            (inputs["src_tokens"], inputs["prev_output_tokens"]) if paired else (None, inputs["src_tokens"])
        )
        pads = {self.padding_idx, model.decoder.padding_idx, *([model.encoder.padding_idx] if paired else [])}
        batch = None
        if len(pads) == 1 and previous.shape == target.shape:
            batch = pack_batch(source, previous, self._without_prefix(target), self.padding_idx)
        if batch is None:
            _note_general_path("a batch's inputs and targets are padded differently")
        return batch

    def _without_prefix(self, target: torch.Tensor) -> torch.Tensor:
        if self.ignore_prefix_size > 0:
            target = target.clone()
            target[:, : self.ignore_prefix_size] = self.padding_idx
        return target

    def _from_logits(self, model: Any, sample: dict[str, Any], reduce: bool) -> Result:
        output = model(**sample["net_input"])
        logits, target = output[0], self._without_prefix(model.get_targets(sample, output))
        vocabulary = logits.shape[-1]
        check_ids("target", target, vocabulary, self.padding_idx)
        smoothing = Smoothing.over_others(self.eps, vocabulary)
        losses, results = cross_entropy(logits.reshape(-1, vocabulary), target.reshape(-1), smoothing, self.padding_idx)
        totals = results.sum(dim=1)
        scored = target.ne(self.padding_idx).sum() if self.report_accuracy else 0
        if reduce:
            return self._result(sample, losses.sum(), totals[NLL], totals[CORRECT], scored)
        loss, nll = (self._by_token(values.view(target.shape)) for values in (losses, results[NLL]))
        return self._result(sample, loss, nll, totals[CORRECT], scored)

    def _by_token(self, values: torch.Tensor) -> torch.Tensor:
        """`[batch, length]` losses in the shape that stock gives them with `reduce=False`."""
        return values.reshape(-1)

    def _result(
        self, sample: dict[str, Any], loss: torch.Tensor, nll: torch.Tensor, correct: torch.Tensor, scored: Any
    ) -> Result:
        sentences, tokens = len(sample["target"]), sample["ntokens"]
        size = sentences if self.sentence_avg else tokens
        log = {"loss": loss.detach(), "nll_loss": nll, "ntokens": tokens, "nsentences": sentences, "sample_size": size}
        if self.stock is CrossEntropyCriterion:
            del log["nll_loss"]
        if self.report_accuracy:
            log.update(n_correct=correct, total=scored)
        return loss, size, log


class LSLabelSmoothedCrossEntropyCriterion(FusedCriterion, LabelSmoothedCrossEntropyCriterion):
    stock = LabelSmoothedCrossEntropyCriterion

    def _by_token(self, values: torch.Tensor) -> torch.Tensor:
        return values[:, self.ignore_prefix_size :].reshape(-1, 1)


class LSCrossEntropyCriterion(FusedCriterion, CrossEntropyCriterion):
    stock = CrossEntropyCriterion


def fuse_criterion(criterion: Any) -> bool:
    """Converts either of stock's two in place. Returns whether the criterion is now a fused one."""
    for fused in (LSLabelSmoothedCrossEntropyCriterion, LSCrossEntropyCriterion):
        if type(criterion) is fused.stock:
            criterion.__class__ = fused
    return isinstance(criterion, FusedCriterion)


def _has_plain_softmax(model: Any) -> bool:
    decoder = getattr(model, "decoder", None)
    return (
        isinstance(decoder, FairseqDecoder)
        and getattr(decoder, "adaptive_softmax", None) is None
        and not overridden(model, PROBABILITY_METHODS, BaseFairseqModel, TransformerModelBase)
        and not overridden(decoder, PROBABILITY_METHODS, FairseqDecoder)
    )


@functools.cache
def _note_general_path(reason: str) -> None:
    logger.info("running layer by layer, without CUDA graphs (%s)", reason)
