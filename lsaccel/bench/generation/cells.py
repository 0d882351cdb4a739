"""What the generation benchmark measures. Imports no framework."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lsaccel.bench.harness.workers import Task
from lsaccel.bench.training.workload import VOCABULARY, Model, find_model

SYSTEMS = ("stock", "lsaccel")
BEAM = 5
SOURCE_TOKENS, TARGET_TOKENS = (30, 25), 30
STOCK_EPOCHS = 2  # the first pays for starting up, and stock is too slow for many


class Cell(NamedTuple):
    kind: str  # "search": one batch; "epoch": `fairseq-train`; "command": `fairseq-generate`
    system: str
    model: Model
    precision: str
    size: int  # sentences in a batch, or epochs
    vocabulary: int = VOCABULARY
    data: Path | None = None
    folder: Path | None = None  # for checkpoints

    def key(self) -> dict[str, str | int]:
        named = ("kind", "system", "precision", "size")
        return {"model": self.model.name, **{name: getattr(self, name) for name in named}}

    def task(self) -> Task:
        """A command gets a process of its own, so that it pays for its start and its captures as a user's would."""
        if self.kind == "search":
            return Task(f"{self.system} search", "lsaccel.bench.generation.one_batch", self)
        return Task(" ".join(map(str, self.key().values())), "lsaccel.bench.generation.commands", self)


def search_cells(
    precisions: Sequence[str], sentences: Sequence[int], systems: Sequence[str], small: bool
) -> list[Cell]:
    model, vocabulary = (find_model("small"), 1024) if small else (find_model("6e6d"), VOCABULARY)
    return [
        Cell("search", system, model, precision, size, vocabulary)
        for precision in precisions
        for size in sentences
        for system in systems
    ]


def whole_run_cells(
    data: Path,
    folder: Path,
    precision: str,
    epochs: int,
    batch_sizes: Sequence[int],
    systems: Sequence[str],
    small: bool,
) -> list[Cell]:
    """The commands translate with the model that lsaccel has trained."""
    first = Cell(
        "epoch", "lsaccel", find_model("small" if small else "iwslt"), precision, epochs, data=data, folder=folder
    )
    cells = [first, *[first._replace(system="stock", size=STOCK_EPOCHS)] * ("stock" in systems)]
    return cells + [
        first._replace(kind="command", system=system, size=size) for size in batch_sizes for system in systems
    ]
