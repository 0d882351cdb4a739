"""Pictures of a results file."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import EngFormatter, FuncFormatter

from lsaccel.bench.report.results import Results, Row, by_workload
from lsaccel.bench.report.tables import describe_workload
from lsaccel.bench.training.workload import ALL_SYSTEMS

_COLOURS = {"stock": "#b9bfc7", "fused-adam": "#858d98", "pytorch": "#e8a33d", "lsaccel": "#1766c2"}
_COLOURS["lsaccel-fp8"] = "#0f8a6c"
_INK, _FAINT = "#1f2328", "#59636e"
_LIMITS = {"limit": ("limit: matrix products + Adam", _INK), "limit-fp8": ("limit in FP8", _COLOURS["lsaccel-fp8"])}
_GROUP_WIDTH = 0.82
_DPI = 160

Sizes = dict[int, dict[str, Row]]


def draw(results: Results, path: Path, headline: bool = False) -> bool:
    """A panel for each workload, or for the `headline` only the fullest. Kernels if there is no training.

    Returns whether there was anything to draw.
    """
    machine = results["runs"][0]["machine"]
    device = machine["device"] if machine["gpus"] else "CPU figures"
    workloads = list(by_workload([row for row in results["train"] if row["status"] == "ok"]).items())
    kernels = [row for row in results["kernels"] if row["status"] == "ok"]
    if workloads:
        if headline:
            workloads = [max(workloads, key=lambda workload: sum(map(len, workload[1].values())))]
        figure = Figure((8.4, 4.3 * len(workloads)), layout="constrained")
        for axes, (workload, sizes) in zip(figure.subplots(len(workloads), squeeze=False).flat, workloads, strict=True):
            _draw_speeds(axes, sizes)
            title = f"{describe_workload(workload, with_data=False)}: words per second ({device})"
            axes.set_title(title, loc="left", color=_INK, fontsize=11.5, fontweight="bold", pad=10)
    elif kernels:
        figure = _draw_kernels(kernels, device)
    else:
        return False
    figure.savefig(path, dpi=_DPI)
    return True


def _draw_speeds(axes: Any, sizes: Sizes) -> None:
    speeds = [{name: row["words_per_second"] for name, row in rows.items()} for rows in sizes.values()]
    bars = [name for name in _COLOURS if any(name in group for group in speeds)]
    width = _GROUP_WIDTH / max(len(bars), 1)
    handles = []
    for index, name in enumerate(bars):
        places = [place + (index + 0.5) * width - _GROUP_WIDTH / 2 for place in range(len(speeds))]
        heights = [group.get(name, 0.0) for group in speeds]
        handles.append(axes.bar(places, heights, width * 0.92, color=_COLOURS[name], label=ALL_SYSTEMS[name]))
        if name == "lsaccel":
            gains = [f"{g[name] / g['stock']:.1f}×" if name in g and "stock" in g else "" for g in speeds]
            style = {"color": _COLOURS[name], "fontsize": 11, "fontweight": "bold"}
            outline = [withStroke(linewidth=4, foreground="w")]
            for label in axes.bar_label(handles[-1], gains, padding=2, path_effects=outline, **style):
                if "lsaccel-fp8" in bars:  # its taller bar is on the right
                    label.set(horizontalalignment="right", x=7)
            handles[-1].set_label("lsaccel (× stock)" if any(gains) else name)
    for name, (label, colour) in _LIMITS.items():
        if limited := [place for place, group in enumerate(speeds) if name in group]:
            starts, ends = ([place + side * _GROUP_WIDTH / 2 for place in limited] for side in (-1, 1))
            heights = [speeds[place][name] for place in limited]
            handles.append(axes.hlines(heights, starts, ends, colour, "dashed", linewidth=1.1, label=label))
    axes.set_xticks(range(len(sizes)), [f"{tokens:,}" for tokens in sizes])
    axes.set_xlabel("tokens in a batch (--max-tokens)", color=_FAINT)
    axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    axes.margins(x=0.02, y=0.08)
    axes.set_ylim(bottom=0)
    if len(sizes) > 3 and speeds[0].get("limit", max(speeds[0].values())) < max(speeds[-1].values()) / 2:
        axes.legend(handles=handles[::-1], edgecolor="none", framealpha=1, loc="upper left", labelcolor=_INK)
    else:  # the corner is not free
        place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "ncols": 3}
        axes.legend(handles=handles, frameon=False, labelcolor=_INK, **place)
    _tidy(axes)


def _draw_kernels(rows: list[Row], device: str) -> Figure:
    """Speed-up against bytes moved, forward and backward together."""
    kernels: dict[str, list[Row]] = {}
    for row in rows:
        kernels.setdefault(f"{row['kernel']}, {row['precision']}", []).append(row)
    columns = min(len(kernels), 3)
    lines = math.ceil(len(kernels) / columns)
    figure = Figure((max(3.8 * columns, 6), 2.5 * lines + 0.7), layout="constrained")
    figure.suptitle(f"lsaccel's speed over PyTorch's ({device})", color=_INK, fontweight="bold")
    for index, (title, own) in enumerate(kernels.items()):
        axes, by_length = figure.add_subplot(lines, columns, index + 1), own[0]["group"] in ("attention", "softmax")
        for baseline, colour in (("eager", _COLOURS["lsaccel"]), ("compiled", _COLOURS["pytorch"])):
            points = sorted(
                (
                    _length(row) if by_length else row["sizes"][0],
                    _total(row, f"{baseline}_us") / _total(row, "lsaccel_us"),
                )
                for row in own
                if row["forward"][f"{baseline}_us"] is not None
            )
            if points:
                axes.plot(*zip(*points, strict=True), "o-", markersize=4, color=colour, label=f"over {baseline}")
        axes.axhline(1, color=_INK, linestyle="dashed", linewidth=0.8)
        axes.set_xscale("log")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
        axes.set_xlabel("length" if by_length else "rows" if len(own[0]["sizes"]) > 1 else "elements", color=_FAINT)
        axes.set_title(title, loc="left", color=_INK, fontsize=9.5)
        _tidy(axes)
    figure.axes[0].legend(frameon=False)
    return figure


def _length(row: Row) -> int:
    return row["sizes"][1 if row["group"] == "attention" else -1]


def _total(row: Row, key: str) -> float:
    return sum(row[direction][key] for direction in ("forward", "backward") if direction in row)


def _tidy(axes: Any) -> None:
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_FAINT)
    axes.grid(axis="y", color="#e6e8eb")
    axes.set_axisbelow(True)
    axes.tick_params(length=0, colors=_INK)
