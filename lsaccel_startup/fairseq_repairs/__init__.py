"""Run-time repairs that let fairseq 0.12 work on current Python, torch and NumPy. No file of fairseq's is changed."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from lsaccel_startup.fairseq_repairs import interpreter, log_stream
from lsaccel_startup.fairseq_repairs.patching import replaced
from lsaccel_startup.fairseq_repairs.weight_copies import WEIGHT_COPIES, strip_weight_copies

__all__ = ["WEIGHT_COPIES", "strip_weight_copies"]

# The modules of this package whose `repair()` runs once fairseq has been imported.
_AFTER_IMPORT = (
    "byte_pieces",
    "checkpoints",
    "data_folders",
    "hydra_train",
    "layers_to_keep",
    "ngram_blocking",
    "numpy2",
    "replace_unk",
    "tasks",
    "trainer",
    "user_dir",
    "weight_copies",
)


@contextmanager
def importing_fairseq() -> Iterator[None]:
    interpreter.repair()
    log_stream.note_state_before_import()
    with interpreter.naming_supported_versions():
        yield
    log_stream.note_stray_handlers()
    fairseq = vars(sys.modules["fairseq"])
    if not fairseq.get("_lsaccel_repaired"):
        fairseq["_lsaccel_repaired"] = True
        for area in _AFTER_IMPORT:
            _apply(area)


@contextmanager
def importing_dataclass_utils() -> Iterator[None]:
    yield
    interpreter.recognise_optional_fields(sys.modules["fairseq.dataclass.utils"])


@contextmanager
def importing_model_utils() -> Iterator[None]:
    """``torch.jit.script`` warns in torch 2.14 and is gone in 2.16. The helpers that it decorates here need none."""
    import torch

    with replaced(torch.jit, "script", lambda function: function):
        yield


@contextmanager
def importing_scripts() -> Iterator[None]:
    """fairseq-hydra-train imports hydra ahead of fairseq."""
    interpreter.repair()
    yield


@contextmanager
def importing_train_script() -> Iterator[None]:
    log_stream.drop_stray_handlers()
    yield


def _apply(area: str) -> None:
    try:
        importlib.import_module(f"{__name__}.{area}").repair()
    except (ImportError, AttributeError) as error:
        # A fork may have removed what a repair changes. It imported without lsaccel, so it must import with it.
        warnings.warn(f"lsaccel left out its {area!r} repair, as this fairseq differs from 0.12: {error}", stacklevel=1)
