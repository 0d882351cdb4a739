"""Run-time repairs that let fairseq 0.12 work on current Python, torch and NumPy. No file of fairseq's is changed."""

from __future__ import annotations

import sys

from lsaccel_startup.fairseq_repairs import interpreter, log_stream
from lsaccel_startup.fairseq_repairs.weight_copies import WEIGHT_COPIES, strip_weight_copies

__all__ = ["WEIGHT_COPIES", "strip_weight_copies"]


def before_scripts() -> None:
    """fairseq-hydra-train imports hydra ahead of fairseq."""
    interpreter.allow_dataclass_defaults()
    interpreter.restore_find_module()


def before_import() -> None:
    before_scripts()
    log_stream.note_state_before_import()


def before_train_script() -> None:
    log_stream.drop_stray_handlers()


def after_import() -> None:
    fairseq = sys.modules["fairseq"]
    log_stream.note_stray_handlers()
    if getattr(fairseq, "_lsaccel_repaired", False):
        return
    vars(fairseq)["_lsaccel_repaired"] = True

    from lsaccel_startup.fairseq_repairs import (
        checkpoints,
        hydra_train,
        layers_to_keep,
        numpy2,
        replace_unk,
        tasks,
        trainer,
        user_dir,
        weight_copies,
    )

    for area in (
        checkpoints,
        hydra_train,
        layers_to_keep,
        numpy2,
        replace_unk,
        tasks,
        trainer,
        user_dir,
        weight_copies,
    ):
        area.repair()
