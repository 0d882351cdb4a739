"""Joins the background writer to fairseq: a save starts it, each update checks on it, and a run ends by waiting."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig, FairseqConfig
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from lsaccel.fairseq_ext.checkpoint.saving.plan import Position, plan_save
from lsaccel.fairseq_ext.checkpoint.saving.snapshot import UnusualTensorError
from lsaccel.fairseq_ext.checkpoint.saving.writer import Writer
from lsaccel.fairseq_ext.classes import overridden

logger = checkpoint_utils.logger

# Set only while a command's `main` runs. Any other caller of `save_checkpoint` finds the files when it returns.
_writer: Writer | None = None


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
    try:
        main(cfg, **options)
    finally:
        _writer = None
        writer.wait()


def wrap_get_num_updates(stock_get: Callable[[Trainer], int]) -> Callable[[Trainer], int]:
    def get_num_updates(trainer: Trainer) -> int:
        if _writer is not None:
            _writer.raise_if_failed()
        return stock_get(trainer)

    return get_num_updates


def after_pending_save(stock_function: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if _writer is not None:
            _writer.wait()
        return stock_function(*args, **kwargs)

    return function


def wrap_save_checkpoint(stock_save: Callable[..., Any]) -> Callable[..., Any]:
    in_foreground = after_pending_save(stock_save)

    def save_checkpoint(cfg: CheckpointConfig, trainer: Trainer, epoch_itr: Any, val_loss: float | None) -> Any:
        if _writer is not None and not cfg.no_save and trainer.should_save_checkpoint_on_current_rank:
            reason = _users_code(stock_save, sys._getframe(1).f_code.co_filename) or _reason_to_keep_stock(cfg, trainer)
            if reason is None:
                try:
                    return _start(_writer, cfg, trainer, epoch_itr, val_loss)
                except UnusualTensorError as error:
                    reason = str(error)
            logger.info("training waits for this checkpoint (%s)", reason)
        return in_foreground(cfg, trainer, epoch_itr, val_loss)

    return save_checkpoint


def _users_code(stock_save: Callable[..., Any], caller: str) -> str | None:
    """Code that takes part in a save must run, and may expect the files to be there when the save returns."""
    if Path(caller).parts[-2:] != ("fairseq_cli", "train.py"):
        return f"{caller} asks for it, not fairseq-train"
    for function in (stock_save, Trainer.save_checkpoint, checkpoint_utils.torch_persistent_save):
        # A wrapper may take its function's name and module, but it keeps its own globals.
        module = getattr(function, "__globals__", {}).get("__name__", "")
        if module.partition(".")[0] not in ("fairseq", "lsaccel_startup"):
            return f"{module or function} has replaced a part of fairseq's saving"
    return None


def _reason_to_keep_stock(cfg: CheckpointConfig, trainer: Trainer) -> str | None:
    distributed = trainer.cfg.distributed_training
    if trainer.is_fsdp or trainer.tpu or distributed.zero_sharding != "none":
        return "its state is sharded or on a TPU"
    if PathManager.path_requires_pathmanager(cfg.save_dir):
        return f"{cfg.save_dir} is not a local folder"
    if hasattr(trainer.task, "post_save") or hasattr(trainer.task, "get_checkpoint_dict"):  # fairseq after 0.12.2
        return "the task takes part in saving"
    return overridden(trainer, ["save_checkpoint"], Trainer)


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

    writer.start(state, plan, report)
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
