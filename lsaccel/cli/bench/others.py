"""`lsaccel bench all`, `generate`, `kernels` and `gla`: their flags, and the cells that these ask for."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from lsaccel.bench.generation.cells import SYSTEMS, GenerationCell
from lsaccel.bench.harness.workers import Task
from lsaccel.bench.kernels import grid
from lsaccel.bench.quality.recipes import CORPORA
from lsaccel.bench.suite import suite, time_to_bleu
from lsaccel.bench.training.corpus import with_vocabulary
from lsaccel.bench.training.workload import DTYPES, find_model
from lsaccel.cli.bench import common
from lsaccel.cli.bench.common import Benchmark, list_of, names_from, require
from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError

_SECTIONS = ("train", "start", "logged", "hf", "generate", "kernels", "gla", "quality")


def _all_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_corpus(parser)
    add = parser.add_argument
    add(
        "--bleu-data",
        type=list_of(lambda text: Path(text).resolve()),
        default=[],
        metavar="DIR,DIR",
        help=f"prepared folders named {' or '.join(CORPORA)}, for the time to BLEU (default: it is left out)",
    )
    add("--only", type=names_from(_SECTIONS), default=_SECTIONS, help=f"of {','.join(_SECTIONS)} (default: all)")


def _check_all(args: argparse.Namespace) -> Sequence[str]:
    common.check_corpus(args)
    for folder in args.bleu_data:
        _require_splits(folder)
        if folder.name not in CORPORA:
            raise UserError(f"--bleu-data has recipes for folders named {' and '.join(CORPORA)}, not {folder.name}")
    if args.only is not _SECTIONS and ("quality" in args.only) != bool(args.bleu_data):
        raise UserError("--only needs quality exactly when --bleu-data is given")
    with_fairseq, with_hf = not set(args.only) <= {"hf", "kernels", "gla"}, "hf" in args.only
    require("torch", *["fairseq"] * with_fairseq, *["transformers", "accelerate", "peft", "bitsandbytes"] * with_hf)
    return common.FAIRSEQ * with_fairseq


def _plan_all(args: argparse.Namespace, gpus: int, scratch: Path) -> list[Task]:
    corpus = common.make_corpus(args, gpus, scratch)
    tasks = suite(corpus, with_vocabulary(corpus, corpus.vocabulary, scratch), gpus > 0)
    tasks += [task for folder in args.bleu_data for task in time_to_bleu(folder)]
    return [task for task in tasks if task.section in args.only]


def _generate_arguments(parser: argparse.ArgumentParser) -> None:
    add, numbers = parser.add_argument, list_of(positive_integer)
    add("--systems", type=names_from(SYSTEMS), default=SYSTEMS, help="of stock,lsaccel (default: both)")
    add("--precision", type=names_from(DTYPES), help="of fp16,bf16,fp32 (default: fp16; fp32 on a CPU)")
    add("--sentences", type=numbers, metavar="N,N", help="in a timed batch (default: 1,32,400; none with --data)")
    add("--data", type=Path, metavar="DIR", help="a prepared folder with all three splits, to train on and translate")
    add("--epochs", type=positive_integer, metavar="N", help="that lsaccel trains on --data (default: 12)")
    add("--batch-size", type=numbers, metavar="N,N", help="of fairseq-generate on --data (default: 8,128)")


def _require_splits(folder: Path) -> None:
    if missing := [split for split in ("train", "valid", "test") if not any(folder.glob(f"{split}.*.idx"))]:
        raise UserError(f"{folder} has no binarised {missing[0]} split. `lsaccel prepare` makes all three")


def _check_generate(args: argparse.Namespace) -> Sequence[str]:
    require("torch", "fairseq")
    if args.data is None and (args.epochs is not None or args.batch_size is not None):
        raise UserError("--epochs and --batch-size apply only to --data, which is not given")
    if args.data is not None:
        _require_splits(args.data)
        if args.epochs == 1:
            raise UserError("--epochs must be at least 2, since the first is left out")
        if "lsaccel" not in args.systems or len(args.precision or ()) > 1:
            raise UserError("--data needs lsaccel among --systems, to train the model, and takes one --precision")
    return common.FAIRSEQ


def _plan_generate(args: argparse.Namespace, gpus: int, scratch: Path) -> list[Task]:
    precisions, corpus = args.precision or ["fp16" if gpus else "fp32"], common.seeded_corpus(gpus, scratch)
    model, data = find_model("6e6d" if gpus else "small"), with_vocabulary(corpus, corpus.vocabulary, scratch)
    tasks = [
        GenerationCell("search", system, model, precision, size, data).task()
        for precision in precisions
        for size in args.sentences or (() if args.data is not None else (1, 32, 400) if gpus else (1, 8))
        for system in args.systems
    ]
    runs = [("epoch", args.epochs or 12), *(("command", size) for size in args.batch_size or (8, 128))]
    model = find_model("iwslt" if gpus else "small")
    return tasks + [
        GenerationCell(kind, system, model, precisions[0], size, args.data.resolve(), scratch).task()
        for kind, size in (runs if args.data is not None else ())
        for system in args.systems
    ]


def _kernels_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--groups", type=names_from(grid.GROUPS), default=grid.GROUPS, help=f"of {','.join(grid.GROUPS)} (default: all)"
    )
    add("--precision", type=names_from(DTYPES), default=["fp16"], help="of fp16,bf16,fp32 (default: fp16)")
    add("--repeats", type=positive_integer, default=7, metavar="N", help="timed replays (default: 7)")
    common.add_compile(parser)


def _check_torch(args: argparse.Namespace) -> Sequence[str]:
    require("torch")
    return ()


def _plan_kernels(args: argparse.Namespace, gpus: int, scratch: Path) -> list[Task]:
    return [
        grid.KernelCell(group, sizes, precision, common.compile_mode(args, gpus), args.repeats).task()
        for group in args.groups
        for precision in args.precision
        for sizes in (grid.GROUPS[group][1] if gpus else [grid.GROUPS[group][0]])
    ]


def _gla_arguments(parser: argparse.ArgumentParser) -> None:
    add, lengths = parser.add_argument, list(map(str, grid.LENGTHS))
    add("--kinds", type=names_from(grid.KINDS), default=grid.KINDS, help=f"of {','.join(grid.KINDS)} (default: all)")
    add("--lengths", type=names_from(lengths), metavar="N,N", help="powers of two from 32 to 16384 (default: all)")
    add("--precision", choices=DTYPES, help="(default: bf16; fp32 on a CPU)")


def _plan_gla(args: argparse.Namespace, gpus: int, scratch: Path) -> list[Task]:
    model, precision = (grid.LANGUAGE_MODEL, "bf16") if gpus else (grid.SMALL_MODEL, "fp32")
    return [
        grid.LengthCell(kind, system, model, length, args.precision or precision).task()
        for kind in args.kinds
        for length in sorted(map(int, args.lengths or (grid.LENGTHS if gpus else (32, 128))))
        for system in ("gla", "lsaccel", *["pytorch"] * (kind == "op"))
    ]


ALL = Benchmark("everything that docs/performance.md shows", _all_arguments, _check_all, _plan_all)
GENERATE = Benchmark(
    "beam search and, with --data, whole epochs and fairseq-generate",
    _generate_arguments,
    _check_generate,
    _plan_generate,
)
KERNELS = Benchmark("lsaccel.nn.functional beside PyTorch's", _kernels_arguments, _check_torch, _plan_kernels)
GLA = Benchmark("gated linear attention beside softmax attention, by length", _gla_arguments, _check_torch, _plan_gla)
