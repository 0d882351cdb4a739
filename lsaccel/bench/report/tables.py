"""Results as Markdown, with columns that also line up in a terminal."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lsaccel.bench.report.results import WORKLOAD, Results, Row, by_workload, recipe_of
from lsaccel.bench.training.recipes import RECIPES, UNMODIFIED
from lsaccel.bench.training.workload import ALL_SYSTEMS

_NONE = "-"
GIB = 1 << 30
_MODEL_TITLES = {"base": "Transformer-base", "iwslt": "The IWSLT model", "small": "A small Transformer"}
_KERNEL_COLUMNS = ("lsaccel, µs", "GB/s", "Of a copy", "Eager, µs", "Compiled, µs", "Over eager", "Over compiled")


def render(results: Results) -> str:
    parts = list(dict.fromkeys(describe_machine(run["machine"]) for run in results["runs"]))
    for workload, sizes in by_workload(results["train"]).items():
        parts += [f"### {describe_workload(workload)}", _speeds(sizes), _details(sizes)]
    parts += _recipes(results["train"])
    if results["train"]:
        parts.append("\n".join(f"- {note}" for note in _training_notes(results["train"])))
    for group in dict.fromkeys(row["group"] for row in results["kernels"]):
        rows = [row for row in results["kernels"] if row["group"] == group]
        parts += [f"### Kernels: {group}", _attention(rows) if group == "attention" else _kernels(rows)]
    if results["kernels"]:
        parts.append("\n".join(f"- {note}" for note in _kernel_notes(results["kernels"])))
    if results["generate"]:
        from lsaccel.bench.report.generation import generation_tables

        parts += generation_tables(results["generate"])
    if results["hf"]:
        from lsaccel.bench.training.with_hf import table

        parts += ["### Hugging Face transformers", table.format_table(results["hf"])]
    if results["gla"]:
        from lsaccel.bench.report.linear_attention import linear_attention_tables

        parts += linear_attention_tables(results["gla"])
    if results["neurst"]:
        from lsaccel.bench.training.with_neurst import format_table

        parts += ["### NeurST", format_table(results["neurst"])]
    return "\n\n".join(parts) + "\n"


def describe_machine(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    if not machine["gpus"]:
        return f"These are CPU figures ({machine['device']}), and say nothing about speed on a GPU. {versions}."
    facts = [machine["device"]]
    if machine.get("driver"):
        facts += [f"driver {machine['driver']}", f"up to {machine['max_sm_mhz']} MHz"]
    if machine.get("power_limit_watts"):
        facts.append(f"limited to {machine['power_limit_watts']:.0f} W")
    host = f" Host: {machine['processor']}, {machine['cores']} cores." if "processor" in machine else ""
    return f"{', '.join(facts)}.{host} {versions}."


def describe_workload(workload: Sequence[Any], with_data: bool = True) -> str:
    model, precision, update_freq, vocabulary, world_size, corpus = workload
    facts = [f"Transformer-big {model}" if re.match(r"\d", model) else _MODEL_TITLES.get(model, model), precision]
    facts += [f"--update-freq {update_freq}"] * (update_freq > 1) + [f"{world_size} ranks"] * (world_size > 1)
    return ", ".join(facts + [f"vocabulary of {vocabulary:,}", corpus] * with_data)


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 0) -> str:
    """Columns with nothing in them are left out. The first `text_columns` are aligned left."""
    columns = []
    for index, column in enumerate(zip(header, *rows, strict=True)):
        if set(column[1:]) != {_NONE}:
            width, left = max(map(len, column)), index < text_columns
            cells = [cell.ljust(width) if left else cell.rjust(width) for cell in column]
            columns.append([cells[0], "-" * width if left else "-" * (width - 1) + ":", *cells[1:]])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def shown(value: float | None, pattern: str, unit: float = 1.0) -> str:
    return _NONE if value is None else pattern.format(value / unit)


def ratio(above: float | None, below: float | None, pattern: str = "{:.2f}×") -> str:
    return _NONE if above is None or below is None else pattern.format(above / below)


def _speeds(sizes: dict[int, dict[str, Row]]) -> str:
    lines = []
    for tokens, rows in sizes.items():
        speed: Callable[[str], float | None] = {name: row.get("words_per_second") for name, row in rows.items()}.get
        cells = [
            shown(speed(name), "{:,.0f}") if name not in rows or speed(name) else rows[name]["status"]
            for name in ALL_SYSTEMS
        ]
        ratios = [ratio(speed("lsaccel"), speed(name)) for name in ("stock", "fused-adam", "pytorch")]
        ratios += [ratio(speed("lsaccel"), speed("limit"), "{:.0%}"), ratio(speed("lsaccel-fp8"), speed("lsaccel"))]
        lines.append([f"{tokens:,}", *cells, *ratios, ratio(speed("lsaccel-fp8"), speed("limit-fp8"), "{:.0%}")])
    header = ["--max-tokens", *ALL_SYSTEMS.values(), "Over stock", "Over fused Adam", "Over PyTorch", "Of the limit"]
    header += ["FP8 over 16 bits", "FP8, of its limit"]
    return "Words per second:\n\n" + markdown_table(header, lines)


def _recipes(rows: Sequence[Row]) -> Iterator[str]:
    """A table for each workload and batch size that has a modified recipe."""
    grouped: dict[tuple[Any, ...], dict[tuple[str, str], Row]] = {}
    for row in rows:
        cells = grouped.setdefault((*(row[name] for name in WORKLOAD), row["max_tokens"]), {})
        cells[recipe_of(row), row["system"]] = row
    for (*workload, tokens), cells in grouped.items():
        recipes = dict.fromkeys(recipe for recipe, _ in cells)
        if set(recipes) == {UNMODIFIED}:
            continue
        lines, unmodified = [], cells.get((UNMODIFIED, "lsaccel"), {}).get("words_per_second")
        for recipe in recipes:
            pair = [cells.get((recipe, system), {}) for system in ("stock", "lsaccel")]
            stock, own = (row.get("words_per_second") for row in pair)
            speeds = [
                shown(row.get("words_per_second"), "{:,.0f}") if row.get("status", "ok") == "ok" else row["status"]
                for row in pair
            ]
            peaks = [shown(row.get("peak_bytes"), "{:.1f}", GIB) for row in pair]
            lines.append([RECIPES[recipe].title, *speeds, ratio(own, stock), ratio(own, unmodified, "{:.0%}"), *peaks])
        header = ["Recipe", "Stock", "lsaccel", "Over stock", "Of unmodified", "Peak GiB, stock", "Peak GiB, lsaccel"]
        yield f"### Recipes: {describe_workload(workload)}, --max-tokens {tokens:,}"
        yield "Words per second:\n\n" + markdown_table(header, lines, text_columns=1)


def _details(sizes: dict[int, dict[str, Row]]) -> str:
    lines = []
    for tokens, rows in sizes.items():
        for name in (name for name in ALL_SYSTEMS if name in rows and rows[name]["status"] == "ok"):
            row, card = rows[name], rows[name].get("card") or {}
            lines.append(
                [
                    *(ALL_SYSTEMS[name], f"{tokens:,}", f"{row['ms_per_update']:.2f}", f"{row['spread']:.1%}"),
                    *(shown(row.get("peak_bytes"), "{:.1f}", GIB), shown(row.get("padding"), "{:.1%}")),
                    *(
                        shown(row.get(key), "{:.1f}")
                        for key in ("set_up_seconds", "warm_up_seconds", "capture_seconds")
                    ),
                    *(shown(card.get(key), "{:,.0f}") for key in ("sm_mhz", "watts")),
                    ", ".join(f"{cause} {share:.0%}" for cause, share in card.get("throttled", {}).items()) or _NONE,
                ]
            )
    header = ["System", "--max-tokens", "ms an update", "Spread", "Peak GiB", "Padding"]
    header += ["Compiling, s", "Warm-up, s", "Capture, s", "MHz", "W", "Throttled"]
    return markdown_table(header, lines, text_columns=1) if lines else "No cell finished."


def _training_notes(rows: Sequence[Row]) -> Iterator[str]:
    done = [row for row in rows if row["status"] == "ok"]
    systems = {row["system"] for row in done}
    yield "Words are target tokens without padding. A figure is the repeats' median; spread is their range over it."
    yield (
        "Compiling is a rehearsal with one layer a side, beside the other workers', helped by whatever the caches on "
        "disk held. Warm-up is building the model and the untimed updates, capture included."
    )
    if systems - {"pytorch"}:
        yield "A repeat goes round the same few batches, spread over the epoch's lengths, so no shape is new to anyone."
    if "pytorch" in systems:
        modes = " or ".join(sorted({row["compile"] for row in done if "compile" in row}))
        yield (
            f"Plain PyTorch (torch.compile: {modes}) replays one unpadded shape of the batches' mean size, with no "
            "data loading, loss scaling or gradient norm. That flatters it."
        )
    if "limit" in systems:
        yield f"The limit is the matrix products alone, plus 30 bytes a parameter at {_copy_speeds(done)}."
    if "limit-fp8" in systems:
        yield "FP8's limit has every product in FP8, with its factors already cast."
    if any(row["world_size"] > 1 and row["system"] in ("pytorch", "limit", "limit-fp8") for row in done):
        yield "Plain PyTorch and the limit run on one device, and are credited with perfect scaling."


def _copy_speeds(rows: Sequence[Row]) -> str:
    speeds = [row["bandwidth"] / 1e9 for row in rows if "bandwidth" in row]
    span = dict.fromkeys(f"{speed:,.0f}" for speed in (min(speeds), max(speeds)))
    return f"the measured speed of a large copy, {' to '.join(span)} GB/s"


def _kernel_figures(row: Row, directions: Sequence[str]) -> list[str]:
    if row["status"] != "ok":
        return [row["status"], *[_NONE] * (len(_KERNEL_COLUMNS) - 1)]
    moved, own, eager, compiled = (
        None if row["forward"][key] is None else sum(row[direction][key] for direction in directions)
        for key in ("bytes", "lsaccel_us", "eager_us", "compiled_us")
    )
    assert moved is not None and own is not None
    speed = moved / own * 1e6
    return [
        *(f"{own:,.1f}", f"{speed / 1e9:,.0f}", f"{speed / row['bandwidth']:.0%}"),
        *(shown(eager, "{:,.1f}"), shown(compiled, "{:,.1f}"), ratio(eager, own), ratio(compiled, own)),
    ]


def _names(row: Row, sizes: Sequence[int]) -> list[str]:
    return [row["kernel"], row["precision"], " × ".join(f"{size:,}" for size in sizes)]


def _kernels(rows: Sequence[Row]) -> str:
    lines = [
        [*_names(row, row["sizes"]), direction, *_kernel_figures(row, [direction])]
        for direction in ("forward", "backward")
        for row in rows
        if direction in row or direction == "forward"
    ]
    return markdown_table(["Kernel", "Type", "Shape", "Pass", *_KERNEL_COLUMNS], lines, text_columns=4)


def _attention(rows: Sequence[Row]) -> str:
    lines = []
    for row in rows:
        more = [_NONE] * 4
        if row["status"] == "ok":
            forward, backward = (row[direction]["lsaccel_us"] for direction in ("forward", "backward"))
            more = [f"{forward:,.1f}", f"{row['operations'] / (forward + backward) / 1e6:,.0f}"]
            more += [row["attention_backend"], "yes" if row["handed_over"] else "no"]
        lines.append([*_names(row, row["sizes"][:2]), *_kernel_figures(row, ["forward", "backward"]), *more])
    header = ["Kernel", "Type", "Batch × length", *_KERNEL_COLUMNS, "Forward, µs", "TFLOP/s", "Backend", "Handed over"]
    heads, size = rows[0]["sizes"][2:]
    return (
        f"Forward plus backward from packed QKV, {heads} heads of {size}. Eager is PyTorch's fastest backend for the "
        "shape. Where lsaccel hands a shape over, it runs PyTorch's default backend.\n\n"
    ) + markdown_table(header, lines, text_columns=3)


def _kernel_notes(rows: Sequence[Row]) -> Iterator[str]:
    done = [row for row in rows if row["status"] == "ok"]
    yield "Times are medians, for one call among many on inputs that together outgrow the GPU's cache. Dropout is 0.1."
    if done:
        yield f"GB/s counts each input and output once. It is compared with {_copy_speeds(done)}."
        yield f"torch.compile: {' or '.join(sorted({row['compile'] for row in done}))}."
