"""Beam search on one batch, and whole runs of `fairseq-train` and `fairseq-generate`. Each is a worker's task."""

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
from fairseq.sequence_generator import SequenceGenerator

from lsaccel.bench.generation.cells import GenerationCell
from lsaccel.bench.harness import timing, turn
from lsaccel.bench.training.with_fairseq import build_model, set_up
from lsaccel.bench.training.workload import DTYPES, Timing
from lsaccel.fairseq_ext.model.convert import fuse_model
from lsaccel_startup.fairseq_repairs.patching import replaced

_BEAM, _TOKENS = 5, 30
_STOCK_EPOCHS = 2  # the first pays for starting up, and stock is too slow for many
_MULTI30K = (
    "--share-all-embeddings --encoder-normalize-before --decoder-normalize-before --dropout 0.3 --weight-decay 1e-4 "
    "--criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 4096 --optimizer adam "
    "--adam-betas (0.9,0.98) --fp16-init-scale 4 --lr 1e-3 --lr-scheduler inverse_sqrt --warmup-updates 1000 "
    "--eval-bleu --eval-bleu-remove-bpe sentencepiece --distributed-world-size 1 --no-epoch-checkpoints"
)


def measure_search(cell: GenerationCell) -> dict[str, Any]:
    """Random weights would stop anywhere, so every sentence gets the same number of tokens."""
    model_flags = ["--arch", cell.model.arch, *cell.model.fairseq_flags(), "--share-all-embeddings"]
    task, cfg = set_up([str(cell.data), *model_flags, *_plug_in(cell)])
    timing.start_device()
    turn.claim(2 + cell.size / 50)
    model = build_model(task, cfg).to(timing.device(), getattr(torch, DTYPES[cell.precision])).eval()
    model = fuse_model(model) if cell.system == "lsaccel" else model
    words = task.target_dictionary
    generator = SequenceGenerator([model], words, beam_size=_BEAM, max_len_b=_TOKENS, min_len=_TOKENS)
    tokens = torch.randint(words.nspecial, len(words), (cell.size, _TOKENS), device=timing.device())
    batch = {"net_input": {"src_tokens": tokens, "src_lengths": torch.full_like(tokens[:, 0], _TOKENS)}}
    windows = timing.Windows(Timing(seconds=0), cell.system == "lsaccel")
    while not windows.done:
        generator.generate(None, batch)
        windows.end_pass()
    row = windows.summary(cell.size * _TOKENS, 1)
    return row | {"seconds": row["ms_per_update"] / 1000}


def measure_epoch(cell: GenerationCell) -> dict[str, Any]:
    """The mean over the epochs after the first, each with its validation, BLEU and checkpoints."""
    assert cell.folder is not None
    train, ends = fairseq_cli.train.train, []

    def timed_epoch(*args: Any) -> Any:
        result = train(*args)
        ends.append(time.monotonic())
        return result

    search = json.dumps({"beam": _BEAM, "max_len_a": 1.2, "max_len_b": 10})
    with replaced(fairseq_cli.train, "train", timed_epoch):
        _run(
            fairseq_cli.train.cli_main,
            cell,
            *("--arch", cell.model.arch, *cell.model.fairseq_flags()),
            *(*_MULTI30K.split(), "--eval-bleu-args", search, "--save-dir", cell.folder / cell.system),
            *("--max-epoch", cell.size if cell.system == "lsaccel" else _STOCK_EPOCHS),
        )
    return {"whole_seconds": statistics.fmean(end - start for start, end in zip(ends, ends[1:], strict=False))}


def measure_command(cell: GenerationCell) -> dict[str, Any]:
    """Nothing is warmed: what the command pays at its start belongs to its figure."""
    assert cell.folder is not None
    logging.getLogger("fairseq_cli.generate").addHandler(logging.FileHandler("generate.log"))
    logging.getLogger("fairseq_cli.generate").setLevel(logging.INFO)
    _run(
        *(fairseq_cli.generate.cli_main, cell, "--path", cell.folder / "lsaccel" / "checkpoint_last.pt"),
        *("--beam", _BEAM, "--batch-size", cell.size, "--post-process", "sentencepiece", "--scoring", "sacrebleu"),
        *("--results-path", "."),
    )
    (speed,) = re.findall(r"([\d.]+) tokens/s", Path("generate.log").read_text())
    bleu = re.findall(r"BLEU = ([\d.]+)", Path("generate-test.txt").read_text())[-1]
    return {"tokens_per_second": float(speed), "bleu": float(bleu)}


def _plug_in(cell: GenerationCell) -> list[str]:
    parts = [] if timing.on_gpu() else ["--lsaccel-parts", "model,criterion,optimizer"]  # a CPU would leave it stock's
    return ["--user-dir", "lsaccel", *parts] if cell.system == "lsaccel" else []


def _run(main: Callable[[], None], cell: GenerationCell, *flags: object) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would make stock pay for each new shape
    precision = [] if cell.precision == "fp32" else [f"--{cell.precision}"]
    with replaced(sys, "argv", ["fairseq", *map(str, (cell.data, *precision, *_plug_in(cell), *flags))]):
        main()
