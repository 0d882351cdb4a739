"""What the benchmark of linear attention measures. Imports no framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lsaccel.bench.harness.workers import Task

KINDS = ("op", "training", "decoding")
SYSTEMS = {"gla": "GLA", "lsaccel": "lsaccel's attention", "pytorch": "PyTorch's attention"}
LENGTHS, SMALL_LENGTHS = tuple(32 << power for power in range(10)), (32, 128)
GLA_HEADS, ATTENTION_HEAD_SIZE = 4, 64
DECODED_SEQUENCES = 8


class LanguageModel(NamedTuple):
    name: str
    width: int
    layers: int
    vocabulary: int

    @property
    def attention_heads(self) -> int:
        return self.width // ATTENTION_HEAD_SIZE


MODELS = (LanguageModel("20M", 512, 6, 8192), LanguageModel("340M", 1024, 24, 32768))
SMALL_MODEL = LanguageModel("small", 64, 1, 256)


class LengthCell(NamedTuple):
    kind: str
    system: str
    model: LanguageModel  # for the op, only its width counts
    length: int
    tokens: int  # in a batch
    precision: str
    repeats: int = 3

    @property
    def sequences(self) -> int:
        return DECODED_SEQUENCES if self.kind == "decoding" else self.tokens // self.length

    def key(self) -> dict[str, str | int]:
        named = ("kind", "system", "length", "sequences", "precision")
        return {"model": self.model.name, "width": self.model.width, **{name: getattr(self, name) for name in named}}

    def task(self) -> Task:
        return Task(self.kind, f"lsaccel.bench.linear_attention.{self.kind}", self)


def length_cells(kinds: Sequence[str], lengths: Sequence[int] | None, precision: str, small: bool) -> list[LengthCell]:
    """A batch has as many sequences as fit in 16,384 tokens; a small one has fewer."""
    models, usual = ((SMALL_MODEL,), SMALL_LENGTHS) if small else (MODELS, LENGTHS)
    return [
        LengthCell(kind, system, model, length, max(usual[-1], length), precision)
        for kind in kinds
        for model in (models[-1:] if kind == "op" else models)
        for system in SYSTEMS
        for length in sorted(lengths or usual)
    ]
