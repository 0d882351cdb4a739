"""The flags of `lsaccel bench train`. A module for each framework turns them into cells."""

from __future__ import annotations

import argparse
import importlib
import math
from pathlib import Path
from types import ModuleType

from lsaccel.bench.harness.running import Plan
from lsaccel.bench.training import workload
from lsaccel.bench.training.recipes import RECIPES
from lsaccel.bench.training.with_hf import cells as hf
from lsaccel.bench.training.workload import Timing
from lsaccel.cli.bench.common import add_compile, list_of, names_from
from lsaccel.cli.values import positive_integer

SUMMARY = "words per second through a toolkit's trainer, for every combination of the lists"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, numbers = parser.add_argument, list_of(positive_integer)
    add("--framework", choices=("fairseq", "hf", "neurst"), default="fairseq", help="(default: fairseq)")
    add(
        "--systems",
        type=names_from(workload.ALL_SYSTEMS | hf.SYSTEMS),
        help=f"of {','.join(workload.ALL_SYSTEMS)} (default: all but the two in FP8); "
        f"for hf, of {','.join(hf.SYSTEMS)} (default: all but compiled)",
    )
    add("--tasks", type=names_from(hf.SENTENCES), help=f"for hf, of {','.join(hf.SENTENCES)} (default: all)")
    add(
        "--models",
        type=list_of(str),
        help="Transformer-big's depths, or base, iwslt, small (default: 6e6d,12e12d,24e24d; small on a CPU); "
        f"for hf, of {','.join(hf.SHAPES)} (default: all)",
    )
    add("--recipes", type=names_from(RECIPES), help=f"changes to the run, of {','.join(RECIPES)} (default: unmodified)")
    add("--max-tokens", type=numbers, metavar="N,N", help="(default: 512,1024,2048,4096,8192,15000)")
    add(
        "--precision",
        type=names_from(workload.DTYPES),
        help="of fp16,bf16,fp32 (default: fp16; for hf bf16; fp32 on a CPU)",
    )
    add("--update-freq", type=numbers, metavar="N,N", help="batches in an update (default: 1)")
    add("--vocab-size", type=numbers, metavar="N,N", help="(default: a prepared corpus's own, or else 32768)")
    add("--distributed-world-size", type=positive_integer, metavar="N", help="GPUs of this machine (default: 1)")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="a binarised fairseq folder, or one with raw train.LANG files (default: seeded, news-like sentences)",
    )
    add("-s", "--source-lang", metavar="LANG", help="(default: a binarised folder's own, or else en)")
    add("-t", "--target-lang", metavar="LANG", help="(default: a binarised folder's own, or else de)")
    add("--repeat", type=positive_integer, metavar="N", help="copies of raw text, so that it pads like a large corpus")
    add("--seconds", type=_seconds, help="the least length of a timed repeat (default: 1)")
    add("--repeats", type=positive_integer, metavar="N", help="timed repeats of each cell (default: 3)")
    add("--batches", type=positive_integer, metavar="N", help="batches that stand for the epoch (default: 16 a GPU)")
    add(
        "--no-cudnn-attention",
        action="store_true",
        default=None,
        help="run stock only with cuDNN attention off, rather than take the better of off and on",
    )
    add_compile(parser)


def check_arguments(args: argparse.Namespace) -> None:
    for_framework(args).check_arguments(args)


def plan(args: argparse.Namespace, gpus: int, scratch: Path) -> Plan:
    timing = Timing(**{name: getattr(args, name) for name in Timing._fields if getattr(args, name) is not None})
    return for_framework(args).plan(args, gpus, scratch, timing)


def for_framework(args: argparse.Namespace) -> ModuleType:
    """Imported late, since reading a corpus takes NumPy, which `--help` does without."""
    return importlib.import_module(f"lsaccel.cli.bench.train_{args.framework}")


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 600:
        raise argparse.ArgumentTypeError(f"expected a number of seconds from 0 to 600, not {text!r}")
    return seconds
