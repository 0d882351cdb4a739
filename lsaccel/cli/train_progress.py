"""What `lsaccel train` shows in place of fairseq's log: a progress bar, each validation, and the learning curves."""

import contextlib
import json
import logging
import shlex
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lsaccel.text.progress import progress_bar

LOG_FILE, CURVES_FILE = "train.log", "curves.png"
_SCORES = {"bleu": "BLEU", "chrf": "chrF"}
_LINE = logging.Formatter("%(asctime)s | %(levelname)s | %(name)s | %(message)s", "%Y-%m-%d %H:%M:%S")
_PLAIN = logging.Formatter()

Statistics = dict[str, float]


def show_progress(cfg: Any) -> None:
    """In the first rank's process: sends the whole log to a file in --save-dir, and its gist to the terminal."""
    folder = Path(cfg.checkpoint.save_dir)
    folder.mkdir(parents=True, exist_ok=True)
    log = logging.FileHandler(folder / LOG_FILE, encoding="utf-8")
    log.setFormatter(_LINE)
    logging.basicConfig(level=min(logging.root.level, logging.INFO), handlers=[log, _Terminal(cfg)], force=True)
    warnings.filterwarnings("ignore", "'pin_memory' argument is set")  # fairseq asks for it without a GPU too


@contextlib.contextmanager
def summing_up(cfg: Any) -> Iterator[None]:
    """In the launcher: draws the curves, after Ctrl-C too. They come from the log, so they span a resumed run."""
    folder = Path(cfg.checkpoint.save_dir)
    try:
        yield
    finally:
        for handler in logging.root.handlers:
            if isinstance(handler, _Terminal):
                handler.close()
        history = _history(folder / LOG_FILE, _first_subset(cfg)) if (folder / LOG_FILE).is_file() else {}
        if any(history.values()):
            _draw_curves(history, _first_subset(cfg), folder / CURVES_FILE)
            print(f"The log is {folder / LOG_FILE}, and the learning curves are in {folder / CURVES_FILE}.")
    if not cfg.checkpoint.no_save:
        pairs = getattr(cfg.task, "lang_pairs", None)
        direction = " -s SOURCE -t TARGET" if pairs else ""
        print(f"To translate: lsaccel translate {shlex.quote(str(folder))}{direction}")


def _first_subset(cfg: Any) -> str:
    """fairseq logs a validation under its subset's name. Without validation that may be "train", which is no such."""
    return "valid" if cfg.dataset.disable_validation else cfg.dataset.valid_subset.split(",")[0]


def _statistics(logger: str, message: str, subset: str) -> Statistics | None:
    """The numbers in fairseq's line about some updates or about a validation."""
    if logger not in ("train_inner", subset) or not message.startswith("{"):
        return None
    found = {}
    for name, value in json.loads(message).items():
        with contextlib.suppress(TypeError, ValueError):
            found[name.removeprefix(f"{logger}_")] = float(value)
    return found if {"num_updates", "loss"} <= found.keys() else None


class _Terminal(logging.Handler):
    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self._total, self._subset = cfg.optimization.max_update, _first_subset(cfg)
        self.bar: tqdm | None = None
        self._has_compiled = False

    def emit(self, record: logging.LogRecord) -> None:
        numbers = _statistics(record.name, record.getMessage(), self._subset)
        if record.name == "lsaccel" and record.getMessage().startswith("compiling "):  # the log names each kernel
            if not self._has_compiled:
                self._say("compiling kernels, which later runs will find in the cache")
            self._has_compiled = True
        elif numbers is None:
            if record.levelno >= logging.WARNING or record.name.startswith("lsaccel"):
                self._say(_PLAIN.format(record))
        elif record.name == self._subset:
            self._say(_validation_summary(numbers, self._total))
        else:
            if self.bar is None:  # the time left is reckoned from here, without the start-up or a resumed run's past
                self.bar = progress_bar("training", "updates", self._total)
                self.bar.n = self.bar.last_print_n = self.bar.initial = int(numbers["num_updates"])
            self.bar.set_postfix_str(f"loss {numbers['loss']:.2f}, {numbers.get('wps', 0):,.0f} words/s", refresh=False)
            self.bar.update(int(numbers["num_updates"]) - self.bar.n)

    def _say(self, message: str) -> None:
        if self.bar is not None:
            self.bar.clear()  # its next update draws it again
        print(message, flush=True)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        super().close()


def _validation_summary(numbers: Statistics, total: int) -> str:
    def scores(suffix: str) -> str:
        return "".join(
            f", {name} {numbers[key + suffix]:.2f}" for key, name in _SCORES.items() if key + suffix in numbers
        )

    pairs = [key.removeprefix("bleu_") for key in numbers if key.startswith("bleu_")]
    update = f"update {numbers['num_updates']:,.0f}" + f" of {total:,}" * bool(total)
    lines = [f"{update}: validation loss {numbers['loss']:.3f}{scores('')}"]
    return "\n".join(lines + [f"  {pair}:{scores(f'_{pair}')[1:]}" for pair in pairs])


def _history(log: Path, subset: str) -> dict[str, list[Statistics]]:
    history: dict[str, list[Statistics]] = {"train_inner": [], subset: []}
    with open(log, encoding="utf-8", errors="replace") as lines:
        for line in lines:
            *_, logger, message = ["", *line.rstrip().split(" | ", 3)]
            if message.endswith("}") and (numbers := _statistics(logger, message, subset)):
                for name, points in history.items():  # a run that went back to a checkpoint replaces what followed it
                    while points and points[-1]["num_updates"] >= numbers["num_updates"] + (name != logger):
                        points.pop()
                history[logger].append(numbers)
    return history


def _draw_curves(history: dict[str, list[Statistics]], subset: str, picture: Path) -> None:
    from matplotlib.figure import Figure

    validations = history[subset]
    panels = {"loss (bits)": [("training", history["train_inner"], "loss"), ("validation", validations, "loss")]}
    for score, title in _SCORES.items():
        if keys := [key for key in (validations[-1] if validations else ()) if key.split("_")[0] == score]:
            panels[title] = [
                (key.partition("_")[2] or ("mean" if keys[1:] else "validation"), validations, key) for key in keys
            ]
    figure = Figure(figsize=(4.5 * len(panels), 3.5), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for label, points, key in curves:
            if known := [(point["num_updates"], point[key]) for point in points if key in point]:
                axes.plot(*zip(*known, strict=True), label=label, marker="." if points is validations else None)
        axes.set(xlabel="updates", ylabel=title)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(picture, dpi=120)
