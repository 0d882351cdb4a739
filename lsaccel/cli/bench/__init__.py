"""Measure training, generation and kernel times, beside stock fairseq, transformers and PyTorch.

Each prints Markdown tables, and writes JSON and a plot. Without a GPU the sizes are small and the figures the CPU's.

examples:
  lsaccel bench all --budget 600
  lsaccel bench train --models 6e6d --max-tokens 512,4096 --systems stock,lsaccel
  lsaccel bench train --data corpus -s en -t de --repeat 32
  lsaccel bench train --framework hf --models nllb-600m --tasks lora,adafactor
  torchrun --nproc-per-node 8 -m lsaccel bench train --models 6e6d --max-tokens 4096
  lsaccel bench generate --data multi30k-bin
  lsaccel bench kernels --groups dropout,softmax
  lsaccel bench gla --kinds op,decoding --lengths 128,4096
  lsaccel bench report bench-train.json bench-kernels.json --plot speed.png
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import os
import shlex
import sys
import tempfile
import time
from pathlib import Path

from lsaccel.bench.harness import turn
from lsaccel.bench.harness.running import describe_machine, run_tasks
from lsaccel.bench.harness.workers import FAILED, OUT_OF_TIME, WorkerPool
from lsaccel.bench.report import results as files
from lsaccel.bench.report.tables import render
from lsaccel.cli.bench import others, report, train
from lsaccel.cli.bench.common import Benchmark
from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError
from lsaccel.text.progress import remark

_BENCHMARKS: dict[str, Benchmark] = {
    **{"all": others.ALL, "train": train.TRAIN, "generate": others.GENERATE},
    **{"kernels": others.KERNELS, "gla": others.GLA},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, benchmark in _BENCHMARKS.items():
        benchmark.add_arguments(own := command(name, benchmark.summary))
        own.add_argument(
            "--budget", type=positive_integer, metavar="SECONDS", help="leave out what is not done by then"
        )
        own.add_argument("--output", type=Path, metavar="FILE.json", help="the plot goes beside it, as FILE.png")
    report.add_arguments(command("report", report.SUMMARY))


def run(args: argparse.Namespace) -> int:
    if args.benchmark == "report":
        return report.run(args)
    deadline, (rank, ranks) = time.monotonic() + (args.budget or math.inf), turn.launched_ranks()
    words = ["bench", *itertools.dropwhile(lambda word: word != args.benchmark, sys.argv)]
    if ranks > 1 and args.benchmark != "train":
        raise UserError(f"only `lsaccel bench train` runs under torchrun. Start `bench {args.benchmark}` by itself")
    modules = _BENCHMARKS[args.benchmark].check(args)
    output, command = files.free_path(args.output, f"bench-{args.benchmark}"), shlex.join(["lsaccel", *words])
    if (wanted := getattr(args, "distributed_world_size", None) or ranks) != ranks:
        if ranks > 1:
            raise UserError(f"--distributed-world-size is {wanted}, but torchrun has started {ranks} ranks")
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={wanted}",
        ]
        os.execv(sys.executable, [sys.executable, *launcher, "-m", "--", "lsaccel", *words])
    if getattr(args, "framework", None) == "neurst":
        files.save(results := train.measure_with_neurst(args, command), output)
    else:
        with tempfile.TemporaryDirectory(prefix="lsaccel-bench-") as scratch:
            pool = WorkerPool(Path(scratch), modules)
            machine = describe_machine(pool)
            if not machine["gpus"]:
                remark("there is no GPU, so these will be CPU figures")
            tasks = _BENCHMARKS[args.benchmark].plan(args, machine["gpus"], Path(scratch))
            results = run_tasks(pool, machine, tasks, command, output, deadline)
    if rank == 0:
        _show(results, output)
    return 0


def _show(results: files.Results, output: Path) -> None:
    print(render(results), end="")
    remark(f"wrote {output}")
    if importlib.util.find_spec("matplotlib") is None:
        remark(f"for a plot, install matplotlib and run: lsaccel bench report {output} --plot IMAGE.png")
    elif report.draw(results, output.with_suffix(".png")):
        remark(f"wrote {output.with_suffix('.png')}")
    statuses = [row.get("status") for section in files.KEYS for row in results[section]]
    if late := statuses.count(OUT_OF_TIME):
        remark(f"{late} of the cells ran out of time")
    if failures := statuses.count(FAILED):
        raise UserError(f"{failures} of the cells failed; their errors are above, and in {output}")
