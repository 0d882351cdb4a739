"""Words per second of NeurST, stock and fused, with and without XLA. Each run has a process of its own."""

from __future__ import annotations

import importlib.util
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lsaccel.errors import UserError

VARIANTS = {
    "stock": ["--stock"],
    "stock-xla": ["--stock", "--enable_xla"],
    "lsaccel": [],
    "lsaccel-xla": ["--enable_xla"],
}

_MOST_BATCHES = 20
_WARM_PASSES = 3  # XLA compiles a shape when it returns, and the loss scale needs some updates to settle
_LONGEST = 256


def measure_neurst(
    data: Path,
    languages: tuple[str, str] = ("en", "de"),
    max_tokens: Sequence[int] = (512, 1024, 2048, 4096, 8192, 15000),
    hparams_set: str = "transformer_big",
    dtype: str = "float16",
    vocab_size: int = 32768,
    updates: int = 100,
    variants: Sequence[str] = tuple(VARIANTS),
    report: Callable[[str], None] = print,
) -> list[dict[str, Any]]:
    """A row for each batch size and variant, from the raw text `data/train.*`. Words are unpadded target tokens."""
    if importlib.util.find_spec("neurst") is None:
        raise ModuleNotFoundError("No module named 'neurst'", name="neurst")
    if unknown := set(variants) - set(VARIANTS):
        raise UserError(f"NeurST has no variant {min(unknown)}; choose from {', '.join(VARIANTS)}")
    if dtype not in ("float16", "float32"):
        raise UserError(f"NeurST trains in float16 or float32, not in {dtype}")
    if updates < 1 or min(max_tokens) < 8:
        raise UserError("the benchmark needs at least one update, of at least 8 tokens")
    batches = min(updates, _MOST_BATCHES)
    steps = batches * (_WARM_PASSES + -(-updates // batches))
    rows = []
    with tempfile.TemporaryDirectory(prefix="lsaccel-bench-") as scratch:
        folder = Path(scratch)
        config = _prepare(data, languages, vocab_size, folder)
        for tokens, variant in itertools.product(max_tokens, variants):
            longest = min(_LONGEST, tokens // 8 * 8)
            options = {
                **{"config_paths": config, "hparams_set": hparams_set, "dtype": dtype, "train_steps": steps},
                **{"model_dir": tempfile.mkdtemp(dir=folder), "batch_size_per_gpu": tokens},
                **{"max_src_len": longest, "max_trg_len": longest},
            }
            arguments = [word for name, value in options.items() for word in (f"--{name}", str(value))]
            result = _run_worker(folder, variant, {"arguments": arguments + VARIANTS[variant], "batches": batches})
            rows.append({"variant": variant, "max_tokens": tokens, **_speeds(result.pop("marks"), batches), **result})
            report(f"{variant} at {tokens} tokens: {_format_speed(rows[-1])} words/s")
    return rows


def _prepare(data: Path, languages: tuple[str, str], vocab_size: int, folder: Path) -> Path:
    """Writes plain text, a joint vocabulary, and the configuration that all runs share."""
    from lsaccel.text.parallel import ParallelText
    from lsaccel.text.prepare import prepare
    from lsaccel.text.vocabulary import MODEL_FILE

    vocabulary, (source, target) = folder / "vocabulary", languages
    prepare(source_lang=source, target_lang=target, trainpref=data / "train", destdir=vocabulary, vocab_size=vocab_size)
    task: dict[str, Any] = {"batch_by_tokens": True, "shuffle_buffer": 100_000}
    task["gpu_efficient_level"] = 1  # batch sizes that suit tensor cores, as NeurST advises for XLA
    dataset, pairs = {}, ParallelText.find(data / "train", source, target)
    for index, side in enumerate(("src", "trg")):
        dataset[f"{side}_file"] = str(folder / side)
        with open(folder / side, "w", encoding="utf-8") as text:
            text.writelines(" ".join(pair[index].split()) + "\n" for pair in pairs)
        task[f"{side}_data_pipeline.class"] = "TextDataPipeline"
        task[f"{side}_data_pipeline.params"] = {
            "vocab_path": str(vocabulary / f"dict.{source}.txt"),
            "subtokenizer": "spm",
            "subtokenizer_codes": str(vocabulary / MODEL_FILE),
        }
    config = {
        "entry.class": "trainer",
        "entry.params": {
            "criterion.class": "label_smoothed_cross_entropy",
            "criterion.params": {"label_smoothing": 0.1},
            "save_checkpoint_steps": 10**9,
        },
        **{"task.class": "translation", "task.params": task},
        **{"dataset.class": "ParallelTextDataset", "dataset.params": dataset},
        "model.params": {"modality.share_source_target_embedding": True},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def _run_worker(folder: Path, variant: str, job: dict[str, Any]) -> dict[str, Any]:
    path = folder / "job.json"
    path.write_text(json.dumps(job))
    command = [sys.executable, "-m", "lsaccel.bench.training.neurst_worker", str(path)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    if result.returncode:
        raise UserError(f"NeurST failed in the {variant} run. Its output ends:\n{result.stdout[-3000:]}")
    return json.loads(path.read_text())


def _speeds(marks: list[list[float]], batches: int) -> dict[str, Any]:
    if not marks:
        return dict.fromkeys(("words_per_second", "quartiles", "ms_per_update"))
    seconds, words = np.diff(marks[_WARM_PASSES - 1 :], axis=0).T
    low, median, high = np.quantile(words / seconds, [0.25, 0.5, 0.75]).tolist()
    return {
        "words_per_second": median,
        "quartiles": [low, high],
        "ms_per_update": 1000 * float(np.median(seconds)) / batches,
    }


def _format_speed(row: dict[str, Any]) -> str:
    return "out of memory" if row["words_per_second"] is None else f"{row['words_per_second']:,.0f}"
