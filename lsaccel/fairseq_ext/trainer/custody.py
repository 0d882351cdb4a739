"""Finds the stretches of a run in which only the fused optimizer can change the weights."""

from __future__ import annotations

from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

from fairseq import checkpoint_utils
from fairseq.trainer import Trainer

from lsaccel.engine.changes import is_written_in
from lsaccel.engine.custody import Custody
from lsaccel.fairseq_ext.releases import is_released_train_script
from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer
from lsaccel.fairseq_ext.trainer.shortcuts import ModuleWalks
from lsaccel.fairseq_ext.trainer.update import covers

_LOOP_CALLS = ("validate_and_save", "validate", "should_stop_early", "get_training_stats")
_TASK_METHODS = ("train_step", "optimizer_step", "reduce_metrics")


def custody_for_update(custody: Custody, trainer: Any, caller: FrameType) -> object | None:
    """What `engine.fp8.enabled` takes, for an update that `caller` asks for."""
    while caller.f_back is not None and caller.f_globals.get("__name__", "").startswith("lsaccel."):
        caller = caller.f_back
    return custody.token([caller.f_code], lambda: _is_stock_loop(caller) and _updates_as_stock(trainer))


def _is_stock_loop(frame: FrameType) -> bool:
    script = frame.f_code.co_filename
    codes = (getattr(frame.f_globals.get(name), "__code__", None) for name in _LOOP_CALLS)
    return (
        all(code is not None and code.co_filename == script for code in codes)
        and is_released_train_script(Path(script))
        and is_written_in(checkpoint_utils.save_checkpoint, "fairseq")
    )


def _updates_as_stock(trainer: Any) -> bool:
    # Whatever wraps `train_step` shows as the caller.
    names = [name for name, value in vars(Trainer).items() if isinstance(value, FunctionType) and name != "train_step"]
    methods = [getattr(trainer, name) for name in names] + [getattr(trainer.task, name) for name in _TASK_METHODS]
    methods += [trainer.get_criterion().reduce_metrics, trainer.lr_scheduler.step_update]
    return (
        covers(trainer)
        and isinstance(trainer.optimizer, FusedOptimizer)
        and trainer.quantizer is None
        and trainer.has_fused_forward()
        and ModuleWalks(trainer.get_model()).are_idle()
        and all(is_written_in(method, "fairseq") for method in methods)
    )
