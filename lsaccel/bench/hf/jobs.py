"""What the Hugging Face benchmark measures: a job on a model's shape. Imports no framework."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lsaccel.bench.harness.workers import Task
from lsaccel.bench.training.workload import Timing

SYSTEMS = ("stock", "compiled", "lsaccel", "limit")
FAKE_RANKS = 8
PAD, END = 1, 2  # as in the binarised corpus
_LOOSE_GIB = 1000.0  # more than any card has, so that a cell of unknown size runs alone


class Shape(NamedTuple):
    """A published model's sizes. The weights are random."""

    model_type: str
    vocabulary: int
    width: int
    hidden: int
    heads: int
    layers: int  # on each side
    settings: Mapping[str, Any]  # of its configuration class
    frames: int = 0  # of a clip, for a model of speech

    def small(self) -> Shape:
        """The same family at a size for a CPU."""
        return self._replace(vocabulary=1027, width=64, hidden=128, heads=2, layers=1, frames=self.frames // 100)


_INNER_DROPOUT = {"attention_dropout": 0.1, "activation_dropout": 0.1}
_NO_LAYER_DROP = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
_GATED = {"feed_forward_proj": "gated-gelu"}
SHAPES = {
    "opus-mt": Shape("marian", 58101, 512, 2048, 8, 6, {"activation_function": "swish", "scale_embedding": True}),
    "bart-large": Shape("bart", 50265, 1024, 4096, 16, 12, _INNER_DROPOUT),
    "nllb-600m": Shape("m2m_100", 256206, 1024, 4096, 16, 12, _NO_LAYER_DROP),
    "flan-t5-base": Shape("t5", 32128, 768, 2048, 12, 12, _GATED),
    "flan-t5-large": Shape("t5", 32128, 1024, 2816, 16, 24, _GATED),
    "flan-t5-xl": Shape("t5", 32128, 2048, 5120, 32, 24, _GATED),
    "nllb-3.3b": Shape("m2m_100", 256206, 2048, 8192, 16, 24, _NO_LAYER_DROP),
    "whisper-small": Shape("whisper", 51865, 768, 3072, 12, 12, {"num_mel_bins": 80}, 3000),
    "whisper-large-v3": Shape("whisper", 51866, 1280, 5120, 20, 32, {"num_mel_bins": 128}, 3000),
}


class Job(NamedTuple):
    title: str
    sentences: int  # or clips, in a batch
    arguments: Mapping[str, Any] = {}  # of the trainer, or of `generate`
    generates: bool = False
    tuned: bool = False  # it has loader workers, and stock has batches grouped by length
    documents: bool = False  # sources of up to 1,024 tokens
    lora: str = ""  # a pattern for the adapted modules, or "all-linear"
    base: str = "fp32"  # or the trainer's 16-bit type ("half"), or "nf4"
    sharded: bool = False


def _tokens(count: int) -> dict[str, Any]:
    """Random weights would stop or pad anywhere, so every sentence gets the same number of real tokens."""
    return {"min_new_tokens": count, "max_new_tokens": count, "suppress_tokens": [PAD]}


_SAMPLING = {"do_sample": True, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2}
_Q_AND_V = r".*\.(q|v)(_proj)?"
JOBS = {
    "translation": Job("AdamW, with loader workers", 128, tuned=True),
    "summarisation": Job("Summarising", 16, tuned=True, documents=True),
    "generation": Job("Beam search: 4 beams, 32 tokens", 32, {"num_beams": 4, **_tokens(32)}, generates=True),
    "adamw": Job("AdamW", 16),
    "adafactor": Job("Adafactor", 32, {"optim": "adafactor"}),
    "lora": Job("LoRA on q and v", 32, lora=_Q_AND_V),
    "lora-all": Job("LoRA on `all-linear`", 32, lora="all-linear"),
    "lean-lora": Job(
        "LoRA, 16-bit base, checkpointing", 4, {"gradient_checkpointing": True}, lora=_Q_AND_V, base="half"
    ),
    "qlora": Job("QLoRA on `all-linear`", 16, lora="all-linear", base="nf4"),
    "sampling": Job("Sampling: top-k and top-p, 32 tokens", 32, _SAMPLING | _tokens(32), generates=True),
    "transcribing": Job(
        "Transcribing: greedy, 60 tokens", 16, {"force_unique_generate_call": True, **_tokens(60)}, generates=True
    ),
    "fsdp": Job("FSDP2, AdamW", 32, sharded=True),
}


class HfCell(NamedTuple):
    system: str
    job: str
    model: str
    shape: Shape
    sentences: int  # in a batch
    stems: tuple[Path, Path]  # of the binarised corpus's sides
    precision: str = "bf16"
    timing: Timing = Timing()
    corpus: str = ""  # its description
    world_size: int = 1
    gib: float = _LOOSE_GIB  # about what it takes of the card

    def task(self) -> Task:
        named = ("model", "precision", "sentences", "world_size", "corpus", "system")
        key = {"task": self.job, **{name: getattr(self, name) for name in named}}
        return Task("hf", key, "lsaccel.bench.hf.worker:measure", self, self.world_size > 1)


def has_cell(job: str, model: str, system: str) -> bool:
    """Only BART is run on documents. Only the plain jobs on text have a limit, and only the trainer is compiled."""
    speech = SHAPES[model].frames > 0
    if (job == "summarisation" and model != "bart-large") or (job == "transcribing" and not speech):
        return False
    if system == "limit":
        return job in ("translation", "summarisation", "adamw") and not speech
    return system != "compiled" or not (JOBS[job].generates or JOBS[job].sharded)
