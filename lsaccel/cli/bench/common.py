"""Flags and checks that several benchmarks share."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

from lsaccel.bench.training.workload import COMPILE_MODES
from lsaccel.errors import UserError

Value = TypeVar("Value")


def list_of(convert: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    return lambda text: list(dict.fromkeys(convert(word.strip()) for word in text.split(",")))


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def checked(word: str) -> str:
        if word not in known:
            raise argparse.ArgumentTypeError(f"expected some of {','.join(known)}, not {word!r}")
        return word

    return list_of(checked)


def add_compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile",
        choices=COMPILE_MODES,
        help="torch.compile for PyTorch: for each shape, for all at once, or not (default: static; off on a CPU)",
    )


def compile_mode(args: argparse.Namespace, gpus: int) -> str:
    return args.compile or ("static" if gpus else "off")


def require(*packages: str) -> None:
    """Raises as importing them would, without the seconds that this takes."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)


def refuse_flags(args: argparse.Namespace, names: Iterable[str]) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} does not apply to --framework {args.framework}")
