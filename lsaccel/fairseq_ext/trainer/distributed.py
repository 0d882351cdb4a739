"""Data-parallel training without a DDP wrapper, whose hooks would miss gradients written straight to flat buffers."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

import torch
import torch.distributed as dist
from fairseq import models, utils
from fairseq.distributed import DistributedTimeoutWrapper, LegacyDistributedDataParallel
from fairseq.trainer import Trainer

from lsaccel.engine.params.flat import weights_of
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.errors import UserError
from lsaccel.fairseq_ext.classes import patched, patched_class
from lsaccel.fairseq_ext.trainer.update import STILL_CALLED
from lsaccel.optim.reducer import GradientReducer

logger = logging.getLogger("lsaccel")

_PYTORCH_DDP = ("pytorch_ddp", "c10d")
_LEGACY_DDP = ("legacy_ddp", "no_c10d")


def refuse_sharding(cfg: Any) -> None:
    """For runs with a fused model or criterion, whose parameters must stay whole and in one place."""
    options = cfg.distributed_training
    flags = {
        f"--ddp-backend {options.ddp_backend}": options.ddp_backend not in _PYTORCH_DDP + _LEGACY_DDP,
        "--pipeline-model-parallel": options.pipeline_model_parallel,
        "--model-parallel-size": cfg.common.model_parallel_size > 1,
    }
    for flag, given in flags.items():
        if given:
            raise UserError(f"lsaccel does not support {flag}. Drop the flag, or train without --user-dir lsaccel.")


def is_data_parallel(trainer: Any) -> bool:
    return trainer.data_parallel_world_size > 1 and not trainer.cfg.optimization.use_bmuf


def reason_to_keep_wrapper(cfg: Any, task: Any, model: torch.nn.Module, criterion: torch.nn.Module) -> str | None:
    """Why these modules' gradients cannot all be averaged in flat buffers, once an update."""
    # PyTorch's wrapper averages in every backward pass, and the user's code may read `.grad` right after one.
    own_step = (
        patched(type(task), ["train_step"])
        or "train_step" in vars(task)
        or patched(Trainer, ["train_step"], STILL_CALLED)
    )
    if own_step and cfg.distributed_training.ddp_backend in _PYTORCH_DDP:
        return "a train_step that is not fairseq's may read the gradients"
    if reason := patched(models, ["DistributedFairseqModel"]) or patched_class(LegacyDistributedDataParallel):
        return reason
    parameters = [*model.parameters(), *criterion.parameters()]
    if len(set(map(id, parameters))) < len(parameters):
        return "the criterion shares parameters with the model"
    if len({parameter.dtype for parameter in parameters}) > 1:
        return "the parameters differ in type"
    if any(hasattr(p, "expert") for p in parameters) or getattr(model, "_ddp_params_and_buffers_to_ignore", None):
        return "some parameters belong to one rank"
    if any(isinstance(module, torch.nn.RNNBase) for module in model.modules()):
        return "cuDNN keeps recurrent weights in buffers of its own"
    return None


class DataParallel:
    """Does for the trainer what `--ddp-backend pytorch_ddp` or `legacy_ddp` and their flags ask."""

    def __init__(self, options: Any, model: torch.nn.Module, criterion: torch.nn.Module, group: Any) -> None:
        # Stock's legacy wrapper has no communication hook, no search for unused parameters and no buffer broadcast.
        self._like_pytorch = like_pytorch = options.ddp_backend in _PYTORCH_DDP
        self._broadcasts_buffers = like_pytorch and options.broadcast_buffers
        self._group = group
        self._modules = [module for module in (model, criterion) if utils.has_parameters(module)]
        self._reducers = [
            GradientReducer(
                module,
                group,
                options.bucket_cap_mb << 20,
                compress=like_pytorch and options.ddp_comm_hook == "fp16",
                find_unused=like_pytorch and options.find_unused_parameters,
            )
            for module in self._modules
        ]
        self._step: TrainingStep | None = None
        self.heartbeat = DistributedTimeoutWrapper(torch.nn.Identity(), options.heartbeat_timeout)
        # Gradients are reduced once an update, so nothing is left for this context to switch off.
        vars(model).setdefault("no_sync", contextlib.nullcontext)
        for module in self._modules:
            for weights in weights_of(module):
                self._broadcast(weights)
        if self._broadcasts_buffers:
            self._broadcast_buffers()
        logger.info("gradients are averaged from flat buffers, in buckets of %d MB", options.bucket_cap_mb)

    def overlap_with_step(self, step: TrainingStep) -> None:
        """The update's last backward pass comes next, and `step` alone will run it."""
        self._step, step.on_gradients_ready = step, self._reducers[0].ready_up_to

    def overlap_with_autograd(self) -> None:
        """The update's last backward pass comes next. Under `legacy_ddp` it may reach a parameter many times."""
        if self._like_pytorch:
            self._reducers[0].watch_autograd()

    def finish(self) -> None:
        """Completes the reduction. Ranks may be at different buckets, so no other collective may come first."""
        if self._step is not None:
            self._step.on_gradients_ready = None
            self._step = None
        for reducer in self._reducers:
            reducer.finish()
        if self._broadcasts_buffers:
            self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        for module in self._modules:
            for buffer in module.buffers():
                self._broadcast(buffer)

    def _broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, dist.get_global_rank(self._group, 0), self._group)
