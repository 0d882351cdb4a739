"""Crashes in fairseq's trainer: starting an EMA from a checkpoint, pytorch_ddp, fp16 overflow on a CPU, NaN search."""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lsaccel_startup.fairseq_repairs.patching import replaced
from lsaccel_startup.fairseq_repairs.weight_copies import weight_copy_names

logger = logging.getLogger("lsaccel.repairs")


def repair() -> None:
    from fairseq.models import distributed_fairseq_model
    from fairseq.trainer import Trainer

    _start_ema_from_weights(Trainer)
    _survive_overflow_on_cpu(Trainer)
    _search_for_nan_through_dicts()
    distributed_fairseq_model.DistributedDataParallel = _distributed_data_parallel


def _start_ema_from_weights(trainer_class: Any) -> None:
    """Given a checkpoint with no EMA, the trainer means to start one from its weights, but has deleted them by then."""
    from fairseq import checkpoint_utils

    stock_load = trainer_class.load_checkpoint

    @functools.wraps(stock_load)
    def load_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not trainer.cfg.ema.store_ema:
            return stock_load(trainer, *args, **kwargs)
        read = checkpoint_utils.load_checkpoint_to_cpu

        def read_with_ema(path: str, *read_args: Any, **read_kwargs: Any) -> Any:
            state = read(path, *read_args, **read_kwargs)
            if "ema" not in state["extra_state"]:
                logger.warning("%s holds no EMA: starting one from its weights", path)
                state["extra_state"]["ema"] = state["model"]
            return state

        with replaced(checkpoint_utils, "load_checkpoint_to_cpu", read_with_ema):
            return stock_load(trainer, *args, **kwargs)

    trainer_class.load_checkpoint = load_checkpoint


def _survive_overflow_on_cpu(trainer_class: Any) -> None:
    """After an overflow the trainer moves a zero to the GPU, even when it has none."""
    stock_step = trainer_class.train_step

    @functools.wraps(stock_step)
    def train_step(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.cuda or not trainer.cfg.common.fp16:
            return stock_step(trainer, *args, **kwargs)
        with replaced(torch.Tensor, "cuda", lambda tensor: tensor):
            return stock_step(trainer, *args, **kwargs)

    trainer_class.train_step = train_step


def _search_for_nan_through_dicts() -> None:
    """The search's backward hooks crash on a module that returns a dict of lists, as a Transformer's encoder does."""
    from fairseq import utils
    from fairseq.nan_detector import NanDetector

    def add_hooks(detector: Any, module: torch.nn.Module) -> None:
        def watch_gradient(tensor: torch.Tensor) -> None:
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda gradient: detector.bhook_fn(module, None, gradient))

        def watch_gradients(_module: Any, _inputs: Any, output: Any) -> None:
            utils.apply_to_sample(watch_gradient, [output])

        if detector.forward:
            detector.fhooks.append(module.register_forward_hook(detector.fhook_fn))
        if detector.backward:
            detector.bhooks.append(module.register_forward_hook(watch_gradients))

    NanDetector.add_hooks = add_hooks


def _distributed_data_parallel(module: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    """DDP would wait for the gradients of the encoder's unused weight copies, and it refuses device ids on a CPU."""
    copies = weight_copy_names(module)
    if copies:
        ignored = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *copies]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
    if all(parameter.device.type == "cpu" for parameter in module.parameters()):
        options.update(device_ids=None, output_device=None)
    return DistributedDataParallel(module, **options)
