"""`lsaccel bench train --framework hf`: which cells its flags ask for."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.harness.running import Plan
from lsaccel.bench.training.with_hf import cells
from lsaccel.bench.training.with_hf.cells import HfCell
from lsaccel.bench.training.workload import Timing
from lsaccel.cli.bench.common import refuse_flags, require
from lsaccel.cli.bench.corpus import check_corpus_arguments, make_corpus
from lsaccel.errors import UserError

_NOT_APPLICABLE = (
    *("recipes", "max_tokens", "update_freq", "vocab_size", "distributed_world_size", "repeat"),
    *("compile", "no_cudnn_attention"),
)
_CPU_SHARE = 16  # of a GPU's batch


def check_arguments(args: argparse.Namespace) -> None:
    require("torch", "transformers", "accelerate")
    refuse_flags(args, _NOT_APPLICABLE)
    for flag, given, known in (("models", args.models, cells.SHAPES), ("systems", args.systems, cells.SYSTEMS)):
        if unknown := [name for name in given or () if name not in known]:
            raise UserError(f"--framework hf has the {flag} {', '.join(known)}, but not {unknown[0]}")
    if not _combinations(args):
        raise UserError("these lists leave no cell: only bart-large summarises, and only stock and lsaccel generate")
    check_corpus_arguments(args)


def plan(args: argparse.Namespace, gpus: int, scratch: Path, timing: Timing) -> Plan:
    corpus = make_corpus(args, gpus, scratch)
    planned = [
        HfCell(
            system,
            task,
            model,
            cells.SHAPES[model] if gpus else cells.SHAPES[model].small(),
            cells.SENTENCES[task] // (1 if gpus else _CPU_SHARE),
            corpus.stems,
            precision,
            timing,
        )
        for precision in args.precision or ["bf16" if gpus else "fp32"]
        for task, model, system in _combinations(args)
    ]
    return Plan(planned, corpus.description)


def _combinations(args: argparse.Namespace) -> list[tuple[str, str, str]]:
    return [
        (task, model, system)
        for task in args.tasks or cells.SENTENCES
        for model in args.models or cells.SHAPES
        for system in args.systems or cells.DEFAULT_SYSTEMS
        if cells.has_cell(task, model, system)
    ]
