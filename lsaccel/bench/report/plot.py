"""The headline pictures: words per second by batch size, and BLEU against training time."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from lsaccel.bench.report.results import Results
from lsaccel.bench.report.tables import TABLES, Curve, Line, curves, lines_of
from lsaccel.bench.training.recipes import UNMODIFIED

_BARS = {
    "stock": ("stock fairseq", "#b9bfc7"),
    "pytorch": ("plain PyTorch, compiled", "#e8a33d"),
    "lsaccel": ("lsaccel", "#1766c2"),
    "lsaccel-fp8": ("lsaccel with FP8", "#0f8a6c"),
}
_GROUP_WIDTH = 0.82


def draw(results: Results, path: Path) -> bool:
    """A panel for the first workload's speeds, and one for the first corpus's BLEU. Returns whether there was any."""
    lines = [line for line in lines_of(results, TABLES["train"]) if line.key["recipe"] == UNMODIFIED]
    lines = [line for line in lines if line.key | {"max_tokens": 0} == lines[0].key | {"max_tokens": 0}]
    runs = list(curves(results["quality"]))
    panels: list[tuple[Any, Any]] = [
        (_draw_speeds, lines),
        (_draw_bleu, [r for r in runs if r.corpus == runs[0].corpus]),
    ]
    if not (panels := [panel for panel in panels if panel[1]]):
        return False
    figure, machine = Figure((6 * len(panels), 4.2), layout="constrained"), results["runs"][0]["machine"]
    for axes, (draw_panel, data) in zip(figure.subplots(1, len(panels), squeeze=False).flat, panels, strict=True):
        draw_panel(axes, data)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.grid(axis="y", color="#e6e8eb")
        axes.set_axisbelow(True)
        axes.tick_params(length=0, which="both")
    figure.supxlabel(machine["device"] if machine["gpus"] else "CPU figures", fontsize=9, color="#59636e")
    figure.savefig(path, dpi=150)
    return True


def _draw_speeds(axes: Any, lines: list[Line]) -> None:
    lines = sorted(lines, key=lambda line: line.key["max_tokens"])
    speeds = {name: [line.row(name).get("words_per_second", 0) for line in lines] for name in (*_BARS, "limit")}
    names = [name for name in _BARS if any(speeds[name])]
    for index, name in enumerate(names):
        width, (label, colour) = _GROUP_WIDTH / len(names), _BARS[name]
        places = [place + (index + 0.5) * width - _GROUP_WIDTH / 2 for place in range(len(lines))]
        axes.bar(places, speeds[name], 0.92 * width, color=colour, label=label)
    if any(speeds["limit"]):
        ends = ([place + side * _GROUP_WIDTH / 2 for place in range(len(lines))] for side in (-1, 1))
        axes.hlines(
            [speed or math.nan for speed in speeds["limit"]],
            *ends,
            "#1f2328",
            "dashed",
            linewidth=1,
            label="the limit in 16 bits",
        )
    pairs = zip(speeds["lsaccel"], speeds["stock"], strict=True)
    gains = [f"\n{own / stock:.1f}× stock" if own and stock else "" for own, stock in pairs]
    axes.set_xticks(
        range(len(lines)), [f"{line.key['max_tokens']:,}{gain}" for line, gain in zip(lines, gains, strict=True)]
    )
    axes.set_xlabel("tokens in a batch")
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    model = "Transformer-big" if lines[0].key["model"] == "6e6d" else lines[0].key["model"]
    axes.set_title(f"Words per second: {model}, {lines[0].key['precision']}", loc="left")
    axes.legend(edgecolor="none", fontsize=9)


def _draw_bleu(axes: Any, runs: list[Curve]) -> None:
    for run, colour in zip(runs, ("#e8a33d", "#0f8a6c", "#1766c2"), strict=False):
        if run.stock_seconds is not None:
            seconds = [each * run.stock_seconds / run.seconds[-1] for each in run.seconds]
            axes.plot(seconds, run.bleu, "--", color="#858d98", label=f"{run.recipe}, at stock's speed")
        axes.plot(run.seconds, run.bleu, "o-", markersize=4, color=colour, label=f"{run.recipe}, lsaccel")
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("seconds of training")
    axes.set_title(f"Test BLEU: {runs[0].corpus}", loc="left")
    axes.legend(edgecolor="none", fontsize=9, loc="lower right", framealpha=0.95)
