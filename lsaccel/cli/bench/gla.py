"""`lsaccel bench gla`."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.harness.running import Plan
from lsaccel.bench.linear_attention.cells import KINDS, LENGTHS, length_cells
from lsaccel.bench.training.workload import DTYPES
from lsaccel.cli.bench.common import names_from, require

SUMMARY = "gated linear attention beside softmax attention, and the length from which it wins"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, lengths = parser.add_argument, list(map(str, LENGTHS))
    add("--kinds", type=names_from(KINDS), default=KINDS, help=f"of {','.join(KINDS)} (default: all)")
    add("--lengths", type=names_from(lengths), metavar="N,N", help="powers of two from 32 to 16384 (default: all)")
    add("--precision", choices=DTYPES, help="(default: bf16; fp32 on a CPU)")


def check_arguments(args: argparse.Namespace) -> None:
    require("torch")


def plan(args: argparse.Namespace, gpus: int, scratch: Path) -> Plan:
    precision = args.precision or ("bf16" if gpus else "fp32")
    return Plan(length_cells(args.kinds, list(map(int, args.lengths or ())), precision, small=not gpus))
