"""`lsaccel bench train --framework fairseq`: which cells its flags ask for."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.harness.running import Plan
from lsaccel.bench.training import workload
from lsaccel.bench.training.corpus import with_vocabulary
from lsaccel.bench.training.recipes import UNMODIFIED
from lsaccel.bench.training.workload import Cell, Timing
from lsaccel.cli.bench.common import compile_mode, require
from lsaccel.cli.bench.corpus import check_corpus_arguments, make_corpus
from lsaccel.errors import UserError

_CPU_TOKENS = (256, 512)
_RECIPE_SYSTEMS = ("stock", "lsaccel")


def check_arguments(args: argparse.Namespace) -> None:
    require("torch", "fairseq")
    if args.tasks or "compiled" in (args.systems or ()):
        raise UserError("--tasks and the system compiled apply only to --framework hf")
    for name in args.models or ():
        workload.find_model(name)
    if set(args.recipes or ()) - {UNMODIFIED}:
        if set(args.systems or ()) - set(_RECIPE_SYSTEMS):
            raise UserError(f"--recipes compares only the systems {' and '.join(_RECIPE_SYSTEMS)}")
        if "amp" in args.recipes and "bf16" in (args.precision or ()):
            raise UserError("the amp recipe is fairseq's --amp, which computes in fp16, so it has no bf16 cell")
    check_corpus_arguments(args)


def plan(args: argparse.Namespace, gpus: int, scratch: Path, timing: Timing) -> Plan:
    world_size, precisions = args.distributed_world_size or 1, args.precision or ["fp16" if gpus else "fp32"]
    if 0 < gpus < world_size:
        raise UserError(f"--distributed-world-size is {world_size}, but the number of GPUs is {gpus}")
    if set(args.systems or ()) & set(workload.FP8_SYSTEMS) and "fp32" in precisions:
        raise UserError("the systems in FP8 need --precision fp16 or bf16")
    corpus = make_corpus(args, gpus, scratch)
    folders = {size: with_vocabulary(corpus, size, scratch) for size in args.vocab_size or [corpus.vocabulary]}
    models = [workload.find_model(name) for name in args.models or (workload.GRID_MODELS if gpus else ["small"])]
    shared = (world_size, timing, compile_mode(args, gpus), not args.no_cudnn_attention)
    recipes = args.recipes or [UNMODIFIED]
    cells = [
        Cell(system, model, tokens, folder, vocabulary, precision, frequency, *shared, recipe)
        for model in models
        for precision in precisions
        for frequency in args.update_freq or [1]
        for vocabulary, folder in folders.items()
        for tokens in args.max_tokens or (workload.GRID_TOKENS if gpus else _CPU_TOKENS)
        for recipe in recipes
        for system in args.systems or (workload.SYSTEMS if recipes == [UNMODIFIED] else _RECIPE_SYSTEMS)
    ]
    return Plan(cells, corpus.description)
