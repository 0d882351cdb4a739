"""The two options that lsaccel adds to fairseq, and the log lines that say what is fused.

They travel as `cfg.lsaccel.parts` and `cfg.lsaccel.graphs`, and only when given. Stock ignores them in a checkpoint.
"""

from __future__ import annotations

import argparse
import importlib.util
import logging
from collections.abc import Callable
from typing import Any

import torch
from omegaconf import ListConfig

from lsaccel.errors import UserError

logger = logging.getLogger("lsaccel")

PARTS = ("model", "criterion", "optimizer")


def wanted(cfg: Any, part: str) -> bool:
    """Whether `part` is to be replaced when it is asked for by stock's name."""
    return part in _parse_parts(_options(cfg).get("parts", PARTS))


def were_chosen(cfg: Any) -> bool:
    """Whether the user named the parts."""
    return "parts" in _options(cfg)


def graphs_wanted(cfg: Any) -> bool:
    return _options(cfg).get("graphs", True)


def report(part: str, fused: bool, reason: str = "") -> None:
    logger.info("%s: %s%s", part, "fused" if fused else "left as stock", f" ({reason})" if reason else "")


def _options(cfg: Any) -> dict[str, Any]:
    given = getattr(cfg, "lsaccel", None) or {}
    if not hasattr(given, "keys") or set(given.keys()) - {"parts", "graphs"}:
        raise UserError(f"lsaccel's options are lsaccel.parts and lsaccel.graphs, but got {given}")
    given = dict(given)
    if not isinstance(given.get("graphs", True), bool):
        raise UserError(f"lsaccel.graphs must be true or false, not {given['graphs']!r}")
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
    if "--lsaccel-parts" in flags or not (trains or infers):
        return
    group = parser.add_argument_group("lsaccel", argument_default=argparse.SUPPRESS)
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


def wrap_parse_args_and_arch(stock_parse: Callable[..., Any]) -> Callable[..., Any]:
    def parse_args_and_arch(parser: argparse.ArgumentParser, input_args: Any = None, *args: Any, **kwargs: Any) -> Any:
        _add_arguments(parser)
        result = stock_parse(parser, input_args, *args, **kwargs)
        parsed = result[0] if isinstance(result, tuple) else result
        # Stock reads `--bf16` as `--bf16 --tpu`. That stays so only where XLA is the one accelerator.
        if getattr(parsed, "bf16", False) and (torch.cuda.is_available() or not importlib.util.find_spec("torch_xla")):
            parsed.tpu = parser.parse_known_args(input_args)[0].tpu
        return result

    return parse_args_and_arch


def wrap_override_module_args(stock_overrides: Callable[..., Any]) -> Callable[..., Any]:
    def override_module_args(args: argparse.Namespace) -> tuple[list[str], list[str]]:
        overrides, deletes = stock_overrides(args)
        if getattr(args, "lsaccel_parts", None):
            overrides.append(f"+lsaccel.parts='{_checked_parts(args.lsaccel_parts)}'")
        if getattr(args, "lsaccel_no_graphs", False):
            overrides.append("+lsaccel.graphs=false")
        return overrides, deletes

    return override_module_args
