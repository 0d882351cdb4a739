"""Stock's two cross-entropy criteria on the fused loss.

With an unmodified fused model they run model and loss as one `TrainingStep`. With any other they take its
logits. They fall back on stock's code where the model's probabilities are no plain softmax of those.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.models import BaseFairseqModel

from lsaccel.engine.batch.host_copies import on_host
from lsaccel.engine.batch.tokens import FILLER, PackedBatch, check_ids, pack_batch, value_range
from lsaccel.engine.run.cross_entropy import cross_entropy
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.engine.torch_private import children
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.classes import altered, changed
from lsaccel.fairseq_ext.model.decoder import without_extras
from lsaccel.fairseq_ext.model.obstacles import softmax_obstacle
from lsaccel.fairseq_ext.model.whole_step import WholeStep, hands_on_only_logits
from lsaccel.ops.cross_entropy import CORRECT, NLL, Smoothing

PACKED_BATCH = "lsaccel_batch"
_PAIR_INPUTS = {"src_tokens", "src_lengths", "prev_output_tokens"}
_LANGUAGE_MODEL_INPUTS = {"src_tokens", "src_lengths"}

Result = tuple[torch.Tensor, int, dict[str, Any]]


class FusedCriterion:
    """What the two share. The defaults of stock's settings are those of plain cross-entropy."""

    stock: Any
    padding_idx: int
    sentence_avg: bool
    eps = 0.0
    ignore_prefix_size = 0
    report_accuracy = False

    failed_rehearsal: str | None = None
    _max_tokens: int | None = None
    _obstacle: str | None = None

    def configure(self, max_tokens: int | None, obstacle: str | None) -> None:
        """`obstacle` is a reason, known to the trainer alone, to keep model and loss apart in training."""
        self._max_tokens, self._obstacle = max_tokens, obstacle

    def training_step(self, model: Any) -> TrainingStep | None:
        """None where the model and the loss cannot run as one step."""
        step = self.find_step(model)
        return None if isinstance(step, str) else step

    def find_step(self, model: Any) -> TrainingStep | str:
        """The step, or the reason why there is none."""
        whole = vars(model).get("parameter_groups")
        if not isinstance(whole, WholeStep):
            return f"{type(model).__name__} is not a whole fused model"
        obstacle = self._obstacle if torch.is_grad_enabled() else None
        return obstacle or self._override() or whole.find(self.eps, self._max_tokens)

    def forward(self, model: Any, sample: dict[str, Any], reduce: bool = True) -> Result:
        step = self.training_step(model) if reduce else None
        batch = None if step is None else sample.get(PACKED_BATCH) or self.packed(model, sample)
        if step is not None and batch is not None:
            loss, totals = model.parameter_groups.run(step, batch)
            scored = int(np.count_nonzero(batch.target.targets != FILLER)) if self.report_accuracy else 0
            return self._result(sample, loss, totals[NLL], totals[CORRECT], scored)
        if PACKED_BATCH in sample:  # hooks came after it was packed, as in the search for a NaN
            device = next(model.parameters()).device
            sample = utils.apply_to_sample(lambda tensor: tensor.to(device), sample)
        if reason := self._override() or softmax_obstacle(model):
            paths.left_to_stock("the loss", "time and two fp32 copies of the logits", reason)
            return self.stock.forward(self, model, sample, reduce)
        return self._from_logits(model, sample, reduce)

    def _override(self) -> str | None:
        return self.failed_rehearsal or changed(self, self.stock, ["forward"])

    def packed(self, model: Any, sample: dict[str, Any]) -> PackedBatch | None:
        inputs, target = sample["net_input"], sample["target"]
        paired = "encoder" in children(model)
        if inputs.keys() != (_PAIR_INPUTS if paired else _LANGUAGE_MODEL_INPUTS) or not torch.is_tensor(target):
            _note_stages(model, "the task's batches hold more than a source and a target")
            return None
        source, previous = (
            (inputs["src_tokens"], inputs["prev_output_tokens"]) if paired else (None, inputs["src_tokens"])
        )
        pads = {self.padding_idx, model.decoder.padding_idx, *([model.encoder.padding_idx] if paired else [])}
        batch = None
        if len(pads) == 1 and previous.shape == target.shape:
            batch = pack_batch(source, previous, self._without_prefix(target), self.padding_idx)
        if batch is None:
            _note_stages(model, "a batch's inputs and targets are padded differently")
        return batch

    def _without_prefix(self, target: torch.Tensor) -> torch.Tensor:
        return without_prefix(target, self.ignore_prefix_size, self.padding_idx)

    def _from_logits(self, model: Any, sample: dict[str, Any], reduce: bool) -> Result:
        # Reading the targets now spares the GPU a wait between the forward and the backward pass.
        plain = torch.is_tensor(sample.get("target")) and not altered(model, ["get_targets"], BaseFairseqModel)
        id_range = id_range_of(sample["target"], self.padding_idx) if plain else None
        with without_extras(model.decoder if hands_on_only_logits(model) else None):
            output = model(**sample["net_input"])
        logits, target = output[0], self._without_prefix(model.get_targets(sample, output))
        vocabulary = logits.shape[-1]
        check_ids("target", id_range or id_range_of(target, self.padding_idx), vocabulary)
        smoothing = Smoothing.over_others(self.eps, vocabulary)
        rows = cross_entropy(logits.reshape(-1, vocabulary), target.reshape(-1), smoothing, self.padding_idx)
        scored = target.ne(self.padding_idx).sum() if self.report_accuracy else 0
        correct = rows.correct.sum() if self.report_accuracy else 0
        loss, nll = (each.sum() if reduce else self._by_token(each.view(target.shape)) for each in rows[:2])
        return self._result(sample, loss, nll.detach(), correct, scored)

    def _by_token(self, values: torch.Tensor) -> torch.Tensor:
        """`[batch, length]` losses in the shape that stock gives them with `reduce=False`."""
        return values.reshape(-1)

    def _result(
        self, sample: dict[str, Any], loss: torch.Tensor, nll: torch.Tensor, correct: Any, scored: Any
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


def without_prefix(target: torch.Tensor, prefix: int, pad: int) -> torch.Tensor:
    """Padding takes the place of the tokens that `--ignore-prefix-size` leaves unscored."""
    if prefix > 0:
        target = target.clone()
        target[:, :prefix] = pad
    return target


def id_range_of(target: torch.Tensor, pad: int) -> tuple[int, int]:
    ids = on_host(target)
    return value_range(ids[ids != pad])


def _note_stages(model: Any, reason: str) -> None:
    paths.stages(next(model.parameters()).device, reason)
