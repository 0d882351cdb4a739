"""`lsaccel bench report`."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.report import results as files
from lsaccel.bench.report.tables import fill_page, render
from lsaccel.errors import UserError

SUMMARY = "merge results files, print their tables and draw the headline plot"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE.json", help="a later cell replaces an earlier one")
    add("--output", type=Path, metavar="FILE.json", help="write the merged results")
    add("--plot", type=Path, metavar="IMAGE", help="draw the speeds and the BLEU curves, as .png, .svg or .pdf")
    add("--fill", type=Path, nargs="+", default=[], metavar="PAGE.md", help="write these pages' marked tables anew")


def run(args: argparse.Namespace) -> int:
    results = files.merge([files.load(path) for path in args.files])
    if args.plot is not None and args.plot.suffix not in (".png", ".svg", ".pdf"):
        raise UserError(f"--plot must end in .png, .svg or .pdf, and {args.plot} does not")
    pages = {path: fill_page(path.read_text(encoding="utf-8"), results) for path in args.fill}
    if args.output is not None:
        files.save(results, files.free_path(args.output, ""))
    if args.plot is not None and not draw(results, args.plot):
        raise UserError("there is no cell of fairseq's training to plot")
    for path, text in pages.items():
        files.write_whole(path, text)
    print(render(results), end="")
    return 0


def draw(results: files.Results, path: Path) -> bool:
    from lsaccel.bench.report import plot  # it needs matplotlib

    return plot.draw(results, path)
