"""What decides which checkpoint is the best and when a run stops: kept through NaN, and through a resume.

fairseq keeps the best score, and `--patience`'s count, as attributes of two functions. It saves only the first.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig, FairseqConfig
from fairseq.optim.lr_scheduler.reduce_lr_on_plateau import ReduceLROnPlateauLRSchedule
from fairseq.trainer import Trainer

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint import settings
from lsaccel.fairseq_ext.checkpoint.format import State

logger = logging.getLogger("lsaccel")

RECORD = "lsaccel_progress"  # in a checkpoint's `extra_state`
_PATIENCE = ("best", "num_runs")  # the attributes of `should_stop_early`


def training_script() -> ModuleType | None:
    """The module that holds the training loop: `fairseq_cli.train`, or a copy of it that runs as the program."""
    names = vars(sys.modules["__main__"])
    has_loop = {"train", "validate_and_save", "should_stop_early"} <= names.keys()
    return sys.modules.get(names["train"].__module__ if has_loop else "fairseq_cli.train")


def ranked(cfg: CheckpointConfig, score: Any) -> Any:
    """NaN counts as the worst score. As it is, it compares as neither better nor worse, and would become the best."""
    if score is not None and math.isnan(score):
        return -math.inf if cfg.maximize_best_checkpoint_metric else math.inf
    return score


def wrap_state_dict(stock_state_dict: Callable[[Trainer], State]) -> Callable[[Trainer], State]:
    def state_dict(trainer: Trainer) -> State:
        checkpoint, counts, plateau = stock_state_dict(trainer), _patience(), _plateau(trainer)
        checkpoint["extra_state"][RECORD] = {
            "patience": {name: counts[name] for name in _PATIENCE if name in counts},
            "bad_epochs": 0 if plateau is None else plateau.num_bad_epochs,
        }
        return checkpoint

    return state_dict


def wrap_load_checkpoint(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    def load_checkpoint(cfg: CheckpointConfig, trainer: Trainer, **options: Any) -> Any:
        if "_lsaccel_finished" in vars(trainer):  # the user's code goes back to a checkpoint in the middle of a run
            return stock_load(cfg, trainer, **options)
        if (script := training_script()) is not None:
            _join(script)
        scores = vars(checkpoint_utils.save_checkpoint)
        for attributes in (scores, _patience()):  # an earlier run in this process has left its own
            for name in _PATIENCE:
                attributes.pop(name, None)
        extra_state, batches = stock_load(cfg, trainer, **options)
        best_file = os.path.join(cfg.save_dir, f"checkpoint_best{trainer.checkpoint_suffix}.pt")
        if extra_state is None:
            _refuse_starting_afresh(cfg, best_file)
        if "best" in scores:  # fairseq has restored it, so this continues a run that has been validated
            record, restored = extra_state.get(RECORD, {}), ranked(cfg, scores["best"])
            scores["best"] = _better_of(cfg, restored, settings.peek(best_file))
            if cfg.patience > 0:
                _patience().update(record.get("patience") or {"best": restored, "num_runs": 0})
            if not cfg.reset_lr_scheduler:
                _resume_schedule(cfg, trainer, extra_state, record.get("bad_epochs", 0))
        if not trainer.get_num_updates():
            trainer._previous_training_time = 0  # --stop-time-hours would count the hours of pretraining
        trainer._lsaccel_finished = _reason_to_stop(trainer)
        return extra_state, batches

    return load_checkpoint


@functools.cache
def _join(script: Any) -> None:
    stock_train, stock_should_stop = script.train, script.should_stop_early

    @functools.wraps(stock_train)
    def train(cfg: FairseqConfig, trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        # fairseq asks whether to stop only after an update, so a finished run would make one more.
        if reason := vars(trainer).get("_lsaccel_finished"):
            logger.warning("nothing to train: %s. Raise that limit to go on, or add --reset-optimizer", reason)
            return [None], True
        return stock_train(cfg, trainer, *args, **kwargs)

    @functools.wraps(stock_should_stop)
    def should_stop_early(cfg: FairseqConfig, valid_loss: Any, *args: Any, **kwargs: Any) -> Any:
        return stock_should_stop(cfg, ranked(cfg.checkpoint, valid_loss), *args, **kwargs)

    script.train, script.should_stop_early = train, should_stop_early


def _patience() -> dict[str, Any]:
    script = training_script()
    return {} if script is None else vars(script.should_stop_early)


def _plateau(trainer: Trainer) -> Any:
    schedule = trainer.lr_scheduler
    return schedule.lr_scheduler if isinstance(schedule, ReduceLROnPlateauLRSchedule) else None


def _resume_schedule(cfg: CheckpointConfig, trainer: Trainer, extra_state: State, bad_epochs: int) -> None:
    """fairseq saves at the end of an epoch before it tells the schedule the epoch's score."""
    if (plateau := _plateau(trainer)) is not None:
        plateau.num_bad_epochs, position = bad_epochs, extra_state["train_iterator"]
        if position.get("iterations_in_epoch") == 0 and not cfg.reset_dataloader:
            trainer.lr_step(position["epoch"] - 1, extra_state.get("val_loss"))


def _better_of(cfg: CheckpointConfig, score: float, kept: State | None) -> float:
    """The folder's best checkpoint may be newer than the restored one, or stock's record of it may have become NaN."""
    if kept is None or settings.section(kept, "checkpoint").get("best_checkpoint_metric") != cfg.best_checkpoint_metric:
        return score
    other = ranked(cfg, kept["extra_state"].get("val_loss"))
    return score if other is None else (max if cfg.maximize_best_checkpoint_metric else min)(score, other)


def _refuse_starting_afresh(cfg: CheckpointConfig, best_file: str) -> None:
    """fairseq trains from random weights whenever it finds no checkpoint, even one that was asked for by name."""
    if os.path.basename(cfg.restore_file) != "checkpoint_last.pt":
        raise UserError(f"--restore-file {cfg.restore_file} does not exist. Name a checkpoint, or drop the flag.")
    if not cfg.no_save and os.path.isfile(best_file):
        raise UserError(
            f"There is no last checkpoint to resume from, and a new run would replace {best_file}. "
            f"Use another --save-dir, or continue from it with --restore-file {best_file}."
        )


def _reason_to_stop(trainer: Trainer) -> str | None:
    limits, patience, updates = trainer.cfg.optimization, trainer.cfg.checkpoint.patience, trainer.get_num_updates()
    if 0 < limits.max_update <= updates:
        return f"the checkpoint has {updates} updates, and --max-update is {limits.max_update}"
    if 0 < patience <= _patience().get("num_runs", 0):
        return f"the checkpoint has used up --patience {patience}"
    if 0 < limits.stop_time_hours * 3600 < trainer._previous_training_time:
        return f"the checkpoint has used up --stop-time-hours {limits.stop_time_hours}"
    return None
