"""What the generation benchmark measures. Imports no framework."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from lsaccel.bench.harness.workers import Task
from lsaccel.bench.training.workload import Model

SYSTEMS = ("stock", "lsaccel")


class GenerationCell(NamedTuple):
    kind: str  # "search": one batch; "epoch": `fairseq-train`; "command": `fairseq-generate`
    system: str
    model: Model
    precision: str
    size: int  # sentences in a batch, or lsaccel's epochs
    data: Path
    folder: Path | None = None  # for checkpoints

    def task(self) -> Task:
        """The commands translate with the model that lsaccel's epochs have trained, so those run in order."""
        key = {"model": self.model.name, **{name: getattr(self, name) for name in ("kind", "precision", "size")}}
        function = f"lsaccel.bench.generation.worker:measure_{self.kind}"
        return Task("generate", key | {"system": self.system}, function, self, alone=self.kind != "search")
