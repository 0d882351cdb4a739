"""`lsaccel bench train --framework hf`: which cells its flags ask for."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.training.with_hf import cells
from lsaccel.bench.training.with_hf.cells import HfCell
from lsaccel.bench.training.workload import Timing
from lsaccel.errors import UserError

_NOT_APPLICABLE = ("recipes", "max_tokens", "update_freq", "vocab_size", "distributed_world_size", "repeat")
_CPU_SHARE = 16  # of a GPU's batch


def check_arguments(args: argparse.Namespace) -> None:
    for name in (*_NOT_APPLICABLE, "compile", "no_cudnn_attention"):
        if getattr(args, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} does not apply to --framework hf")
    for flag, given, known in (("models", args.models, cells.SHAPES), ("systems", args.systems, cells.SYSTEMS)):
        if unknown := [name for name in given or () if name not in known]:
            raise UserError(f"--framework hf has the {flag} {', '.join(known)}, but not {unknown[0]}")
    if not _combinations(args):
        raise UserError("these lists leave no cell: only bart-large summarises, and only stock and lsaccel generate")


def plan_cells(args: argparse.Namespace, on_gpu: bool, stems: tuple[Path, Path], timing: Timing) -> list[HfCell]:
    return [
        HfCell(
            system,
            task,
            model,
            cells.SHAPES[model] if on_gpu else cells.SHAPES[model].small(),
            cells.SENTENCES[task] // (1 if on_gpu else _CPU_SHARE),
            stems,
            precision,
            timing,
        )
        for precision in args.precision or ["bf16" if on_gpu else "fp32"]
        for task, model, system in _combinations(args)
    ]


def _combinations(args: argparse.Namespace) -> list[tuple[str, str, str]]:
    return [
        (task, model, system)
        for task in args.tasks or cells.SENTENCES
        for model in args.models or cells.SHAPES
        for system in args.systems or cells.DEFAULT_SYSTEMS
        if cells.has_cell(task, model, system)
    ]
