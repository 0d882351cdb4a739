"""fairseq's trainer for a run in which something is fused."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from fairseq import utils
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from lsaccel.engine.batch.host_copies import send
from lsaccel.engine.checks.snapshot import has_own_hooks
from lsaccel.engine.graphs import capture
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.fairseq_ext import fp8, options, paths
from lsaccel.fairseq_ext.classes import altered, overridden, patched
from lsaccel.fairseq_ext.criterion import PACKED_BATCH, FusedCriterion
from lsaccel.fairseq_ext.trainer import data
from lsaccel.fairseq_ext.trainer.distributed import DataParallel
from lsaccel.fairseq_ext.trainer.dummies import DummyLog, real_batches_counted
from lsaccel.fairseq_ext.trainer.statistics import Log, scalar_keys
from lsaccel.fairseq_ext.trainer.update import Updater, covers

# Their `valid_step` hands the sample to the criterion as it is.
_PLAIN_VALIDATION = tuple(
    f"fairseq.tasks.{name}" for name in ("fairseq_task", "translation", "translation_multi_simple_epoch")
)
_PACKED_FROM = weakref.WeakKeyDictionary[Any, list[object]]()


class FusedTrainer(Trainer):
    """An existing trainer's class is changed to this one; see `setup`.

    `Updater` makes the updates. Stock's `train_step` makes those that it does not cover.
    """

    replaces_wrapper = False
    ranks: DataParallel | None = None
    train_batches: Any = None
    _updater: Updater | None = None
    _in_stock_update = _packs = False

    @property
    def use_distributed_wrapper(self) -> bool:
        return not self.replaces_wrapper and super().use_distributed_wrapper

    def join_ranks(self) -> None:
        group = self.data_parallel_process_group
        self.ranks = DataParallel(self.cfg.distributed_training, self._model, self._criterion, group)

    def get_train_iterator(self, *args: Any, **kwargs: Any) -> Any:
        self.train_batches = data.speed_up(super().get_train_iterator(*args, **kwargs))
        return self.train_batches

    def get_valid_iterator(self, *args: Any, **kwargs: Any) -> Any:
        return data.speed_up(super().get_valid_iterator(*args, **kwargs))

    def train_step(self, samples: list[Any], raise_oom: bool = False) -> Any:
        samples = list(map(_without_stale_packing, samples))
        with self._graphs_as_asked(), self._fp8_as_asked():
            if covers(self):
                self._updater = self._updater or Updater(self)
                return self._updater.update(samples, raise_oom)
            self.model.train()
            self._in_stock_update, self._packs = True, self.whole_step() is not None
            try:
                with real_batches_counted(self.task, samples) as ordered:
                    return super().train_step(ordered, raise_oom)
            finally:
                self._in_stock_update = self._packs = False

    def valid_step(self, sample: Any, raise_oom: bool = False) -> Any:
        with self._graphs_as_asked():
            return super().valid_step(sample, raise_oom)

    def whole_step(self) -> TrainingStep | None:
        """The whole step, if no code of the user's stands between it and a training batch. Logs the path."""
        step: TrainingStep | str = f"{type(self._criterion).__name__} is a criterion with a loss of its own"
        if isinstance(self._criterion, FusedCriterion):
            step = self._criterion.find_step(self.model)
        if isinstance(step, str):
            if "parameter_groups" in vars(self._model):
                paths.stages(self.device, step)
            return None
        paths.whole_step(self.device)
        plain = not altered(self.task, ["train_step"], FairseqTask) and self._prepares_plainly()
        return step if plain and self.has_fused_forward() else None

    def _prepares_plainly(self) -> bool:
        return not (overridden(self, ["_prepare_sample"], FusedTrainer) or patched(Trainer, ["_prepare_sample"]))

    def _validates_plainly(self) -> bool:
        return self.task.valid_step.__module__ in _PLAIN_VALIDATION and not patched(
            type(self.task), ["valid_step"], ["_inference_with_bleu"]
        )

    def has_fused_forward(self) -> bool:
        criterion = self._criterion
        fused = isinstance(criterion, FusedCriterion) and not overridden(criterion, ["forward"], FusedCriterion)
        return fused and not (has_own_hooks(criterion) or criterion._override())

    def packed(self, sample: Any) -> Any:
        """The sample with its packed batch, if the criterion can make one."""
        if not isinstance(sample, dict) or not sample or PACKED_BATCH in sample:
            return sample
        batch = self._criterion.packed(self._model, sample)
        if batch is None:
            return sample
        _PACKED_FROM[batch] = _contents(sample)
        return {**sample, PACKED_BATCH: batch}

    @contextlib.contextmanager
    def _graphs_as_asked(self) -> Iterator[None]:
        if "_graphs_wanted" not in vars(self):
            self._graphs_wanted = options.graphs_wanted(self.cfg)
        with contextlib.nullcontext() if self._graphs_wanted else capture.suspended():
            yield

    def _fp8_as_asked(self) -> contextlib.AbstractContextManager[None]:
        if "_fp8_wanted" not in vars(self):
            self._fp8_wanted = options.fp8_wanted(self.cfg)
        return fp8.updating() if self._fp8_wanted else contextlib.nullcontext()

    def _set_seed(self) -> None:
        if self.tpu or patched(Trainer, ["_set_seed"], kept=["get_num_updates"]):
            return super()._set_seed()
        # The same seeds as stock's, without saving the generators' states or seeding absent kinds of device.
        seed = self.cfg.common.seed + self.get_num_updates()
        torch.default_generator.manual_seed(seed)
        if self.cuda:
            torch.cuda.manual_seed(seed)

    def _prepare_sample(self, sample: Any, is_dummy: bool = False) -> tuple[Any, bool]:
        if self.ranks is not None:
            self.ranks.heartbeat(None)
        # Packing reads the ids, so it comes before they move to the GPU.
        packs = self._packs
        if not torch.is_grad_enabled() and self._validates_plainly():
            packs = self.has_fused_forward() and self._criterion.training_step(self.model) is not None
        if packs and self._prepares_plainly():
            sample = self.packed(sample)
        if self.cuda and isinstance(sample, dict) and not self.pipeline_model_parallel and self._prepares_plainly():
            sample = utils.apply_to_sample(self._send_ids, sample)
        return super()._prepare_sample(sample, is_dummy)

    def _send_ids(self, tensor: torch.Tensor) -> torch.Tensor:
        """Stages read their ids on the host, and would otherwise wait for the GPU at every call of the model."""
        holds_ids = tensor.is_cpu and tensor.dim() == 2 and not tensor.is_floating_point()
        return send(tensor, self.device) if holds_ids else tensor

    def _aggregate_logging_outputs(self, logging_outputs: list[Log], *extras: Any, ignore: bool = False) -> Any:
        # If memory ran out in every real batch, a dummy's log must still give the keys that the ranks sum.
        real = [log for log in logging_outputs if not isinstance(log, DummyLog)]
        logging_outputs, ignore = real or logging_outputs, ignore or not real
        if self.ranks is not None and self._in_stock_update:  # its last backward pass is over
            self.ranks.finish()
        if self.ranks is not None and scalar_keys(logging_outputs) and self.logs_add_up():
            # Stock sums tensors and numbers apart, and a rank off the whole step has tensors where others have numbers.
            logging_outputs = [{key: float(value) for key, value in log.items()} for log in logging_outputs]
        return super()._aggregate_logging_outputs(logging_outputs, *extras, ignore=ignore)

    def logs_add_up(self) -> bool:
        return type(self.task).logging_outputs_can_be_summed(self._criterion)


def _without_stale_packing(sample: Any) -> Any:
    """A batch is packed an update ahead, and the user's loop or trainer may have changed it since."""
    if not isinstance(sample, dict) or PACKED_BATCH not in sample:
        return sample
    if _PACKED_FROM.get(sample[PACKED_BATCH]) == _contents(sample):
        return sample
    return {key: value for key, value in sample.items() if key != PACKED_BATCH}


def _contents(sample: dict[str, Any]) -> list[object]:
    """Equal for samples that pack alike. Anything but ids on the host equals nothing."""
    return [
        (name, value.shape, value.numpy().tobytes())
        if isinstance(value, torch.Tensor) and value.is_cpu and value.dtype == torch.int64
        else object()
        for name, value in (*sample.get("net_input", {}).items(), ("target", sample.get("target")))
    ]
