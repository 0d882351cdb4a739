"""`lsaccel bench generate`."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.generation.cells import SYSTEMS, search_cells, whole_run_cells
from lsaccel.bench.harness.running import Plan
from lsaccel.bench.training.workload import DTYPES
from lsaccel.cli.bench.common import list_of, names_from, require
from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError

SUMMARY = "beam search and, with --data, whole epochs and fairseq-generate"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, numbers = parser.add_argument, list_of(positive_integer)
    add("--systems", type=names_from(SYSTEMS), default=SYSTEMS, help="of stock,lsaccel (default: both)")
    add("--precision", type=names_from(DTYPES), help="of fp16,bf16,fp32 (default: fp16; fp32 on a CPU)")
    add("--sentences", type=numbers, metavar="N,N", help="in a timed batch (default: 1,32,400; none with --data)")
    add("--data", type=Path, metavar="DIR", help="a prepared folder with all three splits, to train on and translate")
    add("--epochs", type=positive_integer, metavar="N", help="that lsaccel trains on --data (default: 12)")
    add("--batch-size", type=numbers, metavar="N,N", help="of fairseq-generate on --data (default: 8,128)")


def check_arguments(args: argparse.Namespace) -> None:
    require("torch", "fairseq")
    if args.data is None:
        if args.epochs is not None or args.batch_size is not None:
            raise UserError("--epochs and --batch-size apply only to --data, which is not given")
        return
    if missing := [split for split in ("train", "valid", "test") if not any(args.data.glob(f"{split}.*.idx"))]:
        raise UserError(f"{args.data} has no binarised {missing[0]} split. `lsaccel prepare` makes all three")
    if args.epochs == 1:
        raise UserError("--epochs must be at least 2, since the first is left out")
    if "lsaccel" not in args.systems or len(args.precision or ()) > 1:
        raise UserError("--data needs lsaccel among --systems, to train the model, and takes one --precision")


def plan(args: argparse.Namespace, gpus: int, scratch: Path) -> Plan:
    precisions = args.precision or ["fp16" if gpus else "fp32"]
    sentences = args.sentences or (() if args.data is not None else (1, 32, 400) if gpus else (1, 8))
    cells = search_cells(precisions, sentences, args.systems, small=not gpus)
    if args.data is not None:
        sizes = (args.epochs or 12, args.batch_size or (8, 128))
        cells += whole_run_cells(args.data.resolve(), scratch, precisions[0], *sizes, args.systems, not gpus)
    return Plan(cells)
