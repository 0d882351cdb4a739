"""Hands a run to `FusedTrainer` once a part of it is fused, and frees `--bf16` from the TPU."""

from __future__ import annotations

import functools
import importlib.util
import logging
from argparse import Namespace
from typing import Any

import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils as distributed_utils
from fairseq.trainer import Trainer

from lsaccel.fairseq_ext import distributed, optimizer, parts
from lsaccel.fairseq_ext.classes import insert_class
from lsaccel.fairseq_ext.criterion import FusedCriterion
from lsaccel.fairseq_ext.model import fused_layers
from lsaccel.fairseq_ext.trainer_loop import FusedTrainer
from lsaccel.fairseq_ext.trainer_shortcuts import shorten_config_lookups

logger = logging.getLogger("lsaccel")


def install() -> None:
    """Idempotent. A trainer with nothing fused stays stock's."""
    if "_lsaccel_trainer" in vars(Trainer):
        return
    Trainer._lsaccel_trainer = True
    _free_bf16_from_tpu()
    _refuse_sharding_early()
    optimizer.install()  # first, so that its choice is seen below
    stock_init, stock_build = Trainer.__init__, Trainer._build_optimizer

    @functools.wraps(stock_init)
    def __init__(trainer: Any, cfg: Any, task: Any, model: Any, criterion: Any, *args: Any, **kwargs: Any) -> None:
        if not fused_layers(model) and not isinstance(criterion, FusedCriterion):
            return stock_init(trainer, cfg, task, model, criterion, *args, **kwargs)
        trainer.cfg = cfg = convert_namespace_to_omegaconf(cfg) if isinstance(cfg, Namespace) else cfg
        distributed.refuse_sharding(cfg)
        _adopt(trainer)
        if distributed.is_data_parallel(trainer):
            reason = distributed.reason_to_keep_wrapper(model, criterion)
            trainer.replaces_wrapper = reason is None
            if reason is not None:
                logger.info("gradient reduction: left as stock (%s)", reason)
        stock_init(trainer, cfg, task, model, criterion, *args, **kwargs)
        if trainer.replaces_wrapper:
            trainer.join_ranks()

    @functools.wraps(stock_build)
    def _build_optimizer(trainer: Any) -> None:
        stock_build(trainer)
        if isinstance(trainer._optimizer, optimizer.FusedOptimizer):
            _adopt(trainer)

    Trainer.__init__, Trainer._build_optimizer = __init__, _build_optimizer


def _adopt(trainer: Any) -> None:
    insert_class(trainer, FusedTrainer)
    shorten_config_lookups()


def _refuse_sharding_early() -> None:
    """Stock acts on these flags as it starts the workers and builds the model, before there is a trainer."""
    stock_call = distributed_utils.call_main

    @functools.wraps(stock_call)
    def call_main(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        sharded = cfg.distributed_training.ddp_backend == "fully_sharded"
        split = cfg.distributed_training.pipeline_model_parallel or cfg.common.model_parallel_size > 1
        if ((sharded or split) and parts.wanted(cfg, "model")) or (split and parts.wanted(cfg, "criterion")):
            distributed.refuse_sharding(cfg)
        return stock_call(cfg, *args, **kwargs)

    distributed_utils.call_main = call_main


def _free_bf16_from_tpu() -> None:
    """Stock reads `--bf16` as `--bf16 --tpu`. That stays so only where XLA is the one accelerator."""
    stock_parse = options.parse_args_and_arch

    @functools.wraps(stock_parse)
    def parse_args_and_arch(parser: Any, input_args: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = stock_parse(parser, input_args, *args, **kwargs)
        parsed = result[0] if isinstance(result, tuple) else result
        if getattr(parsed, "bf16", False) and (torch.cuda.is_available() or not importlib.util.find_spec("torch_xla")):
            parsed.tpu = parser.parse_known_args(input_args)[0].tpu
        return result

    options.parse_args_and_arch = parse_args_and_arch
