"""fairseq's trainer for a run in which something is fused.

Stock's `train_step` still runs the update; the methods that it calls are arranged so that the GPU need not wait.
The host queues the whole update, Adam included, and gets the next batch ready. Then it waits, once, for the
gradient norm and the logged sums. Logging and the start of the next update happen while Adam runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import fairseq.trainer
import torch
from fairseq.logging import metrics
from fairseq.tasks import FairseqTask, fairseq_task
from fairseq.trainer import Trainer

from lsaccel.engine.step import TrainingStep
from lsaccel.fairseq_ext.criterion import PACKED_BATCH, FusedCriterion
from lsaccel.fairseq_ext.trainer import data as trainer_data
from lsaccel.fairseq_ext.trainer.distributed import DataParallel
from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer
from lsaccel.fairseq_ext.trainer.shortcuts import PLAIN_TORCH, ModuleWalks
from lsaccel.fairseq_ext.trainer.statistics import Log, Sums, scalar_keys, sum_over_batches
from lsaccel.nn.describing import has_own_hooks

_PLAIN_VALIDATION = ("fairseq.tasks.fairseq_task", "fairseq.tasks.translation")
_RECHECK_UPDATES = 64  # how long batches may go on being packed ahead for a step that has ceased to apply
_ABSENT = object()
_GIB = 1 << 30


class _Update:
    """What the trainer's methods hand each other during one `train_step`."""

    def __init__(self, batches: int, queues_adam: bool) -> None:
        self.batches = self.batches_left = batches
        self.queues_adam = queues_adam
        self.sums: Sums | None = None
        self.logs: list[Log] = []
        self.sample_size: Any = None
        self.free_gib: float | None = None


class FusedTrainer(Trainer):
    """An existing trainer's class is changed to this one; see `lsaccel.fairseq_ext.trainer.setup`."""

    _data_parallel: DataParallel | None = None
    replaces_wrapper = False
    _update: _Update | None = None
    _step: TrainingStep | None = None
    _walks: ModuleWalks | None = None
    _train_batches: Any = None
    _dummy_batch: Any
    _capture_seconds = 0.0
    _log_keys: list[str] | None = None
    _log_keys_agreed = False
    _total_gib: float | None = None

    @property
    def use_distributed_wrapper(self) -> bool:
        return not self.replaces_wrapper and super().use_distributed_wrapper

    def join_ranks(self) -> None:
        options, group = self.cfg.distributed_training, self.data_parallel_process_group
        self._data_parallel = DataParallel(options, self._model, self._criterion, group)

    def get_train_iterator(self, *args: Any, **kwargs: Any) -> Any:
        self._train_batches = trainer_data.speed_up(super().get_train_iterator(*args, **kwargs))
        return self._train_batches

    def get_valid_iterator(self, *args: Any, **kwargs: Any) -> Any:
        return trainer_data.speed_up(super().get_valid_iterator(*args, **kwargs))

    def train_step(self, samples: list[Any], raise_oom: bool = False) -> Any:
        queues_adam = (
            isinstance(self.optimizer, FusedOptimizer)
            and _inherits(self.task, FairseqTask, "optimizer_step")
            and _inherits(self, FusedTrainer, "clip_grad_norm")
        )
        self._walks = self._walks or ModuleWalks(self._model)
        if self.cuda_env is not None:  # hidden below, so that stock leaves `gb_free` to us
            self._total_gib = self.cuda_env.total_memory_in_GB
        settings: list[tuple[Any, dict[str, Any]]] = [
            (self, {"_update": _Update(len(samples), queues_adam), "cuda_env": None}),
            (self._model, self._walks.stand_ins()),
        ]
        if queues_adam:
            settings.append((self.task, {"optimizer_step": _already_queued}))
        if self._step is not None and not torch.autograd._profiler_enabled():
            settings += [(module, {"torch": PLAIN_TORCH}) for module in (fairseq.trainer, fairseq_task)]
        # The fused step's backward pass is a few launches, not worth handing to autograd's thread and back.
        threads = self._step is None and torch.autograd.is_multithreading_enabled()
        with _setting(settings), torch.autograd.set_multithreading_enabled(threads):
            return super().train_step(samples, raise_oom)

    def clip_grad_norm(self, clip_norm: float) -> Any:
        update = self._update
        if update is None:
            return super().clip_grad_norm(clip_norm)
        if update.queues_adam:
            if update.sums is not None and self._data_parallel is not None:
                size = update.sums.on_device[0]
                self.optimizer.multiply_grads(size.masked_fill(size == 0, 1).reciprocal())
            self.optimizer.launch_update(clip_norm)
            update.free_gib = self._measure_free_memory()
        trainer_data.look_ahead(self._train_batches, update.batches, self._packed_ahead)
        if not update.queues_adam:
            return super().clip_grad_norm(clip_norm)
        try:
            return self.optimizer.finish_update()
        finally:
            self._receive_logs(update)

    def _set_seed(self) -> None:
        if self.tpu:
            return super()._set_seed()
        # The same seeds as stock's, without saving the generators' states or seeding absent kinds of device.
        seed = self.cfg.common.seed + self.get_num_updates()
        torch.default_generator.manual_seed(seed)
        if self.cuda:
            torch.cuda.manual_seed(seed)

    def _prepare_sample(self, sample: Any, is_dummy: bool = False) -> tuple[Any, bool]:
        if sample is None or len(sample) == 0:  # stock comes back here with its dummy batch
            return super()._prepare_sample(sample, is_dummy)
        if isinstance(sample, dict) and self._update is None:
            if self.task.valid_step.__module__ in _PLAIN_VALIDATION:
                sample = self._packed(sample)
        elif isinstance(sample, dict):
            if PACKED_BATCH not in sample or self._step is None or self.get_num_updates() % _RECHECK_UPDATES == 0:
                self._step = self._lone_step()
            if self._step is not None and PACKED_BATCH in (sample := self._packed(sample)):
                self._announce(self._step)
                if isinstance(self._dummy_batch, str):
                    self._dummy_batch = sample
                return sample, False  # the step reads only the packed batch, so the tensors stay here
        self._announce(None)
        return super()._prepare_sample(sample, is_dummy)

    def _lone_step(self) -> TrainingStep | None:
        """The fused step, if no code of the user's stands between it and a training batch."""
        alone = _inherits(self.task, FairseqTask, "train_step") and _has_fused_forward(self._criterion)
        return self._any_step() if alone else None

    def _packed(self, sample: dict[str, Any]) -> dict[str, Any]:
        if PACKED_BATCH not in sample and _has_fused_forward(self._criterion):
            sample = dict(sample)
            self._criterion.pack(self.model, sample)
        return sample

    def _packed_ahead(self, sample: Any) -> Any:
        # The criterion examines the model when the batch runs, and copes if the step has ceased to apply by then.
        if self._step is None or not isinstance(sample, dict) or not sample:
            return sample
        batch = self._criterion._packed(self.model, sample)
        return sample if batch is None else {**sample, PACKED_BATCH: batch}

    def _announce(self, step: TrainingStep | None) -> None:
        """A batch is about to run, through `step` if that is given."""
        update, ranks = self._update, self._data_parallel
        if ranks is not None:
            ranks.heartbeat(None)
        if update is None:
            return
        update.batches_left -= 1
        if ranks is not None and update.batches_left == 0:
            if step is not None:
                ranks.overlap_with_step(step)
            elif _inherits(self.task, FairseqTask, "train_step") and self._any_step() is None:
                ranks.overlap_with_autograd()

    def _any_step(self) -> TrainingStep | None:
        """The fused step that the criterion may run, any number of times and unseen by autograd's hooks."""
        return self._criterion.training_step(self.model) if isinstance(self._criterion, FusedCriterion) else None

    def _sync_stats(self) -> bool:
        update = self._update
        return self._data_parallel is not None or (update is not None and update.queues_adam) or super()._sync_stats()

    def _aggregate_logging_outputs(self, logging_outputs: list[Log], *extras: Any, ignore: bool = False) -> Any:
        update, ranks = self._update, self._data_parallel
        if update is not None and ranks is None and self.data_parallel_world_size == 1:
            if scalar_keys(logging_outputs) is None:
                return logging_outputs, extras
            self._send_logs(update, logging_outputs, extras, group=None)
            return update.logs, extras
        if update is not None and ranks is not None:
            ranks.finish()
            if (keys := self._summable_keys(logging_outputs)) is not None:
                log = {key: 0 if ignore else sum_over_batches(logging_outputs, key) for key in keys}
                self._send_logs(update, [log] if keys else [], extras, self.data_parallel_process_group)
                if update.queues_adam:  # `clip_grad_norm` divides by the true sample size, on the device
                    return update.logs, (1.0, *extras[1:])
                if self.cuda:
                    torch.cuda.current_stream().synchronize()
                return update.logs, self._receive_logs(update)
        elif ranks is not None and scalar_keys(logging_outputs) and self._logs_add_up():
            # Stock sums tensors and numbers apart, and a rank off the fused step has tensors where others have numbers.
            logging_outputs = [{key: float(value) for key, value in log.items()} for log in logging_outputs]
        return super()._aggregate_logging_outputs(logging_outputs, *extras, ignore=ignore)

    def _logs_add_up(self) -> bool:
        return type(self.task).logging_outputs_can_be_summed(self._criterion)

    def _summable_keys(self, logs: list[Log]) -> list[str] | None:
        if not self._logs_add_up():
            return None
        if logs:  # a rank that ran out of memory has none, and must still send as many numbers as the others
            self._log_keys = scalar_keys(logs)
        if self._data_parallel is not None and not self._log_keys_agreed:
            offers: list[Any] = [None] * self.data_parallel_world_size
            torch.distributed.all_gather_object(offers, (bool(logs), self._log_keys), self.data_parallel_process_group)
            offered = [keys for has_logs, keys in offers if has_logs]
            self._log_keys, self._log_keys_agreed = offered[0] if offered else [], bool(offered)
        return self._log_keys

    def _send_logs(self, update: _Update, logs: list[Log], extras: tuple[Any, ...], group: Any) -> None:
        update.logs = [dict(log) for log in logs]
        update.sums = Sums([*extras, *(value for log in logs for value in log.values())], self.device, group)

    def _receive_logs(self, update: _Update) -> list[Any]:
        """Fills in the logs that stock holds, and returns the sample size, out-of-memory count and training time."""
        if update.sums is None:
            return []
        numbers = update.sums.numbers()
        extras = numbers[: len(numbers) - sum(map(len, update.logs))]
        update.sample_size = extras[0]
        if self._data_parallel is not None:
            self._cumulative_training_time = extras[2] / self.data_parallel_world_size
        # Meters take numbers far faster than tensors. Other people's code may count on tensors, as may a division by 0.
        known = _has_fused_forward(self._criterion) and all(
            owner.reduce_metrics.__module__.startswith(("fairseq.", "lsaccel."))
            for owner in (self.task, self._criterion)
        )
        values = iter((numbers if known and update.sample_size else update.sums.as_in_stock())[len(extras) :])
        for log in update.logs:
            log.update({key: next(values) for key in log})
        return extras

    def _check_grad_norms(self, grad_norm: Any) -> None:
        # Nothing can touch the gradients between our reduction and their norm, and checking would wait for Adam.
        if self._data_parallel is None:
            super()._check_grad_norms(grad_norm)

    def _reduce_and_log_stats(self, logging_outputs: Any, sample_size: Any, grad_norm: Any = None) -> Any:
        update = self._update
        if update is not None:
            if self._data_parallel is None and self.data_parallel_world_size == 1:
                self._cumulative_training_time = None
            free_gib = update.free_gib if update.queues_adam else self._measure_free_memory()
            if free_gib is not None:
                metrics.log_scalar("gb_free", free_gib, weight=0, priority=1500, round=1)
            if update.sample_size is not None:
                sample_size = update.sample_size
            if update.queues_adam:
                self._log_norm(float(grad_norm))
                grad_norm = None
        return super()._reduce_and_log_stats(logging_outputs, sample_size, grad_norm)

    def _log_norm(self, norm: float) -> None:
        limit = self.cfg.optimization.clip_norm
        metrics.log_speed("ups", 1.0, round=2, priority=100)
        metrics.log_scalar("gnorm", norm, round=3, priority=400)
        if limit > 0:
            metrics.log_scalar("clip", 100.0 * (norm > limit), round=1, priority=500)

    def _measure_free_memory(self) -> float | None:
        """Stock's `gb_free`, less what the graphs' pools hold."""
        if self._total_gib is None:
            return None
        allocated = torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]
        torch.cuda.reset_peak_memory_stats()
        used = allocated["peak"]
        if (step := self._step or self._any_step()) is not None:
            captured = step.capture_seconds != self._capture_seconds  # then the peak includes the pools
            self._capture_seconds = step.capture_seconds
            used = max(used, allocated["current" if captured else "peak"] + step.graph_memory())
        return self._total_gib - used / _GIB


def _already_queued(*args: Any, **kwargs: Any) -> None:
    """Takes the place of the task's `optimizer_step`, which would run Adam a second time."""


def _inherits(instance: Any, base: type, method: str) -> bool:
    return getattr(getattr(instance, method), "__func__", None) is getattr(base, method)


def _has_fused_forward(criterion: Any) -> bool:
    return _inherits(criterion, FusedCriterion, "forward") and not has_own_hooks(criterion)


@contextlib.contextmanager
def _setting(settings: list[tuple[Any, dict[str, Any]]]) -> Iterator[None]:
    """Gives each owner its attributes for the length of a `with` block."""
    undo = []
    for owner, attributes in settings:
        state = vars(owner)
        undo += [(state, name, state.get(name, _ABSENT)) for name in attributes]
        state.update(attributes)
    try:
        yield
    finally:
        for state, name, value in undo:
            if value is _ABSENT:
                del state[name]
            else:
                state[name] = value
