"""`lsaccel bench report`."""

from __future__ import annotations

import argparse
import importlib.util
from pathlib import Path

from lsaccel.bench.report import results as files
from lsaccel.bench.report.tables import render
from lsaccel.errors import UserError

SUMMARY = "merge results files, print their tables and draw the headline plot"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE.json", help="a later cell replaces an earlier one")
    add("--output", type=Path, metavar="FILE.json", help="write the merged results")
    add("--plot", type=Path, metavar="IMAGE", help="draw the fullest workload, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    results = files.merge([files.load(path) for path in args.files])
    if args.plot is not None:
        if args.plot.suffix not in (".png", ".svg", ".pdf"):
            raise UserError(f"--plot must end in .png, .svg or .pdf, and {args.plot} does not")
        if importlib.util.find_spec("matplotlib") is None:
            raise UserError("--plot needs matplotlib. Install it with: uv pip install matplotlib")
    if args.output is not None:
        files.save(results, files.free_path(args.output, ""))
    if args.plot is not None and not importlib.import_module("lsaccel.bench.report.plot").draw(
        results, args.plot, True
    ):
        raise UserError("there is no finished fairseq or kernel cell to plot")
    print(render(results), end="")
    return 0
