"""Telling a mistake in fairseq's flags or data from a bug. fairseq raises both as plain exceptions."""

import ast
import importlib.util
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lsaccel.errors import UserError
from lsaccel.languages import closest

_FAIRSEQ = ("fairseq", "fairseq_cli")
_KNOWN_PACKAGES = (*_FAIRSEQ, "lsaccel", "lsaccel_startup", "contextlib")
_STEPS = ("train_step", "valid_step")


def check_flags(cfg: Any) -> None:
    """Refuse values that fairseq accepts and trips over later."""
    if not getattr(cfg.optimizer, "_name", None):
        raise UserError("--optimizer is required, as in --optimizer adam")
    if isinstance(betas := getattr(cfg.optimizer, "adam_betas", None), str) and not _is_pair(betas):
        raise UserError(f"--adam-betas takes two numbers, as in '(0.9,0.98)', not {betas!r}")
    if min(cfg.optimization.update_freq) < 1:
        raise UserError("--update-freq must be at least 1")
    for name in ("dropout", "attention_dropout", "activation_dropout"):
        if not 0 <= (getattr(cfg.model, name, None) or 0) <= 1:
            raise UserError(f"--{name.replace('_', '-')} must be between 0 and 1")
    if getattr(cfg.task, "eval_bleu", False):
        for name in ("eval_bleu_args", "eval_bleu_detok_args"):
            try:
                if not isinstance(json.loads(getattr(cfg.task, name, None) or "{}"), dict):
                    raise ValueError("it must be an object, in braces")
            except ValueError as error:
                raise UserError(f"--{name.replace('_', '-')} is not valid JSON: {error}") from None
    _check_languages(cfg.task)
    # fairseq would log this, and exit with 0.
    if cfg.checkpoint.write_checkpoints_asynchronously and importlib.util.find_spec("iopath") is None:
        raise UserError("--write-checkpoints-asynchronously needs iopath. Install it with: pip install iopath")


def _check_languages(task: object) -> None:
    """fairseq finds files by the exact spelling, and would only say that a dictionary is missing."""
    folder = Path(str(getattr(task, "data", "")).split(os.pathsep)[0])
    prepared = [path.name.split(".")[1] for path in folder.glob("dict.*.txt")]
    for side in ("source", "target"):
        language = getattr(task, f"{side}_lang", None)
        if language and prepared and language not in prepared and (index := closest(language, prepared)) is not None:
            raise UserError(f"{folder} spells {language} as {prepared[index]}. Pass --{side}-lang {prepared[index]}")


def _is_pair(text: str) -> bool:
    try:
        return len(ast.literal_eval(text)) == 2
    except (SyntaxError, TypeError):
        return False
    except ValueError:  # not a literal, but fairseq also evaluates arithmetic
        return "," in text


@contextmanager
def as_user_errors() -> Iterator[None]:
    """Turn fairseq's complaints into `UserError`, and let every other exception pass."""
    try:
        yield
    except Exception as error:
        message = _complaint(error)
        if message is None:
            raise
        raise UserError(message) from error


def _complaint(error: Exception) -> str | None:
    calls = traceback.extract_tb(error.__traceback__)
    # Inside a step, or below the user's own code, the traceback is what shows the fault.
    if any(call.name in _STEPS for call in calls):
        return None
    text = " ".join(str(error).split())
    if type(error).__name__ == "ConfigCompositionException" and (unset := re.search(r"\.(\w+)=null$", text)):
        return f"--{unset[1].replace('_', '-')} is required"
    last = calls[-1]
    if not _is_in(last.filename, _FAIRSEQ) or not all(_is_in(call.filename, _KNOWN_PACKAGES) for call in calls):
        return None
    if last.name == "parse_args_and_arch" and type(error) is RuntimeError and not text:
        return "--arch is required, as in --arch transformer"
    if isinstance(error, KeyError):
        if last.name == "validate":
            return f"validation does not report {text}. Check --best-checkpoint-metric; 'bleu' needs --eval-bleu."
        if "lr_scheduler" in last.filename and last.name == "load_state_dict":
            return "the checkpoint was trained with another --lr-scheduler. Add --reset-lr-scheduler."
    if text.startswith("Could not infer language pair"):
        return "the data folder has no train.SOURCE-TARGET files. Name a folder that `lsaccel prepare` wrote."
    if text.startswith("Dataset not found: valid"):
        return f"{text}. Prepare the data with --validpref, or pass --valid-subset train --disable-validation."
    if text.startswith("Cannot load model parameters") and error.__context__ is not None:
        detail = " ".join(str(error.__context__).split())[:300]
        return f"{text} To start afresh, use another --save-dir. ({detail})"
    is_deliberate = (last.line or "").startswith("raise ") or isinstance(error, AssertionError)
    return text if text and is_deliberate else None


def _is_in(file: str, packages: tuple[str, ...]) -> bool:
    """Cython names a compiled module's source from its package down, so a relative path counts by its first part."""
    modules = (sys.modules[name] for name in packages if name in sys.modules)
    places = (place for module in modules for place in getattr(module, "__path__", [module.__file__]))
    return Path(file).parts[0] in packages or any(map(Path(file).is_relative_to, places))
