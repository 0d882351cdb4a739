"""The options that lsaccel adds to fairseq, and the log lines that say what is fused.

They travel in `cfg.lsaccel`, and only when given. Stock ignores them in a checkpoint.
"""

from __future__ import annotations

import argparse
import ast
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from omegaconf import ListConfig

from lsaccel.errors import UserError

logger = logging.getLogger("lsaccel")

PARTS = ("model", "criterion", "optimizer")
OTHER_VOCABULARY, OTHER_VOCABULARY_FLAG = "allow_other_vocabulary", "--allow-other-vocabulary"
_SWITCHES = ("graphs", "fp8", OTHER_VOCABULARY)


def wanted(cfg: Any, part: str) -> bool:
    """Whether `part` is to be replaced when it is asked for by stock's name."""
    return part in _parse_parts(_options(cfg).get("parts", PARTS))


def were_chosen(cfg: Any) -> bool:
    """Whether the user named the parts."""
    return "parts" in _options(cfg)


def graphs_wanted(cfg: Any) -> bool:
    return _options(cfg).get("graphs", True)


def fp8_wanted(cfg: Any) -> bool:
    return _options(cfg).get("fp8", False)


def other_vocabulary_allowed(cfg: Any) -> bool:
    return _options(cfg).get(OTHER_VOCABULARY, False)


def report(part: str, fused: bool, reason: str = "") -> None:
    logger.info("%s: %s%s", part, "fused" if fused else "left as stock", f" ({reason})" if reason else "")


def _options(cfg: Any) -> dict[str, Any]:
    given = getattr(cfg, "lsaccel", None) or {}
    if not hasattr(given, "keys") or set(given.keys()) - {"parts", *_SWITCHES}:
        names = f"lsaccel.parts and lsaccel.graphs, and lsaccel.fp8 and lsaccel.{OTHER_VOCABULARY}"
        raise UserError(f"lsaccel's options are {names}, but got {given}")
    given = dict(given)
    for name in _SWITCHES:
        if not isinstance(given.get(name, True), bool):
            raise UserError(f"lsaccel.{name} must be true or false, not {given[name]!r}")
    return given


def _parse_parts(chosen: Any) -> set[str]:
    names = {
        str(name).strip()
        for name in (chosen if isinstance(chosen, (tuple, list, ListConfig)) else str(chosen).split(","))
    }
    if names != {"none"} and not names <= set(PARTS):
        raise UserError(f"--lsaccel-parts takes 'none' or some of {','.join(PARTS)}, not {chosen!r}")
    return names


def _checked_parts(text: str) -> str:
    try:
        return ",".join(sorted(_parse_parts(text)))
    except UserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    flags = parser._option_string_actions
    trains, infers = "--arch" in flags, "--beam" in flags or "--context-window" in flags
    if OTHER_VOCABULARY_FLAG in flags or not (trains or "--model-overrides" in flags):
        return
    group = parser.add_argument_group("lsaccel", argument_default=argparse.SUPPRESS)
    group.add_argument(
        OTHER_VOCABULARY_FLAG,
        action="store_true",
        help="load a checkpoint that was trained with other dictionaries, languages or SentencePiece model",
    )
    if trains or infers:
        group.add_argument(
            "--lsaccel-parts",
            type=_checked_parts,
            metavar="PARTS",
            help=f"which of {','.join(PARTS)} to replace when they have stock's names, or 'none' (default: all)",
        )
    if trains:
        group.add_argument(
            "--lsaccel-no-graphs", action="store_true", help="launch kernels one by one, with no CUDA graphs"
        )
        group.add_argument(
            "--lsaccel-fp8", action="store_true", help="run large matrix products in FP8; needs --fp16, --bf16 or --amp"
        )


def wrap_parse_args_and_arch(stock_parse: Callable[..., Any]) -> Callable[..., Any]:
    def parse_args_and_arch(parser: argparse.ArgumentParser, input_args: Any = None, *args: Any, **kwargs: Any) -> Any:
        _add_arguments(parser)
        result = stock_parse(parser, input_args, *args, **kwargs)
        parsed = result[0] if isinstance(result, tuple) else result
        # Stock reads `--bf16` as `--bf16 --tpu`. That stays so only where XLA is the one accelerator.
        if getattr(parsed, "bf16", False) and (torch.cuda.is_available() or not importlib.util.find_spec("torch_xla")):
            parsed.tpu = parser.parse_known_args(input_args)[0].tpu
        if getattr(parsed, OTHER_VOCABULARY, False) and hasattr(parsed, "model_overrides"):
            # The overrides are all that fairseq hands to the function that loads models for inference.
            parsed.model_overrides = repr({**ast.literal_eval(parsed.model_overrides), OTHER_VOCABULARY: True})
        return result

    return parse_args_and_arch


def wrap_override_module_args(stock_overrides: Callable[..., Any]) -> Callable[..., Any]:
    def override_module_args(args: argparse.Namespace) -> tuple[list[str], list[str]]:
        overrides, deletes = stock_overrides(args)
        if getattr(args, "lsaccel_parts", None):
            overrides.append(f"+lsaccel.parts='{_checked_parts(args.lsaccel_parts)}'")
        if getattr(args, "lsaccel_no_graphs", False):
            overrides.append("+lsaccel.graphs=false")
        if getattr(args, "lsaccel_fp8", False):
            overrides.append("+lsaccel.fp8=true")
        if getattr(args, OTHER_VOCABULARY, False):
            overrides.append(f"+lsaccel.{OTHER_VOCABULARY}=true")
        return overrides, deletes

    return override_module_args
