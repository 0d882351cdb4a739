"""`lsaccel bench train`: its flags, and the cells that they ask for in each framework."""

from __future__ import annotations

import argparse
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path

from lsaccel.bench.harness import turn
from lsaccel.bench.harness.workers import OK, OUT_OF_MEMORY, Task
from lsaccel.bench.hf import jobs
from lsaccel.bench.report import results as files
from lsaccel.bench.training import workload
from lsaccel.bench.training.corpus import with_vocabulary
from lsaccel.bench.training.recipes import RECIPES, UNMODIFIED
from lsaccel.bench.training.workload import Cell, Timing
from lsaccel.cli.bench import common
from lsaccel.cli.bench.common import list_of, names_from, refuse_flags, require
from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError
from lsaccel.text.progress import remark

_FAIRSEQ_SYSTEMS = (*workload.SYSTEMS, *workload.OTHER_SYSTEMS)
_TRAINERS = ("stock", "fused-adam", "lsaccel", "lsaccel-fp8", "compiled")  # the other systems stand for one card
_CPU_TOKENS, _CPU_SHARE = (256, 512), 16  # the second is of a GPU's sentences in a batch
_HF_TASKS, _HF_MODELS, _HF_SYSTEMS = list(jobs.JOBS)[:3], list(jobs.SHAPES)[:4], ("stock", "lsaccel", "limit")
_NEURST_MODELS = {"6e6d": "transformer_big", "base": "transformer_base", "small": "transformer_64_1e_1d_4h"}
_NOT_APPLICABLE = {
    "fairseq": "tasks sentences",
    "hf": "recipes max_tokens update_freq vocab_size compile no_cudnn_attention",
    "neurst": "systems tasks sentences recipes update_freq distributed_world_size repeat seconds repeats batches "
    "compile no_cudnn_attention budget",
}


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    add, numbers = parser.add_argument, list_of(positive_integer)
    add("--framework", choices=_NOT_APPLICABLE, default="fairseq", help="(default: fairseq)")
    add(
        "--systems",
        type=list_of(str),
        help=f"of {','.join(_FAIRSEQ_SYSTEMS)} (default: the first four); "
        f"for hf, of {','.join(jobs.SYSTEMS)} (default: all but compiled)",
    )
    add("--tasks", type=names_from(jobs.JOBS), help=f"for hf, of {','.join(jobs.JOBS)} (default: the first three)")
    add(
        "--models",
        type=list_of(str),
        help="Transformer-big's depths, or base, iwslt, small (default: 6e6d,12e12d,24e24d; small on a CPU); "
        f"for hf, of {','.join(jobs.SHAPES)} (default: the first four)",
    )
    add("--recipes", type=names_from(RECIPES), help=f"changes to the run, of {','.join(RECIPES)} (default: unmodified)")
    add("--max-tokens", type=numbers, metavar="N,N", help="(default: 512,1024,2048,4096,8192,15000)")
    add("--sentences", type=numbers, metavar="N,N", help="for hf, in a batch (default: the task's own)")
    add("--precision", type=names_from(workload.DTYPES), help="of fp16,bf16,fp32 (default: fp16; hf bf16; a CPU fp32)")
    add("--update-freq", type=numbers, metavar="N,N", help="batches in an update (default: 1)")
    add("--vocab-size", type=numbers, metavar="N,N", help="(default: a prepared corpus's own, or else 32768)")
    add("--distributed-world-size", type=positive_integer, metavar="N", help="start N ranks here, as torchrun does")
    common.add_corpus(parser)
    add("--seconds", type=_seconds, help="the least length of a timed repeat (default: 1)")
    add("--repeats", type=positive_integer, metavar="N", help="timed repeats of each cell (default: 3)")
    add("--batches", type=positive_integer, metavar="N", help="batches that stand for the epoch (default: 16 a GPU)")
    add(
        "--no-cudnn-attention",
        action="store_true",
        default=None,
        help="run stock only with cuDNN attention off, rather than take the better of off and on",
    )
    common.add_compile(parser)


def _check(args: argparse.Namespace) -> Sequence[str]:
    refuse_flags(args, _NOT_APPLICABLE[args.framework].split())
    common.check_corpus(args)
    if args.framework == "neurst":
        _require_known(args, "models", _NEURST_MODELS)
        for name in ("models", "precision", "vocab_size"):
            if len(getattr(args, name) or ()) > 1:
                raise UserError(f"--framework neurst takes one value of --{name.replace('_', '-')} at a time")
        if args.data is None:
            raise UserError("--framework neurst needs --data, a folder with raw train.LANG files")
        return ()
    if args.framework == "hf":
        require("torch", "transformers", "accelerate")
        _require_known(args, "models", jobs.SHAPES)
        _require_known(args, "systems", jobs.SYSTEMS)
        if not _hf_combinations(args):
            raise UserError(
                "these lists leave no cell: only bart-large summarises, only Whisper transcribes, "
                "only stock and lsaccel generate, and only AdamW on text has a limit"
            )
        return ()
    require("torch", "fairseq")
    _require_known(args, "systems", _FAIRSEQ_SYSTEMS)
    for name in args.models or ():
        workload.find_model(name)
    if set(args.recipes or ()) - {UNMODIFIED} and set(args.systems or ()) - {"stock", "lsaccel"}:
        raise UserError("--recipes compares only the systems stock and lsaccel")
    if "amp" in (args.recipes or ()) and "bf16" in (args.precision or ()):
        raise UserError("the amp recipe is fairseq's --amp, which computes in fp16, so it has no bf16 cell")
    if args.recipes == ["muon"] and args.systems == ["stock"]:
        raise UserError("stock fairseq has no Muon")
    return common.FAIRSEQ


def _require_known(args: argparse.Namespace, flag: str, known: Sequence[str] | dict) -> None:
    if unknown := [name for name in getattr(args, flag) or () if name not in known]:
        raise UserError(f"--framework {args.framework} has the {flag} {', '.join(known)}, but not {unknown[0]}")


def _plan(args: argparse.Namespace, gpus: int, scratch: Path) -> list[Task]:
    """Under torchrun, each trainer is measured on one rank and on all of them."""
    if 0 < gpus < (local_ranks := int(os.environ.get("LOCAL_WORLD_SIZE", 1))):
        raise UserError(f"this machine has {local_ranks} ranks, but the number of its GPUs is {gpus}")
    timing = Timing(**{name: getattr(args, name) for name in Timing._fields if getattr(args, name) is not None})
    cells = (_hf_cells if args.framework == "hf" else _fairseq_cells)(args, gpus, scratch, timing)
    return [
        cell._replace(world_size=ranks).task()
        for cell in cells
        for ranks in dict.fromkeys([1, turn.launched_ranks()[1]])
        if _runs_on(cell, ranks)
    ]


def _runs_on(cell: Cell | jobs.HfCell, ranks: int) -> bool:
    job = jobs.JOBS[cell.job] if isinstance(cell, jobs.HfCell) else None
    if job and job.sharded:  # a single rank would play one of eight, which is no baseline for scaling
        return ranks == turn.launched_ranks()[1]
    return ranks == 1 or (cell.system in _TRAINERS and not (job and job.generates))


def _fairseq_cells(args: argparse.Namespace, gpus: int, scratch: Path, timing: Timing) -> list[Cell]:
    precisions, recipes = args.precision or ["fp16" if gpus else "fp32"], args.recipes or [UNMODIFIED]
    if set(args.systems or ()) & set(workload.FP8_SYSTEMS) and "fp32" in precisions:
        raise UserError("the systems in FP8 need --precision fp16 or bf16")
    corpus = common.make_corpus(args, gpus, scratch, args.vocab_size and min(args.vocab_size))
    folders = {size: with_vocabulary(corpus, size, scratch) for size in args.vocab_size or [corpus.vocabulary]}
    method = (timing, common.compile_mode(args, gpus), not args.no_cudnn_attention)
    return [
        Cell(system, model, tokens, folder, vocabulary, precision, frequency, 1, *method, recipe, corpus.description)
        for model in map(workload.find_model, args.models or (workload.GRID_MODELS if gpus else ["small"]))
        for precision in precisions
        for frequency in args.update_freq or [1]
        for vocabulary, folder in folders.items()
        for tokens in args.max_tokens or (workload.GRID_TOKENS if gpus else _CPU_TOKENS)
        for recipe in recipes
        for system in args.systems or (workload.SYSTEMS if recipes == [UNMODIFIED] else ("stock", "lsaccel"))
        if (system, recipe) != ("stock", "muon")
    ]


def _hf_combinations(args: argparse.Namespace) -> list[tuple[str, str, str]]:
    combinations = itertools.product(args.tasks or _HF_TASKS, args.models or _HF_MODELS, args.systems or _HF_SYSTEMS)
    return [combination for combination in combinations if jobs.has_cell(*combination)]


def _hf_cells(args: argparse.Namespace, gpus: int, scratch: Path, timing: Timing) -> list[jobs.HfCell]:
    corpus = common.make_corpus(args, gpus, scratch)
    return [
        jobs.HfCell(system, job, model, shape, sentences, corpus.stems, precision, timing, corpus.description)
        for precision in args.precision or ["bf16" if gpus else "fp32"]
        for job, model, system in _hf_combinations(args)
        for shape in [jobs.SHAPES[model] if gpus else jobs.SHAPES[model].small()]
        for sentences in args.sentences or [math.ceil(jobs.JOBS[job].sentences / (1 if gpus else _CPU_SHARE))]
    ]


def measure_with_neurst(args: argparse.Namespace, command: str) -> files.Results:
    """NeurST's environment has no PyTorch, and its runs are its own command's."""
    from lsaccel.bench.training.with_neurst import measure_neurst  # it needs NumPy, which `--help` does without

    (model,), (precision,) = args.models or ["6e6d"], args.precision or ["fp16"]
    rows = measure_neurst(
        args.data,
        (args.source_lang or "en", args.target_lang or "de"),
        args.max_tokens or workload.GRID_TOKENS,
        _NEURST_MODELS[model],
        workload.DTYPES[precision],
        (args.vocab_size or [workload.VOCABULARY])[0],
        report=remark,
    )
    device, versions = rows[0]["device"], {"tensorflow": rows[0]["tensorflow"]}
    results = files.new_results(command, {"device": device, "gpus": int(device != "CPU"), "versions": versions})
    for row in rows:
        status = OUT_OF_MEMORY if row["words_per_second"] is None else OK
        results["neurst"].append(row | {"model": model, "precision": precision, "status": status, "run": 0})
    return results


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 600:
        raise argparse.ArgumentTypeError(f"expected a number of seconds from 0 to 600, not {text!r}")
    return seconds


TRAIN = common.Benchmark("a toolkit's trainer, for every combination of the lists", _add_arguments, _check, _plan)
