"""The choice between the fused optimizer and stock's."""

from __future__ import annotations

from typing import Any

import torch
from fairseq.optim import OPTIMIZER_REGISTRY
from fairseq.optim.fused_adam import get_fused_adam_class
from fairseq.optim.lr_scheduler import build_lr_scheduler
from fairseq.trainer import Trainer

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import options
from lsaccel.fairseq_ext.classes import patched_class
from lsaccel.fairseq_ext.trainer.amp_optimizer import FusedAMPOptimizer
from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer, replaced_classes
from lsaccel.fairseq_ext.trainer.loop import FusedTrainer
from lsaccel.fairseq_ext.trainer.muon import LSMuon


def build_fused_optimizer(trainer: Trainer) -> bool:
    """Gives the trainer a `FusedOptimizer` and its scheduler, or returns False where stock's must stay."""
    reason = _reason_to_keep_stock(trainer)
    sharded = trainer.cfg.distributed_training.zero_sharding == "os"
    if sharded and _is_muon(trainer.cfg):
        raise UserError("--optimizer muon does not work with --zero-sharding. Drop the flag, or use --optimizer adam.")
    if sharded and reason is not None and isinstance(trainer, FusedTrainer):
        raise UserError(f"--zero-sharding needs the fused optimizer beside a fused model, but {reason}. Drop the flag.")
    if reason is not None and _is_muon(trainer.cfg):
        raise UserError(f"--optimizer muon needs the fused optimizer, but {reason}. Use --optimizer adam.")
    if trainer._optimizer is None:
        options.report("optimizer", reason is None, reason or "")
    trainer._optimizer = trainer._lr_scheduler = None  # on resuming, frees the first optimizer's memory
    if reason is None:
        kind = FusedAMPOptimizer if trainer.cfg.common.amp else FusedOptimizer
        group = trainer.data_parallel_process_group if sharded and trainer.data_parallel_world_size > 1 else None
        trainer._optimizer = kind(trainer.cfg, [trainer.get_model(), trainer.get_criterion()], group)
        trainer._lr_scheduler = build_lr_scheduler(trainer.cfg.lr_scheduler, trainer._optimizer)
        trainer._lr_scheduler.step_update(0)
    return reason is None


def _is_muon(cfg: Any) -> bool:
    return OPTIMIZER_REGISTRY.get(getattr(cfg.optimizer, "_name", None)) is LSMuon


def _reason_to_keep_stock(trainer: Any) -> str | None:
    cfg = trainer.cfg
    name = getattr(cfg.optimizer, "_name", None)
    if name not in ("adam", "ls_adam") and not _is_muon(cfg):
        return f"--optimizer {name} has no fused version"
    if name == "adam" and not options.wanted(cfg, "optimizer"):
        return "it is not among the chosen parts"
    if reason := getattr(trainer, "failed_rehearsal", None):
        return reason
    if reason := patched_class(*replaced_classes(cfg)):
        return f"{reason}; stock's optimizer makes several passes over the weights, and the fused one makes one"
    half_statistics = getattr(cfg.optimizer, "fp16_adam_stats", False)
    if half_statistics and get_fused_adam_class() is None:
        raise UserError("--fp16-adam-stats needs NVIDIA's apex, as in stock fairseq. Install apex or drop the flag.")
    common, distributed = cfg.common, cfg.distributed_training
    flags = {
        "--fp16-adam-stats": half_statistics,
        "--use-old-adam": getattr(cfg.optimizer, "use_old_adam", False),
        "--amp with --bf16": common.amp and common.bf16,
        "--memory-efficient-bf16": common.memory_efficient_bf16,
        "--memory-efficient-fp16": common.memory_efficient_fp16,
        "--tpu": trainer.tpu,
        "--use-bmuf": cfg.optimization.use_bmuf,
        f"--ddp-backend {distributed.ddp_backend}": distributed.ddp_backend in ("fully_sharded", "slowmo"),
        "--pipeline-model-parallel": distributed.pipeline_model_parallel,
        "--model-parallel-size": common.model_parallel_size > 1,
        "--quantization-config-path": trainer.quantizer is not None,
    }
    flag = next((flag for flag, given in flags.items() if given), None)
    return f"{flag} needs stock's optimizer" if flag else _reason_not_to_flatten(trainer)


def _reason_not_to_flatten(trainer: Any) -> str | None:
    modules = trainer.model, trainer.criterion  # on several ranks, these properties move them to the device
    parameters = [parameter for module in modules for parameter in module.parameters()]
    if not any(parameter.requires_grad for parameter in parameters):
        raise UserError("Every parameter is frozen, so there is nothing to train.")
    if len(set(map(id, parameters))) < len(parameters):
        return "the criterion shares parameters with the model"
    if len({(parameter.dtype, parameter.device) for parameter in parameters}) > 1:
        return "the parameters differ in type or device"
    if any(hasattr(parameter, "expert") for parameter in parameters):
        return "expert parameters are clipped apart from the rest"
    if trainer.cuda and any(isinstance(part, torch.nn.RNNBase) for module in modules for part in module.modules()):
        return "cuDNN keeps recurrent weights in buffers of its own"
    return None
