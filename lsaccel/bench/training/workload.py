"""What a training benchmark measures. Imports no framework."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple

from lsaccel.bench.harness.workers import Task
from lsaccel.bench.training.recipes import UNMODIFIED
from lsaccel.errors import UserError

SYSTEMS = ("stock", "pytorch", "lsaccel", "limit")
FP8_SYSTEMS = ("lsaccel-fp8", "limit-fp8")
OTHER_SYSTEMS = ("fused-adam", *FP8_SYSTEMS)  # measured only when named
DTYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
COMPILE_MODES = ("static", "dynamic", "off")
GRID_MODELS = ("6e6d", "12e12d", "24e24d")
GRID_TOKENS = (512, 1024, 2048, 4096, 8192, 15000)
VOCABULARY = 32768
SMOOTHING = 0.1
FIRST_UPDATES = 200
COLD = "lsaccel-cold"  # lsaccel with an empty kernel cache


class Model(NamedTuple):
    """A fairseq architecture with all embeddings shared, and its sizes."""

    name: str
    arch: str
    width: int
    hidden: int
    heads: int
    dropout: float
    inner_dropout: float = 0.0  # of attention and of the activation
    pre_norm: bool = False
    encoder_layers: int = 6
    decoder_layers: int = 6

    def shallow(self) -> Model:
        """Needs the same compiled code, and far less memory."""
        return self._replace(name="", encoder_layers=1, decoder_layers=1)

    def fairseq_sizes(self) -> dict[str, int]:
        sizes = {"embed_dim": self.width, "ffn_embed_dim": self.hidden, "attention_heads": self.heads}
        depths = {"encoder_layers": self.encoder_layers, "decoder_layers": self.decoder_layers}
        return depths | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}

    def fairseq_flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={size}" for name, size in self.fairseq_sizes().items()]

    def parameters(self, vocabulary: int) -> int:
        norm = 2 * self.width
        attention = 4 * self.width * (self.width + 1) + norm
        feed_forward = 2 * self.width * self.hidden + self.hidden + self.width + norm
        layers = self.encoder_layers * (attention + feed_forward) + self.decoder_layers * (2 * attention + feed_forward)
        return vocabulary * self.width + layers + 2 * norm * self.pre_norm


_BIG = Model("6e6d", "transformer_wmt_en_de_big_t2t", 1024, 4096, 16, 0.3, 0.1, True)
_NAMED = (
    Model("base", "transformer_wmt_en_de", 512, 2048, 8, 0.1),
    Model("iwslt", "transformer_iwslt_de_en", 512, 1024, 4, 0.1),
    _BIG._replace(name="small", width=64, hidden=128, heads=2, encoder_layers=2, decoder_layers=2),
)


def find_model(name: str) -> Model:
    if depths := re.fullmatch(r"([1-9][0-9]{0,2})e([1-9][0-9]{0,2})d", name):
        return _BIG._replace(name=name, encoder_layers=int(depths[1]), decoder_layers=int(depths[2]))
    for model in _NAMED:
        if model.name == name:
            return model
    raise UserError(f"there is no model {name!r}. Give Transformer-big's depths, as in 6e6d, or base, iwslt or small")


class Timing(NamedTuple):
    seconds: float = 1.0  # of each repeat, at least
    repeats: int = 3
    batches: int = 16  # for each GPU; a repeat is a whole number of passes over them


class Cell(NamedTuple):
    system: str
    model: Model
    max_tokens: int
    data: Path  # a folder from `corpus.with_vocabulary`
    vocabulary: int
    precision: str = "fp16"
    update_freq: int = 1
    world_size: int = 1
    timing: Timing = Timing()
    compile_mode: str = "static"
    try_cudnn_attention: bool = True
    recipe: str = UNMODIFIED
    corpus: str = ""  # its description

    @property
    def fused(self) -> bool:
        return self.system in ("lsaccel", "lsaccel-fp8", COLD)

    @property
    def fp8(self) -> bool:
        return self.system in FP8_SYSTEMS

    @property
    def updates_per_pass(self) -> int:
        return math.ceil(self.timing.batches / self.update_freq)

    @property
    def gib(self) -> float:
        """About what its training takes of the card. It only decides how many cells warm up at once."""
        layers = self.model.encoder_layers + self.model.decoder_layers
        a_token = (12 * self.vocabulary + 48 * self.model.width * layers) * (2 if self.precision == "fp32" else 1)
        share = (0.7 if self.fused else 1) * (2 if self.recipe in ("r-drop", "distillation") else 1)
        return (26 * self.model.parameters(self.vocabulary) + share * a_token * self.max_tokens) / (1 << 30)

    def task(self, section: str = "train") -> Task:
        """In `train` the cell goes round a few batches. In `logged` and `start` it takes the epoch's as they come."""
        named = ("precision", "update_freq", "vocabulary", "world_size", "corpus", "max_tokens", "recipe", "system")
        key = {"model": self.model.name, **{name: getattr(self, name) for name in named}}
        module = {"pytorch": "with_pytorch", "limit": "limit", "limit-fp8": "limit"}.get(self.system, "with_fairseq")
        function = {"train": "measure", "logged": "measure_logged", "start": "measure_start"}[section]
        return Task(section, key, f"lsaccel.bench.training.{module}:{function}", self, self.world_size > 1)
