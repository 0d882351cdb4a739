"""Putting the fused model and criterion in the place of stock's, when training or inference is about to start.

By then the task has done whatever it does to a model, and the whole configuration is at hand.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask

from lsaccel.engine.checks import rehearsal
from lsaccel.engine.checks.obstacle import ObstacleLog
from lsaccel.errors import UserError
from lsaccel.fairseq_ext import options, paths
from lsaccel.fairseq_ext.classes import altered
from lsaccel.fairseq_ext.criterion import FusedCriterion, fuse_criterion
from lsaccel.fairseq_ext.model.convert import (
    fuse_model,
    fuse_modules,
    fused_layers,
    prepare_for_trainer,
    report_model,
    unfuse_model,
)
from lsaccel.fairseq_ext.model.rehearsing import rehearse_model
from lsaccel.fairseq_ext.subclass_loss import fuse_compute_loss

_NOT_CHOSEN = "it is not among the chosen parts"


def replace_for_training(cfg: Any, task: Any, model: Any, criterion: Any) -> bool:
    """Returns whether the model or the criterion is now fused."""
    fused = [_replace_model(cfg, model), _replace_criterion(cfg, task, criterion)]
    if fused[0]:
        alone = cfg.distributed_training.distributed_world_size == 1
        for name, teacher in _other_models(model, task, criterion):
            fuse_modules(teacher)
            if fused_layers(teacher):
                report_model(teacher, name)
                prepare_for_trainer(teacher, cfg.dataset.max_tokens, alone)
        prepare_for_trainer(model, cfg.dataset.max_tokens, alone)
    return any(fused)


def rehearse_for_training(trainer: Any) -> None:
    """After a disagreement on any rank, no kernel is trusted: the model, the loss and the optimizer are stock's."""
    model, criterion = trainer.get_model(), trainer.get_criterion()
    if not rehearsal.is_wanted() or not fused_layers(model):
        return
    with torch.autocast("cuda") if trainer.cfg.common.amp and trainer.cuda else contextlib.nullcontext():
        failure = rehearse_model(model, trainer.device)
    if trainer.data_parallel_world_size > 1:
        failure = rehearsal.agreed(failure, trainer.data_parallel_process_group)
    if failure is not None:
        if options.fp8_wanted(trainer.cfg):
            raise UserError(f"--lsaccel-fp8 needs the fused model, but {failure}. Drop the flag.")
        ObstacleLog("fairseq's").warn("this run", failure, "which is several times slower")
        for each in (model, *(teacher for _, teacher in _other_models(model, trainer.task, criterion))):
            unfuse_model(each)
        trainer.failed_rehearsal = criterion.failed_rehearsal = "the rehearsal failed"


def _other_models(model: Any, *owners: Any) -> Iterator[tuple[str, BaseFairseqModel]]:
    """The models that the task or the criterion holds, such as teachers, alone or in a list."""
    for owner in owners:
        attributes = vars(owner) | (dict(owner.named_children()) if isinstance(owner, torch.nn.Module) else {})
        for name, value in attributes.items():
            for member in value if isinstance(value, (list, tuple, torch.nn.ModuleList)) else [value]:
                if isinstance(member, BaseFairseqModel) and member is not model:
                    yield f"{type(owner).__name__}.{name}", member


def wrap_prepare_for_inference(stock_prepare: Callable[..., None]) -> Callable[..., None]:
    def prepare_for_inference_(model: Any, cfg: Any) -> None:
        device = next(model.parameters(), torch.empty(0)).device
        if device.type == "cpu" and not fused_layers(model) and not options.were_chosen(cfg):
            options.report("model", False, "on a CPU stock's layers decode faster")
        elif _replace_model(cfg, model):
            paths.report_device(device)
        stock_prepare(model, cfg)

    return prepare_for_inference_


def _replace_model(cfg: Any, model: Any) -> bool:
    reason = None if fused_layers(model) else _reason_to_keep(cfg, "model")
    if reason is not None:
        options.report("model", False, reason)
        return False
    return report_model(fuse_model(model))


def _replace_criterion(cfg: Any, task: Any, criterion: Any) -> bool:
    reason = None if isinstance(criterion, FusedCriterion) else _reason_to_keep(cfg, "criterion")
    if reason is None and not fuse_criterion(criterion):
        reason = f"{type(criterion).__name__} has no fused form"
        if fuse_compute_loss(criterion):
            reason += ", but the compute_loss that it inherits is fused"
    options.report("criterion", reason is None, reason or "")
    if reason is None:
        # A task's own step may differentiate the loss twice, or in ways that need autograd's view of the weights.
        obstacle = altered(task, ["train_step"], FairseqTask)
        if cfg.common.quantization_config_path is not None:
            obstacle = "--quantization-config-path replaces modules as it goes"
        criterion.configure(cfg.dataset.max_tokens, obstacle)
    return reason is None


def _reason_to_keep(cfg: Any, part: str) -> str | None:
    if not options.wanted(cfg, part):
        return _NOT_CHOSEN
    return "--tpu runs no CUDA kernels" if getattr(getattr(cfg, "common", None), "tpu", False) else None
