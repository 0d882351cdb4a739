"""One update of a fused run, with the results and the log of fairseq's `Trainer.train_step`.

The host queues the whole update, Adam included, and gets the next batch ready. Then it waits, once, for the gradient
norm and the logged sums. Logging and the start of the next update happen while Adam runs.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from fairseq.logging import metrics
from fairseq.nan_detector import NanDetector
from fairseq.optim import FairseqOptimizer
from fairseq.optim.amp_optimizer import AMPOptimizer
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from lsaccel.engine.backend import nvtx_range
from lsaccel.engine.params.delivery import loss_is_private
from lsaccel.engine.run.kl_divergence import fusing_kl_div
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.classes import altered, changed, overridden, patched
from lsaccel.fairseq_ext.criterion import PACKED_BATCH, FusedCriterion
from lsaccel.fairseq_ext.trainer import data
from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer
from lsaccel.fairseq_ext.trainer.shortcuts import ModuleWalks
from lsaccel.fairseq_ext.trainer.statistics import FreeMemory, Log, LogExchange, Totals

logger = logging.getLogger("fairseq.trainer")  # tools that read fairseq's log look for overflows under this name

_RECHECK_BATCHES = 64  # how long batches may go on being prepared for a path that has ceased to apply
# What stock's `train_step` uses, and `Updater` too.
STILL_CALLED = (
    *("model", "criterion", "optimizer", "ema", "metrics", "NanDetector", "zero_grad", "clip_grad_norm"),
    *("_prepare_sample", "_set_seed", "_log_oom", "get_num_updates", "set_num_updates"),
    *("consolidate_optimizer", "save_checkpoint", "reset_peak_memory_stats"),
)


def covers(trainer: Any) -> bool:
    """False for TPUs, sharding, ranks that stock's wrapper or `--use-bmuf` joins, and a changed `train_step`."""
    # An override of `train_step`, or a wrapper on the trainer itself, has run by now and has called this one.
    reason = changed(trainer, Trainer, [Trainer.train_step], (*STILL_CALLED, "train_step"))
    if reason := reason or patched(FairseqOptimizer, ["all_reduce_grads"]):
        paths.left_to_stock("the update", "some milliseconds of the host's time each", reason)
        return False
    joined = trainer.ranks is not None or trainer.data_parallel_world_size == 1
    return joined and not trainer.tpu and not trainer.is_fsdp and not trainer.cfg.optimization.use_bmuf


class Updater:
    def __init__(self, trainer: Any) -> None:
        self._trainer: Any = weakref.proxy(trainer)  # a cycle would keep a discarded trainer's GPU memory
        self._walks = ModuleWalks(trainer.get_model())
        self._exchange = LogExchange(
            trainer.device, None if trainer.ranks is None else trainer.data_parallel_process_group
        )
        self._memory = FreeMemory(trainer.device, trainer.cuda_env) if trainer.cuda and trainer.cuda_env else None
        self._step: TrainingStep | None = None
        self._amp_retries = self._batches = 0
        self._device = next(trainer.get_model().parameters()).device
        self._only_own_code = self._logs_numbers = False

    def update(self, samples: list[Any], raise_oom: bool) -> Log | None:
        """Returns the update's log, or None if it was skipped."""
        trainer = self._trainer
        trainer._set_seed()
        metrics.log_start_time("train_wall", priority=800, round=0)
        with self._started_ahead(samples):
            self._walks.train()
            trainer.criterion.train()
            trainer.zero_grad()
            totals = self._run_batches(samples, raise_oom)
        if totals is None:
            return None
        norm = self._optimize_or_skip(samples, totals)
        if norm is not None and not math.isfinite(norm):  # only --amp gets here, having lowered its loss scale
            if self._amp_retries < trainer.cfg.common.amp_batch_retries:
                self._amp_retries += 1
                return self.update(samples, raise_oom)
            logger.info("AMP: skipping this batch.")
            self._amp_retries, norm = 0, None
        log = None if norm is None else self._advance(totals, norm)
        common, optimizer = trainer.cfg.common, trainer.optimizer
        if common.fp16 or common.amp:
            scale = optimizer.scaler.loss_scale if common.fp16 else optimizer.scaler.get_scale()
            metrics.log_scalar("loss_scale", scale, priority=700, round=4, weight=0)
        metrics.log_stop_time("train_wall")
        return log

    @contextlib.contextmanager
    def _started_ahead(self, samples: list[Any]) -> Iterator[None]:
        """Keeps the GPU busy while the host clears the gradients and examines the model."""
        step, first = self._step, next(iter(samples), None)
        if step is None or not isinstance(first, dict) or PACKED_BATCH not in first:
            self._only_own_code = False
            yield
            return
        if self._only_own_code:  # as of the last update
            with self._autocast():
                step.start_ahead(first[PACKED_BATCH], self._device)
        try:
            self._only_own_code = self._runs_only_own_code_before_the_step()
            if not self._only_own_code:
                step.forget_ahead()
            yield
        finally:
            step.forget_ahead()

    def _runs_only_own_code_before_the_step(self) -> bool:
        """The user's code might change the weights, after a forward pass that was started ahead has read them."""
        trainer = self._trainer
        return (
            trainer.ranks is None
            and self._walks.are_idle()
            and isinstance(trainer.optimizer, FusedOptimizer)
            and trainer.has_fused_forward()
            and not altered(trainer, ["zero_grad"], Trainer, kept=["optimizer"])
            and not altered(trainer.task, ["train_step"], FairseqTask)
        )

    def _autocast(self) -> contextlib.AbstractContextManager[object]:
        amp = isinstance(self._trainer.optimizer, AMPOptimizer)
        return torch.autocast("cuda", enabled=self._trainer.cuda) if amp else contextlib.nullcontext()

    def _run_batches(self, samples: list[Any], raise_oom: bool) -> Totals | None:
        """Forward and backward passes. None if memory ran out and no other rank awaits this one's gradients."""
        trainer, logs, size, only_dummies = self._trainer, [], 0, True
        for index, sample in enumerate(samples):
            if index:  # a criterion may have changed the mode
                self._walks.train()
            sample, is_dummy = self._prepare(sample)
            only_dummies = only_dummies and is_dummy
            if trainer.ranks is not None and index == len(samples) - 1:
                self._overlap_reduction(sample)
            try:
                with fusing_kl_div():
                    batch_size, log = self._forward_and_backward(sample, is_dummy)
            except RuntimeError as error:
                if "out of memory" not in str(error):
                    raise
                trainer._log_oom(error)
                if raise_oom:
                    raise
                logger.warning("attempting to recover from OOM in forward/backward pass")
                trainer.zero_grad()
                if trainer.cuda:
                    torch.cuda.empty_cache()
                if trainer.ranks is None:
                    return None
                continue
            except Exception:
                self._save_crash()
                raise
            if only_dummies or not is_dummy:  # dummies come last, and the real batches before them still count
                logs.append(log)
                size = size + batch_size
        if trainer.ranks is not None:
            trainer.ranks.finish()
        return self._exchange.send(trainer, logs, 0 * size if only_dummies else size, only_dummies)

    def _prepare(self, sample: Any) -> tuple[Any, bool]:
        trainer = self._trainer
        if trainer.ranks is not None:
            trainer.ranks.heartbeat(None)
        # The criterion examines the model at every call. This only chooses how the batch is best prepared for it.
        unpacked = self._step is not None and not (isinstance(sample, dict) and PACKED_BATCH in sample)
        if unpacked or self._batches % _RECHECK_BATCHES == 0:
            self._step = trainer.whole_step()
        self._batches += 1
        if self._step is not None and isinstance(sample, dict) and PACKED_BATCH in (sample := trainer.packed(sample)):
            if isinstance(trainer._dummy_batch, str):
                trainer._dummy_batch = sample
            return sample, False  # the step reads only the packed batch, so the tensors stay on the host
        return trainer._prepare_sample(sample)

    def _overlap_reduction(self, sample: Any) -> None:
        """The update's last backward pass comes next, so buckets can leave as it fills them."""
        trainer, criterion = self._trainer, self._trainer.get_criterion()
        if self._step is not None and PACKED_BATCH in sample:
            trainer.ranks.overlap_with_step(self._step)
        elif not altered(trainer.task, ["train_step"], FairseqTask) and not (
            # A criterion may run the whole step any number of times, unseen by autograd's hooks.
            isinstance(criterion, FusedCriterion) and criterion.training_step(trainer.model) is not None
        ):
            trainer.ranks.overlap_with_autograd()

    def _forward_and_backward(self, sample: Any, is_dummy: bool) -> tuple[Any, Log]:
        trainer = self._trainer
        task, model, optimizer, number = trainer.task, trainer.model, trainer.optimizer, trainer.get_num_updates()
        if not self._only_own_code and (reason := altered(task, ["train_step"], FairseqTask)):
            paths.left_to_stock("the task's step", "the host's time for each parameter", reason)
            uses_ema = trainer.cfg.ema.store_ema and getattr(task, "uses_ema", False)
            _, size, log = task.train_step(
                sample=sample,
                model=model,
                criterion=trainer.criterion,
                optimizer=optimizer,
                update_num=number,
                ignore_grad=is_dummy,
                **({"ema_model": trainer.ema.get_model()} if uses_ema else {}),
            )
            return size, log
        if not self._only_own_code:
            self._walks.set_num_updates(number)
        with self._autocast(), loss_is_private(self._only_own_code or trainer.has_fused_forward()):
            loss, size, log = trainer.criterion(model, sample)
        optimizer.backward(loss * 0 if is_dummy else loss)
        return size, log

    def _optimize_or_skip(self, samples: list[Any], totals: Totals) -> float | None:
        """The gradient norm, or None after an overflow of the loss scale."""
        try:
            with nvtx_range("optimizer", self._trainer.device):
                return self._optimize(len(samples), totals)
        except OverflowError as error:
            logger.info("NOTE: gradient overflow detected, ignoring gradient, %s", error)
            self._trainer.zero_grad()
            return None
        except FloatingPointError:
            self._save_crash()
            self._search_for_nan(samples)
            raise
        except RuntimeError as error:
            if "out of memory" in str(error):
                self._trainer._log_oom(error)
                logger.error("OOM during optimization, irrecoverable")
            raise

    def _optimize(self, batches: int, totals: Totals) -> float:
        trainer, optimizer = self._trainer, self._trainer.optimizer
        limit, ranks = trainer.cfg.optimization.clip_norm, trainer.data_parallel_world_size
        reason = altered(trainer.task, ["optimizer_step"], FairseqTask) or altered(
            trainer, ["clip_grad_norm"], Trainer, kept=["optimizer"]
        )
        if isinstance(optimizer, FusedOptimizer):
            reason = reason or overridden(optimizer, ["multiply_grads", "clip_grad_norm", "step"], type(optimizer))
        if reason:
            paths.left_to_stock("the order of clipping and stepping", "a wait for the GPU in each update", reason)
        queued = isinstance(optimizer, FusedOptimizer) and not reason
        # The ranks' gradients were averaged, and the sample size is their sum.
        factor = ranks / totals.divisor(on_device=queued)
        if queued:
            optimizer.defer_factor(factor)
            optimizer.launch_update(limit)
        else:
            optimizer.multiply_grads(factor)
        if self._memory is not None:
            self._memory.measure()
        data.look_ahead(trainer.train_batches, batches, self._pack_ahead)
        # Meters take numbers far faster than tensors, but other people's code may count on tensors.
        self._logs_numbers = (self._only_own_code or trainer.has_fused_forward()) and not any(
            patched(type(owner), ["reduce_metrics"]) for owner in (trainer.task, trainer.get_criterion())
        )
        norm = float(optimizer.finish_update() if queued else trainer.clip_grad_norm(limit))
        if not math.isfinite(norm) and not trainer.cfg.common.amp:
            raise FloatingPointError("gradients are Nan/Inf")
        if not queued:
            trainer.task.optimizer_step(optimizer, model=trainer.model, update_num=trainer.get_num_updates())
        return norm

    def _pack_ahead(self, sample: Any) -> Any:
        # The criterion examines the model when the batch runs, and copes if the step has ceased to apply by then.
        return sample if self._step is None else self._trainer.packed(sample)

    def _advance(self, totals: Totals, norm: float) -> Log:
        """Counts the update, and logs it."""
        trainer = self._trainer
        trainer.set_num_updates(trainer.get_num_updates() + 1)
        number, limit = trainer.get_num_updates(), trainer.cfg.optimization.clip_norm
        if trainer.cfg.ema.store_ema:
            trainer.ema.step(trainer.get_model(), number)
            metrics.log_scalar("ema_decay", trainer.ema.get_decay(), priority=10000, round=5, weight=0)
        if self._memory is not None:
            metrics.log_scalar("gb_free", self._memory.gibibytes, priority=1500, round=1, weight=0)
        metrics.log_speed("ups", 1.0, priority=100, round=2)
        metrics.log_scalar("gnorm", norm, priority=400, round=3)
        if limit > 0:
            metrics.log_scalar("clip", 100.0 * (norm > limit), priority=500, round=1)
        logs, size, seconds = totals.receive(self._logs_numbers)
        if seconds is not None:
            trainer._cumulative_training_time = seconds / trainer.data_parallel_world_size
        log = trainer._reduce_and_log_stats(logs, size)
        every = trainer.cfg.common.empty_cache_freq
        if trainer.cuda and every > 0 and (number - 1) % every == 0:
            torch.cuda.empty_cache()
        return log

    def _save_crash(self) -> None:
        trainer = self._trainer
        if trainer.cfg.distributed_training.zero_sharding != "none":
            # Gathering the state would wait for ever on ranks that have not failed.
            trainer.cfg.checkpoint.no_save_optimizer_state = True
        trainer.consolidate_optimizer()
        trainer.save_checkpoint(os.path.join(trainer.cfg.checkpoint.save_dir, "crash.pt"), {})

    def _search_for_nan(self, samples: list[Any]) -> None:
        """Runs the batches again under fairseq's hooks, which name the module at fault."""
        self._trainer.zero_grad()
        self._only_own_code = False
        with NanDetector(self._trainer.get_model()):
            for sample in samples:
                self._forward_and_backward(self._trainer._prepare_sample(sample)[0], is_dummy=False)
