"""Joins the background writer to fairseq: a save starts it, each update checks on it, and a run ends by waiting."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig, FairseqConfig
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from lsaccel.fairseq_ext.checkpoint.progress import ranked, training_script
from lsaccel.fairseq_ext.checkpoint.saving.folder_lock import lock_of
from lsaccel.fairseq_ext.checkpoint.saving.plan import Position, plan_save
from lsaccel.fairseq_ext.checkpoint.saving.snapshot import UnusualTensorError
from lsaccel.fairseq_ext.checkpoint.saving.writer import Writer
from lsaccel.fairseq_ext.classes import altered, patched
from lsaccel_startup.fairseq_repairs.patching import replaced

logger = checkpoint_utils.logger

_writer: Writer | None = None  # set only while a command's `main` runs
_loop_saves = False  # whether fairseq's own loop is the caller. Any other finds the files when the save returns


def _forget_writer() -> None:
    global _writer
    _writer = None


os.register_at_fork(after_in_child=_forget_writer)  # a data loader's process has none of the writer's threads


def wrap_call_main(stock_call: Callable[..., Any]) -> Callable[..., Any]:
    def call_main(cfg: FairseqConfig, main: Callable[..., None], **options: Any) -> Any:
        return stock_call(cfg, functools.partial(_run_with_writer, main), **options)

    return call_main


def _run_with_writer(main: Callable[..., None], cfg: FairseqConfig, **options: Any) -> None:
    global _writer
    _writer = writer = Writer()
    with contextlib.ExitStack() as stack:
        script = training_script()
        if script is not None and _is_fairseqs(step := vars(script).get("validate_and_save")):
            stack.enter_context(replaced(script, "validate_and_save", _with_background_saves(step, writer)))
        try:
            main(cfg, **options)
        finally:
            _writer = None
            writer.wait()


def _is_fairseqs(function: Any) -> bool:
    """Under `python -m fairseq_cli.train` the module is called `__main__`, and only its spec has its name."""
    spec = getattr(function, "__globals__", {}).get("__spec__")
    return getattr(spec, "name", None) == "fairseq_cli.train"


def _with_background_saves(validate_and_save: Any, writer: Writer) -> Callable[..., Any]:
    """The loop calls `validate_and_save` after every update."""

    @functools.wraps(validate_and_save)
    def step(*args: Any, **kwargs: Any) -> Any:
        global _loop_saves
        writer.raise_if_failed()
        _loop_saves = True
        try:
            return validate_and_save(*args, **kwargs)
        finally:
            _loop_saves = False

    return step


def after_pending_save(stock_function: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if _writer is not None:
            _writer.wait()
        return stock_function(*args, **kwargs)

    return function


def wrap_save_checkpoint(stock_save: Callable[..., Any]) -> Callable[..., Any]:
    in_foreground = after_pending_save(stock_save)

    def save_checkpoint(cfg: CheckpointConfig, trainer: Trainer, epoch_itr: Any, val_loss: float | None) -> Any:
        val_loss = ranked(cfg, val_loss)
        if _writer is not None and not cfg.no_save and trainer.should_save_checkpoint_on_current_rank:
            reason = _users_code(trainer) or _reason_to_keep_stock(cfg, trainer)
            if reason is None:
                try:
                    return _start(_writer, cfg, trainer, epoch_itr, val_loss)
                except UnusualTensorError as error:
                    reason = str(error)
            logger.info("training waits for this checkpoint (%s)", reason)
        return in_foreground(cfg, trainer, epoch_itr, val_loss)

    return save_checkpoint


def _users_code(trainer: Trainer) -> str | None:
    """Code that takes part in a save must run, and may expect the files to be there when the save returns."""
    if not _loop_saves:
        return "other code than fairseq's training loop asks for it"
    if hasattr(trainer.task, "post_save") or hasattr(trainer.task, "get_checkpoint_dict"):  # fairseq after 0.12.2
        return "the task takes part in saving"
    reason = patched(checkpoint_utils, ["save_checkpoint"])
    return reason or altered(trainer, ["save_checkpoint"], Trainer, kept=["state_dict"])


def _reason_to_keep_stock(cfg: CheckpointConfig, trainer: Trainer) -> str | None:
    distributed = trainer.cfg.distributed_training
    if trainer.is_fsdp or trainer.tpu or distributed.zero_sharding != "none":
        return "its state is sharded or on a TPU"
    if PathManager.path_requires_pathmanager(cfg.save_dir):
        return f"{cfg.save_dir} is not a local folder"
    return None


def _start(writer: Writer, cfg: CheckpointConfig, trainer: Trainer, epoch_itr: Any, score: float | None) -> None:
    called = time.perf_counter()
    writer.wait()  # the plan depends on the files that are there
    started = time.perf_counter()
    best = _update_best(cfg, score)
    position = Position(epoch_itr.epoch, trainer.get_num_updates(), epoch_itr.end_of_epoch(), score, best)
    os.makedirs(cfg.save_dir, exist_ok=True)
    plan = plan_save(cfg, trainer.checkpoint_suffix, position)
    if not plan.paths:
        return
    trainer.consolidate_optimizer()
    state = trainer.state_dict()
    state["extra_state"].update(train_iterator=epoch_itr.state_dict(), val_loss=score)
    if best is not None:
        state["extra_state"]["best"] = best

    def report() -> None:  # in stock's words, which scripts wait for
        logger.info(
            "Saved checkpoint %s (epoch %d @ %d updates, score %s) (writing took %.3f seconds)",
            *(plan.paths[0], position.epoch, position.updates, score, time.perf_counter() - started),
        )

    writer.start(state, plan, report, lock_of(trainer))
    logger.info(
        "Saving checkpoint to %s in the background (snapshot %.3f s, after %.3f s of waiting for the previous save)",
        *(plan.paths[0], time.perf_counter() - started, started - called),
    )


def _update_best(cfg: CheckpointConfig, score: float | None) -> float | None:
    """fairseq keeps the best score so far as an attribute of its `save_checkpoint`, where validation reads it."""
    attributes = vars(checkpoint_utils.save_checkpoint)
    if score is not None:
        attributes["best"] = (max if cfg.maximize_best_checkpoint_metric else min)(score, attributes.get("best", score))
    return attributes.get("best")
