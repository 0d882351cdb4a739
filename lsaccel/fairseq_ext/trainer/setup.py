"""Hands a run to `FusedTrainer` once a part of it is fused. A trainer with nothing fused stays stock's."""

from __future__ import annotations

import logging
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.trainer import Trainer

from lsaccel.fairseq_ext import fp8, options, paths
from lsaccel.fairseq_ext.checkpoint.optimizer_state import prepare_resume
from lsaccel.fairseq_ext.classes import insert_class
from lsaccel.fairseq_ext.replacing import rehearse_for_training, replace_for_training
from lsaccel.fairseq_ext.trainer import distributed
from lsaccel.fairseq_ext.trainer.loop import FusedTrainer
from lsaccel.fairseq_ext.trainer.optimizer import build_fused_optimizer

logger = logging.getLogger("lsaccel")


def wrap_init(stock_init: Callable[..., None]) -> Callable[..., None]:
    def __init__(trainer: Any, cfg: Any, task: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any) -> None:
        cfg = convert_namespace_to_omegaconf(cfg) if isinstance(cfg, Namespace) else cfg
        fused = replace_for_training(cfg, task, model, criterion)
        if options.fp8_wanted(cfg):
            fp8.check_run(cfg, model)
        if not fused:
            return stock_init(trainer, cfg, task, model, criterion, *args, **kwargs)
        trainer.cfg = cfg
        distributed.refuse_sharding(cfg)
        insert_class(trainer, FusedTrainer)
        if distributed.is_data_parallel(trainer):
            reason = distributed.reason_to_keep_wrapper(cfg, task, model, criterion)
            trainer.replaces_wrapper = reason is None
            if reason is not None:
                logger.info("gradient reduction: left as stock (%s)", reason)
        stock_init(trainer, cfg, task, model, criterion, *args, **kwargs)
        paths.report_device(trainer.device)
        rehearse_for_training(trainer)
        if trainer.replaces_wrapper:
            trainer.join_ranks()
        paths.report_precision(
            trainer.device, cfg.common.fp16, not (cfg.common.fp16 or cfg.common.bf16 or cfg.common.amp)
        )

    return __init__


def wrap_build_optimizer(stock_build: Callable[[Trainer], None]) -> Callable[[Trainer], None]:
    def _build_optimizer(trainer: Trainer) -> None:
        if build_fused_optimizer(trainer):
            insert_class(trainer, FusedTrainer)
        else:
            stock_build(trainer)
        prepare_resume(trainer)

    return _build_optimizer


def wrap_call_main(stock_call: Callable[..., Any]) -> Callable[..., Any]:
    def call_main(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        sharded = cfg.distributed_training.ddp_backend == "fully_sharded"
        split = cfg.distributed_training.pipeline_model_parallel or cfg.common.model_parallel_size > 1
        if ((sharded or split) and options.wanted(cfg, "model")) or (split and options.wanted(cfg, "criterion")):
            distributed.refuse_sharding(cfg)
        return stock_call(cfg, *args, **kwargs)

    return call_main
