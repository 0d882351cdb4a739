"""Measure training, generation and kernel times, against stock fairseq and PyTorch at their best.

Each prints Markdown tables, and writes JSON and a plot. Without a GPU the sizes are small and the figures the CPU's.

examples:
  lsaccel bench train --models 6e6d --max-tokens 512,4096 --systems stock,lsaccel
  lsaccel bench train --data corpus -s en -t de --repeat 32
  lsaccel bench train --framework hf --models opus-mt --tasks translation
  lsaccel bench generate --data multi30k-bin
  lsaccel bench kernels --groups dropout,softmax
  lsaccel bench gla --kinds op,decoding --lengths 128,4096
  lsaccel bench report bench-train.json bench-kernels.json --plot speed.png
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Protocol

from lsaccel.bench.harness.running import Plan, count_failures, run_cells
from lsaccel.bench.harness.workers import WorkerPool
from lsaccel.bench.report import results as files
from lsaccel.bench.report.tables import render
from lsaccel.cli.bench import generate, gla, kernels, report, train
from lsaccel.errors import UserError
from lsaccel.text.progress import remark


class Benchmark(Protocol):
    """A module of this package."""

    SUMMARY: str

    def add_arguments(self, parser: argparse.ArgumentParser) -> None: ...

    def check_arguments(self, args: argparse.Namespace) -> None:
        """Refuses whatever can be refused before PyTorch has started."""

    def plan(self, args: argparse.Namespace, gpus: int, scratch: Path) -> Plan: ...


_BENCHMARKS: dict[str, Benchmark] = {"train": train, "kernels": kernels, "generate": generate, "gla": gla}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, benchmark in _BENCHMARKS.items():
        benchmark.add_arguments(own := command(name, benchmark.SUMMARY))
        own.add_argument("--output", type=Path, metavar="FILE.json", help="the plot goes beside it, as FILE.png")
    report.add_arguments(command("report", report.SUMMARY))


def run(args: argparse.Namespace) -> int:
    if args.benchmark == "report":
        return report.run(args)
    output = files.free_path(args.output, f"bench-{args.benchmark}")
    command = shlex.join(["lsaccel", "bench", *itertools.dropwhile(lambda word: word != args.benchmark, sys.argv)])
    measure = train.for_framework(args).measure if getattr(args, "framework", None) == "neurst" else _measure
    results = measure(args, command, output)
    print(render(results), end="")
    remark(f"wrote {output}")
    if importlib.util.find_spec("matplotlib") is None:
        remark(f"for a plot, install matplotlib and run: lsaccel bench report {output} --plot IMAGE.png")
    elif importlib.import_module("lsaccel.bench.report.plot").draw(results, output.with_suffix(".png")):
        remark(f"wrote {output.with_suffix('.png')}")
    if failures := count_failures(results):
        raise UserError(f"{failures} of the cells failed; their errors are above, and in {output}")
    return 0


def _measure(args: argparse.Namespace, command: str, output: Path) -> files.Results:
    benchmark = _BENCHMARKS[args.benchmark]
    benchmark.check_arguments(args)
    with tempfile.TemporaryDirectory(prefix="lsaccel-bench-") as scratch:
        pool = WorkerPool(Path(scratch), remark)
        machine = pool.describe_machine()
        if not machine["gpus"]:
            remark("there is no GPU, so these will be CPU figures")
        return run_cells(pool, machine, benchmark.plan(args, machine["gpus"], Path(scratch)), command, output)
