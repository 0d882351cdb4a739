"""`lsaccel bench kernels`."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.harness.running import Plan
from lsaccel.bench.kernels.grid import GROUPS, kernel_cells
from lsaccel.bench.training.workload import DTYPES
from lsaccel.cli.bench.common import add_compile, compile_mode, names_from, require
from lsaccel.cli.values import positive_integer

SUMMARY = "each kernel's time and bandwidth, beside PyTorch eager and compiled"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--groups", type=names_from(GROUPS), default=GROUPS, help=f"of {','.join(GROUPS)} (default: all)")
    add("--precision", type=names_from(DTYPES), help="of fp16,bf16,fp32 (default: fp16, and fp32 for some)")
    add("--repeats", type=positive_integer, default=7, metavar="N", help="timed replays (default: 7)")
    add_compile(parser)


def check_arguments(args: argparse.Namespace) -> None:
    require("torch")


def plan(args: argparse.Namespace, gpus: int, scratch: Path) -> Plan:
    cells = kernel_cells(args.groups, args.precision, small=not gpus)
    return Plan([cell._replace(compile_mode=compile_mode(args, gpus), repeats=args.repeats) for cell in cells])
