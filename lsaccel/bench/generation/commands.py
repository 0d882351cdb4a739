"""Whole runs of `fairseq-train` and `fairseq-generate` on the Multi30K recipe. A task for a worker."""

from __future__ import annotations

import json
import logging
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fairseq_cli.train  # isort: skip (before fairseq, which would silence its log)
import fairseq_cli.generate

from lsaccel.bench.generation.cells import BEAM, Cell
from lsaccel.bench.harness import timing
from lsaccel.bench.training.workload import SMOOTHING
from lsaccel_startup.fairseq_repairs.patching import replaced

_SEARCH = {"beam": BEAM, "max_len_a": 1.2, "max_len_b": 10}  # as in fairseq's own recipe for --eval-bleu
_PARTS = ("training", "validation", "saving", "whole")


def rehearse(cell: Cell) -> None:
    """Nothing is warmed: what a command pays at its start belongs to its figure."""


def measure(cell: Cell) -> dict[str, Any]:
    torch.backends.cuda.enable_cudnn_sdp(cell.system == "lsaccel")  # it would make stock pay for each new shape
    return _train(cell) if cell.kind == "epoch" else _generate(cell)


def _run(main: Callable[[], None], cell: Cell, *flags: object) -> None:
    precision = {"fp32": [], "fp16": ["--fp16"], "bf16": ["--bf16"]}[cell.precision]
    plug_in = ["--user-dir", "lsaccel", *["--lsaccel-parts", "model,criterion,optimizer"] * (not timing.on_gpu())] * (
        cell.system == "lsaccel"
    )
    with replaced(sys, "argv", ["fairseq", *map(str, (cell.data, *precision, *plug_in, *flags))]):
        main()


def _checkpoint(cell: Cell) -> Path:
    assert cell.folder is not None
    return cell.folder / "lsaccel" / "checkpoint_last.pt"


def _train(cell: Cell) -> dict[str, Any]:
    assert cell.folder is not None
    clock, script = _EpochClock(), fairseq_cli.train
    with (
        replaced(script, "train", clock.train),
        replaced(script, "validate", clock.validate),
        replaced(script, "validate_and_save", clock.validate_and_save),
    ):
        _run(
            *(script.cli_main, cell, "--arch", cell.model.arch, "--share-all-embeddings"),
            *(f"--{name.replace('_', '-')}={size}" for name, size in cell.model.fairseq_sizes().items()),
            *("--encoder-normalize-before", "--decoder-normalize-before", "--dropout", 0.3, "--weight-decay", 1e-4),
            *("--criterion", "label_smoothed_cross_entropy", "--label-smoothing", SMOOTHING, "--max-tokens", 4096),
            *("--optimizer", "adam", "--adam-betas", "(0.9,0.98)", "--fp16-init-scale", 4),
            *("--lr", 1e-3, "--lr-scheduler", "inverse_sqrt", "--warmup-updates", 1000, "--max-epoch", cell.size),
            *("--eval-bleu", "--eval-bleu-args", json.dumps(_SEARCH), "--eval-bleu-remove-bpe", "sentencepiece"),
            *("--distributed-world-size", 1, "--log-format", "simple", "--save-dir", cell.folder / cell.system),
        )
    for path in (cell.folder / cell.system).glob("checkpoint[0-9]*.pt"):
        path.unlink()
    means = {f"{part}_seconds": statistics.mean(epoch[part] for epoch in clock.epochs[1:]) for part in _PARTS}
    return means | {"epochs": clock.epochs}


class _EpochClock:
    """An epoch runs from the end of the one before. Whatever is not validation or saving counts as training."""

    def __init__(self) -> None:
        script = fairseq_cli.train
        self._train, self._validate, self._validate_and_save = script.train, script.validate, script.validate_and_save
        self.epochs: list[dict[str, float]] = []
        self._ended: float | None = None
        self._validated: float | None = None

    def train(self, *args: Any) -> Any:
        began = self._ended or time.perf_counter()
        self.epochs.append(epoch := dict.fromkeys(_PARTS, 0.0))
        result = self._train(*args)
        self._ended = time.perf_counter()
        epoch["whole"] = self._ended - began
        epoch["training"] = epoch["whole"] - epoch["validation"] - epoch["saving"]
        return result

    def validate(self, *args: Any) -> Any:
        timing.synchronize()
        began = time.perf_counter()
        losses = self._validate(*args)
        self._validated = time.perf_counter()
        self.epochs[-1]["validation"] += self._validated - began
        return losses

    def validate_and_save(self, *args: Any) -> Any:
        self._validated = None
        result = self._validate_and_save(*args)
        if self._validated is not None:
            self.epochs[-1]["saving"] += time.perf_counter() - self._validated
        return result


def _generate(cell: Cell) -> dict[str, Any]:
    lines: list[str] = []
    logger = logging.getLogger("fairseq_cli.generate")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.append(record.getMessage()) is None)  # type: ignore[func-returns-value]
    began = time.perf_counter()
    _run(
        *(fairseq_cli.generate.cli_main, cell, "--path", _checkpoint(cell), "--beam", BEAM, "--batch-size", cell.size),
        *("--post-process", "sentencepiece", "--scoring", "sacrebleu", "--results-path", "."),
    )
    seconds = time.perf_counter() - began
    (speed,) = re.findall(r"([\d.]+) tokens/s", "\n".join(lines))
    bleu = re.findall(r"BLEU = ([\d.]+)", Path("generate-test.txt").read_text())[-1]
    return {"tokens_per_second": float(speed), "bleu": float(bleu), "seconds": seconds}
