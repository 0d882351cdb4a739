"""The cells of `lsaccel bench all`, which are those that docs/performance.md shows. The most important come first."""

from __future__ import annotations

from pathlib import Path

from lsaccel.bench.generation.cells import SYSTEMS, GenerationCell
from lsaccel.bench.harness.workers import Task
from lsaccel.bench.hf.jobs import SHAPES, HfCell
from lsaccel.bench.kernels.grid import GROUPS, LANGUAGE_MODEL, SMALL_MODEL, KernelCell, LengthCell
from lsaccel.bench.quality.recipes import runs_on
from lsaccel.bench.training.corpus import Corpus
from lsaccel.bench.training.workload import COLD, Cell, Timing, find_model

_BATCH_TOKENS = (512, 4096, 15000)
# A job, a model, the batch, and about the GiB that lsaccel and stock take. Stock is left out where it has none.
_HF_CELLS = (
    ("lora", "nllb-600m", 32, 7, 32),
    ("adamw", "whisper-small", 16, 16, 16),
    ("adamw", "opus-mt", 16, 3, 7),
    ("lora-all", "flan-t5-large", 32, 9, 31),
    ("adafactor", "flan-t5-base", 32, 6, 12),
    ("lora", "whisper-large-v3", 8, 28, 29),
    ("fsdp", "nllb-3.3b", 32, 18, 40),
    ("transcribing", "whisper-small", 16, 3, 3),
    ("sampling", "nllb-600m", 32, 4, 4),
    ("generation", "nllb-600m", 32, 4, 4),
    ("adafactor", "nllb-600m", 32, 13, 38),
    ("qlora", "flan-t5-xl", 16, 11, 15),
    ("lean-lora", "whisper-large-v3", 4, 9, 0),
)
_KERNELS = (("attention", 1), ("attention", 4), ("attention", 5), ("layer-norm", 2), ("loss", 1), ("softmax", 7))
_TIMING, _STOCKS_TIMING, _CPUS_TIMING = Timing(0.3, 3, 8), Timing(0.3, 2, 8), Timing(0, 1, 1)
_HF_TIMING, _STOCKS_HF_TIMING = Timing(0.25, 3, 4), Timing(0.5, 1, 4)
_SHRINKING = 8  # of a batch, on a CPU


def suite(corpus: Corpus, data: Path, gpu: bool) -> list[Task]:
    """`data` is the corpus as a fairseq folder. On a CPU every model is a small one."""
    half = "fp16" if gpu else "fp32"

    def fairseq(section: str, system: str, model: str, tokens: int = 4096, recipe: str = "unmodified") -> Task:
        timing = _CPUS_TIMING if not gpu else _STOCKS_TIMING if system == "stock" else _TIMING
        sizes = (find_model(model), tokens) if gpu else (find_model("small"), tokens // _SHRINKING)
        method = {"compile_mode": "static" if gpu else "off", "try_cudnn_attention": False, "timing": timing}
        cell = Cell(system, *sizes, data, corpus.vocabulary, half, recipe=recipe, corpus=corpus.description)
        return cell._replace(**method).task(section)  # type: ignore[arg-type]

    def hf(system: str, job: str, model: str, batch: int, gib: float) -> Task:
        timing = _CPUS_TIMING if not gpu else _STOCKS_HF_TIMING if system == "stock" else _HF_TIMING
        sizes = (SHAPES[model], batch) if gpu else (SHAPES[model].small(), -(-batch // _SHRINKING))
        precision = "bf16" if gpu else "fp32"
        return HfCell(system, job, model, *sizes, corpus.stems, precision, timing, corpus.description, gib=gib).task()

    # What `torch.compile` serves begins, because it takes longest to get ready.
    tasks = [fairseq("train", "pytorch", "6e6d", tokens) for tokens in _BATCH_TOKENS]
    tasks += [
        hf("compiled", *cell[:3], cell[4])
        for cell in _HF_CELLS
        if gpu and SHAPES[cell[1]].frames and cell[0] in ("adamw", "lora")
    ]
    for tokens in _BATCH_TOKENS:
        systems = ("lsaccel", "stock", "limit", *["lsaccel-fp8"] * (gpu and tokens > 512))
        tasks += [fairseq("train", system, "6e6d", tokens) for system in systems]
    tasks += [fairseq("train", "lsaccel", "6e6d", recipe="muon")]
    tasks += [fairseq("start", system, "base") for system in (COLD, "lsaccel", "stock")]
    tasks += [
        fairseq("logged", system, "base", recipe=recipe)
        for recipe in ("unmodified", "adapter", "r-drop")
        for system in ("lsaccel", "stock")
    ]
    for job, model, batch, *sizes in _HF_CELLS:
        pairs = zip(("lsaccel", "stock"), sizes, strict=True)
        tasks += [hf(system, job, model, batch, gib) for system, gib in pairs if gib]
    big = find_model("6e6d" if gpu else "small")
    for sentences in (32, 400) if gpu else (2,):
        tasks += [GenerationCell("search", system, big, half, sentences, data).task() for system in SYSTEMS]
    shapes = ((group, GROUPS[group][1][index] if gpu else GROUPS[group][0]) for group, index in _KERNELS)
    tasks += [KernelCell(group, sizes, half).task() for group, sizes in dict.fromkeys(shapes)]
    return tasks + [
        LengthCell("training", system, LANGUAGE_MODEL if gpu else SMALL_MODEL, length, "bf16" if gpu else half).task()
        for length in ((128, 2048, 16384) if gpu else (32,))
        for system in ("gla", "lsaccel")
    ]


def time_to_bleu(folder: Path) -> list[Task]:
    """For a prepared folder that has the name of one of the recipes' corpora."""
    tasks = []
    for run in runs_on(folder.name, folder):
        key = {"corpus": run.corpus, "recipe": run.recipe.name, "seed": run.seed}
        system = "lsaccel" if run.fused else "stock"
        tasks.append(Task("quality", key | {"system": system}, "lsaccel.bench.quality.worker:measure", run))
    return tasks
