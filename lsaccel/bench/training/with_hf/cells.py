"""What the Hugging Face benchmark measures. Imports no framework."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from lsaccel.bench.training.workload import Timing

SYSTEMS = {"stock": "stock", "compiled": "stock + torch_compile", "lsaccel": "lsaccel", "limit": "limit"}
DEFAULT_SYSTEMS = ("stock", "lsaccel", "limit")
TRANSLATION, SUMMARISATION, GENERATION = "translation", "summarisation", "generation"
SENTENCES = {TRANSLATION: 128, SUMMARISATION: 16, GENERATION: 32}  # in a batch
BEAMS, NEW_TOKENS = 4, 32


class Shape(NamedTuple):
    """A published model's sizes. The weights are random."""

    model_type: str
    vocabulary: int
    width: int
    hidden: int
    heads: int
    layers: int  # on each side
    settings: Mapping[str, str | float]  # of its configuration class

    def small(self) -> Shape:
        """The same family at a size for a CPU."""
        return self._replace(vocabulary=1027, width=32, hidden=64, heads=2, layers=1)


_INNER_DROPOUT = {"attention_dropout": 0.1, "activation_dropout": 0.1}
_NO_LAYER_DROP = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
SHAPES = {
    "opus-mt": Shape("marian", 58101, 512, 2048, 8, 6, {"activation_function": "swish", "scale_embedding": True}),
    "bart-large": Shape("bart", 50265, 1024, 4096, 16, 12, _INNER_DROPOUT),
    "nllb-600m": Shape("m2m_100", 256206, 1024, 4096, 16, 12, _NO_LAYER_DROP),
    "flan-t5-base": Shape("t5", 32128, 768, 2048, 12, 12, {"feed_forward_proj": "gated-gelu"}),
}


class HfCell(NamedTuple):
    system: str
    task: str
    model: str
    shape: Shape
    sentences: int  # in a batch
    stems: tuple[Path, Path]  # of the binarised corpus's sides
    precision: str = "bf16"
    timing: Timing = Timing()

    def key(self) -> dict[str, str | int]:
        """What tells this cell from the others in a results file."""
        return {name: getattr(self, name) for name in ("task", "model", "precision", "sentences", "system")}


def has_cell(task: str, model: str, system: str) -> bool:
    """Only BART is run on documents, and generation has neither a limit nor a compiled trainer."""
    if task == GENERATION:
        return system in ("stock", "lsaccel")
    return task == TRANSLATION or model == "bart-large"
