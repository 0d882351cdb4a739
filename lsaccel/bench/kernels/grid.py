"""The lines of the kernel tables, and of linear attention's. Imports no framework."""

from __future__ import annotations

from typing import NamedTuple

from lsaccel.bench.harness.workers import Task

_SOFTMAX = [(256, 32), (128, 64), (85, 96), (68, 128), (64, 160), (45, 192), (42, 224), (32, 256), (28, 288), (25, 320)]
_ATTENTION = [(140, 28), (526, 28), (128, 64), (64, 256), (32, 1024), (8, 4096), (2, 16384)]
_ROWS = (392, 3904, 14720)  # the mean batches of news text at --max-tokens 512, 4,096 and 15,000
# Each group's sizes on a CPU, and on a GPU. Those of dropout and softmax are the grids that LightSeq published.
GROUPS: dict[str, tuple[tuple[int, ...], list[tuple[int, ...]]]] = {
    "dropout": ((100_000,), [(tenths * 100_000,) for tenths in (1, 5, 10, 20, 50, 100, 200, 500, 1000)]),
    "softmax": ((4, 2, 32, 32), [(batch, 16, length, length) for batch, length in _SOFTMAX]),
    "attention": ((4, 28, 2, 64), [(batch, length, 16, 64) for batch, length in _ATTENTION]),
    "layer-norm": ((56, 128), [(rows, 1024) for rows in _ROWS]),
    "loss": ((56, 512), [(rows, 32768) for rows in _ROWS]),
}
KINDS = ("op", "training", "decoding")
LENGTHS = tuple(32 << power for power in range(10))


class KernelCell(NamedTuple):
    group: str
    sizes: tuple[int, ...]
    precision: str = "fp16"
    compile_mode: str = "off"
    repeats: int = 7

    def task(self) -> Task:
        key = {"group": self.group, "kernel": self.group, "sizes": list(self.sizes), "precision": self.precision}
        return Task("kernels", key, "lsaccel.bench.kernels.times:measure", self)


class LanguageModel(NamedTuple):
    name: str
    width: int
    layers: int
    vocabulary: int
    tokens: int  # in a batch, unless one sequence is longer


LANGUAGE_MODEL, SMALL_MODEL = LanguageModel("340M", 1024, 24, 32768, 16384), LanguageModel("small", 64, 1, 256, 128)


class LengthCell(NamedTuple):
    kind: str
    system: str  # "gla", "lsaccel" for its softmax attention, or for the op alone "pytorch"
    model: LanguageModel
    length: int
    precision: str

    def task(self) -> Task:
        key = {"model": self.model.name, **{name: getattr(self, name) for name in ("kind", "precision", "length")}}
        return Task("gla", key | {"system": self.system}, "lsaccel.bench.kernels.linear_attention:measure", self)
