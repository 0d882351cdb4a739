"""Telling a mistake in fairseq's flags or data from a bug. fairseq raises both as plain exceptions."""

import ast
import dis
import importlib.util
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType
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
                json.loads(getattr(cfg.task, name, None) or "{}")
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
    calls = list(_calls(error.__traceback__))
    # Inside a step, or below the user's own code, the traceback is what shows the fault.
    if any(call.tb_frame.f_code.co_name in _STEPS for call in calls):
        return None
    text = " ".join(str(error).split())
    if type(error).__name__ == "ConfigCompositionException" and (unset := re.search(r"\.(\w+)=null$", text)):
        return f"--{unset[1].replace('_', '-')} is required"
    packages = [_module(call).partition(".")[0] for call in calls]
    if packages[-1] not in _FAIRSEQ or not set(packages) <= set(_KNOWN_PACKAGES):
        return None
    module, function = _module(calls[-1]), calls[-1].tb_frame.f_code.co_name
    if function == "parse_args_and_arch" and type(error) is RuntimeError and not text:
        return "--arch is required, as in --arch transformer"
    if isinstance(error, KeyError):
        if (module, function) == ("fairseq_cli.train", "validate"):
            return f"validation does not report {text}. Check --best-checkpoint-metric; 'bleu' needs --eval-bleu."
        if module.startswith("fairseq.optim.lr_scheduler") and function == "load_state_dict":
            return "the checkpoint was trained with another --lr-scheduler. Add --reset-lr-scheduler."
    if text.startswith("Could not infer language pair"):
        return "the data folder has no train.SOURCE-TARGET files. Name a folder that `lsaccel prepare` wrote."
    if text.startswith("Dataset not found: valid"):
        return f"{text}. Prepare the data with --validpref, or pass --valid-subset train --disable-validation."
    if text.startswith("Cannot load model parameters") and error.__context__ is not None:
        detail = " ".join(str(error.__context__).split())[:300]
        return f"{text} To start afresh, use another --save-dir. ({detail})"
    return text if text and _is_deliberate(error, calls[-1]) else None


def _calls(call: TracebackType | None) -> Iterator[TracebackType]:
    while call is not None:
        yield call
        call = call.tb_next


def _module(call: TracebackType) -> str:
    return call.tb_frame.f_globals.get("__name__", "")


def _is_deliberate(error: Exception, call: TracebackType) -> bool:
    """Whether a `raise` or an `assert` is the source. fairseq's compiled modules have no bytecode to look at."""
    code = call.tb_frame.f_code.co_code
    return isinstance(error, AssertionError) or (
        0 <= call.tb_lasti < len(code) and code[call.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )
