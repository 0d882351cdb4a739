"""Measure training, generation and kernel times, against stock fairseq and PyTorch at their best.

Each prints Markdown tables, and writes JSON and a plot. Without a GPU the sizes are small and the figures the CPU's.

examples:
  lsaccel bench train --models 6e6d --max-tokens 512,4096 --systems stock,lsaccel
  lsaccel bench train --data corpus -s en -t de --repeat 32
  lsaccel bench train --framework hf --models opus-mt --tasks translation
  lsaccel bench generate --data multi30k-bin
  lsaccel bench kernels --groups dropout,softmax
  lsaccel bench gla --kinds op,decoding --lengths 128,4096
  lsaccel bench report bench-train.json bench-kernels.json --plot speed.png
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import shlex
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from lsaccel.bench.generation import cells as generation
from lsaccel.bench.kernels.grid import GROUPS, kernel_cells
from lsaccel.bench.linear_attention import cells as linear_attention
from lsaccel.bench.report import results as files
from lsaccel.bench.report.tables import render
from lsaccel.bench.training import corpus as corpora
from lsaccel.bench.training import workload
from lsaccel.bench.training.recipes import RECIPES, UNMODIFIED
from lsaccel.bench.training.with_hf import cells as hf
from lsaccel.bench.training.workload import Cell, Timing
from lsaccel.cli import bench_hf
from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError

_SEEDED_PAIRS, _CPU_PAIRS, _CPU_VOCABULARY, _CPU_TOKENS = 28000, 2000, 1024, (256, 512)
_FAIRSEQ_ONLY = (
    *("systems", "recipes", "update_freq", "distributed_world_size", "repeat"),
    *("seconds", "repeats", "batches", "compile", "no_cudnn_attention"),
)
_RECIPE_SYSTEMS = ("stock", "lsaccel")
_PACKAGES = {"fairseq": ("fairseq",), "hf": ("transformers", "accelerate")}
_NEURST_MODELS = {"6e6d": "transformer_big", "base": "transformer_base", "small": "transformer_64_1e_1d_4h"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="benchmark", metavar="BENCHMARK", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    train = command("train", "words per second through a toolkit's trainer, for every combination of the lists")
    _add_training_arguments(train)
    kernels = command("kernels", "each kernel's time and bandwidth, beside PyTorch eager and compiled")
    kernels.add_argument("--groups", type=_names(GROUPS), default=GROUPS, help=f"of {','.join(GROUPS)} (default: all)")
    kernels.add_argument(
        "--precision", type=_names(workload.DTYPES), help="of fp16,bf16,fp32 (default: fp16, and fp32 for some)"
    )
    kernels.add_argument("--repeats", type=positive_integer, default=7, metavar="N", help="timed replays (default: 7)")
    generate = command("generate", "beam search and, with --data, whole epochs and fairseq-generate")
    _add_generation_arguments(generate)
    gla = command("gla", "gated linear attention beside softmax attention, and the length from which it wins")
    _add_linear_attention_arguments(gla)
    for each in (train, kernels):
        each.add_argument(
            "--compile",
            choices=workload.COMPILE_MODES,
            help="torch.compile for PyTorch: for each shape, for all at once, or not (default: static; off on a CPU)",
        )
    for each in (train, kernels, generate, gla):
        each.add_argument("--output", type=Path, metavar="FILE.json", help="the plot goes beside it, as FILE.png")
    report = command("report", "merge results files, print their tables and draw the headline plot")
    report.add_argument("files", nargs="+", type=Path, metavar="FILE.json", help="a later cell replaces an earlier one")
    report.add_argument("--output", type=Path, metavar="FILE.json", help="write the merged results")
    report.add_argument("--plot", type=Path, metavar="IMAGE", help="draw the fullest workload, as .png, .svg or .pdf")


def _add_training_arguments(parser: argparse.ArgumentParser) -> None:
    add, numbers = parser.add_argument, _list_of(positive_integer)
    add("--framework", choices=("fairseq", "hf", "neurst"), default="fairseq", help="(default: fairseq)")
    add(
        "--systems",
        type=_names(workload.ALL_SYSTEMS | hf.SYSTEMS),
        help=f"of {','.join(workload.ALL_SYSTEMS)} (default: all but the two in FP8); "
        f"for hf, of {','.join(hf.SYSTEMS)} (default: all but compiled)",
    )
    add("--tasks", type=_names(hf.SENTENCES), help=f"for hf, of {','.join(hf.SENTENCES)} (default: all)")
    add(
        "--models",
        type=_list_of(str),
        help="Transformer-big's depths, or base, iwslt, small (default: 6e6d,12e12d,24e24d; small on a CPU); "
        f"for hf, of {','.join(hf.SHAPES)} (default: all)",
    )
    add("--recipes", type=_names(RECIPES), help=f"changes to the run, of {','.join(RECIPES)} (default: unmodified)")
    add("--max-tokens", type=numbers, metavar="N,N", help="(default: 512,1024,2048,4096,8192,15000)")
    add(
        "--precision",
        type=_names(workload.DTYPES),
        help="of fp16,bf16,fp32 (default: fp16; for hf bf16; fp32 on a CPU)",
    )
    add("--update-freq", type=numbers, metavar="N,N", help="batches in an update (default: 1)")
    add("--vocab-size", type=numbers, metavar="N,N", help="(default: a prepared corpus's own, or else 32768)")
    add("--distributed-world-size", type=positive_integer, metavar="N", help="GPUs of this machine (default: 1)")
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="a binarised fairseq folder, or one with raw train.LANG files (default: seeded, news-like sentences)",
    )
    add("-s", "--source-lang", metavar="LANG", help="(default: a binarised folder's own, or else en)")
    add("-t", "--target-lang", metavar="LANG", help="(default: a binarised folder's own, or else de)")
    add("--repeat", type=positive_integer, metavar="N", help="copies of raw text, so that it pads like a large corpus")
    add("--seconds", type=_seconds, help="the least length of a timed repeat (default: 1)")
    add("--repeats", type=positive_integer, metavar="N", help="timed repeats of each cell (default: 3)")
    add("--batches", type=positive_integer, metavar="N", help="batches that stand for the epoch (default: 16 a GPU)")
    add(
        "--no-cudnn-attention",
        action="store_true",
        default=None,
        help="run stock only with cuDNN attention off, rather than take the better of off and on",
    )


def _add_generation_arguments(parser: argparse.ArgumentParser) -> None:
    add, numbers = parser.add_argument, _list_of(positive_integer)
    add(
        "--systems",
        type=_names(generation.SYSTEMS),
        default=generation.SYSTEMS,
        help="of stock,lsaccel (default: both)",
    )
    add("--precision", type=_names(workload.DTYPES), help="of fp16,bf16,fp32 (default: fp16; fp32 on a CPU)")
    add("--sentences", type=numbers, metavar="N,N", help="in a timed batch (default: 1,32,400; none with --data)")
    add("--data", type=Path, metavar="DIR", help="a prepared folder with all three splits, to train on and translate")
    add("--epochs", type=positive_integer, metavar="N", help="that lsaccel trains on --data (default: 12)")
    add("--batch-size", type=numbers, metavar="N,N", help="of fairseq-generate on --data (default: 8,128)")


def _add_linear_attention_arguments(parser: argparse.ArgumentParser) -> None:
    add, kinds, lengths = parser.add_argument, linear_attention.KINDS, list(map(str, linear_attention.LENGTHS))
    add("--kinds", type=_names(kinds), default=kinds, help=f"of {','.join(kinds)} (default: all)")
    add("--lengths", type=_names(lengths), metavar="N,N", help="powers of two from 32 to 16384 (default: all)")
    add("--precision", choices=workload.DTYPES, help="(default: bf16; fp32 on a CPU)")


def run(args: argparse.Namespace) -> int:
    if args.benchmark == "report":
        return _report(args)
    output = files.free_path(args.output, f"bench-{args.benchmark}")
    command = shlex.join(["lsaccel", "bench", *itertools.dropwhile(lambda word: word != args.benchmark, sys.argv)])
    measure = _measure_neurst if getattr(args, "framework", None) == "neurst" else _measure
    results = measure(args, command, output)
    print(render(results), end="")

    from lsaccel.bench.harness.running import count_failures
    from lsaccel.text.progress import remark

    remark(f"wrote {output}")
    if importlib.util.find_spec("matplotlib") is None:
        remark(f"for a plot, install matplotlib and run: lsaccel bench report {output} --plot IMAGE.png")
    elif importlib.import_module("lsaccel.bench.report.plot").draw(results, output.with_suffix(".png")):
        remark(f"wrote {output.with_suffix('.png')}")
    if failures := count_failures(results):
        raise UserError(f"{failures} of the cells failed; their errors are above, and in {output}")
    return 0


def _measure(args: argparse.Namespace, command: str, output: Path) -> files.Results:
    from lsaccel.bench.harness.running import run_cells
    from lsaccel.bench.harness.workers import Crew
    from lsaccel.text.progress import remark

    framework = getattr(args, "framework", "fairseq")
    for package in ("torch",) if args.benchmark in ("kernels", "gla") else ("torch", *_PACKAGES[framework]):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    if args.benchmark == "train":
        _check_training_arguments(args)
    if args.benchmark == "generate":
        _check_generation_arguments(args)
    with tempfile.TemporaryDirectory(prefix="lsaccel-bench-") as scratch:
        crew = Crew(Path(scratch), remark)
        machine = crew.describe_machine()
        if not machine["gpus"]:
            remark("there is no GPU, so these will be CPU figures")
        if args.benchmark == "generate":
            return run_cells(
                crew, machine, _generation_cells(args, machine["gpus"], Path(scratch)), "", command, output
            )
        if args.benchmark == "gla":
            lengths, small = list(map(int, args.lengths or ())), not machine["gpus"]
            precision = args.precision or ("fp32" if small else "bf16")
            by_length = linear_attention.length_cells(args.kinds, lengths, precision, small)
            return run_cells(crew, machine, by_length, "", command, output)
        compile_mode = args.compile or ("static" if machine["gpus"] else "off")
        cells: list[Any]
        if framework == "hf":
            sentences = _corpus(args, machine["gpus"], Path(scratch))
            cells = bench_hf.plan_cells(args, bool(machine["gpus"]), sentences.stems, _timing(args))
            corpus = sentences.description
        elif args.benchmark == "train":
            cells, corpus = _training_cells(args, machine["gpus"], compile_mode, Path(scratch))
        else:
            cells, corpus = kernel_cells(args.groups, args.precision, small=not machine["gpus"]), ""
            cells = [cell._replace(compile_mode=compile_mode, repeats=args.repeats) for cell in cells]
        return run_cells(crew, machine, cells, corpus, command, output)


def _check_training_arguments(args: argparse.Namespace) -> None:
    """Whatever can be refused before PyTorch has started."""
    if args.framework == "hf":
        bench_hf.check_arguments(args)
    elif args.tasks or "compiled" in (args.systems or ()):
        raise UserError("--tasks and the system compiled apply only to --framework hf")
    else:
        for name in args.models or ():
            workload.find_model(name)
    if set(args.recipes or ()) - {UNMODIFIED}:
        if set(args.systems or ()) - set(_RECIPE_SYSTEMS):
            raise UserError(f"--recipes compares only the systems {' and '.join(_RECIPE_SYSTEMS)}")
        if "amp" in args.recipes and "bf16" in (args.precision or ()):
            raise UserError("the amp recipe is fairseq's --amp, which computes in fp16, so it has no bf16 cell")
    if (args.source_lang is None) != (args.target_lang is None):
        raise UserError("give both --source-lang and --target-lang, or neither")
    if args.data is None and args.source_lang is not None:
        raise UserError("--source-lang and --target-lang name the files in --data, which is not given")
    if (args.data is None or corpora.is_prepared(args.data)) and args.repeat is not None:
        raise UserError("--repeat applies only to raw text in --data")


def _check_generation_arguments(args: argparse.Namespace) -> None:
    if args.data is None:
        if args.epochs is not None or args.batch_size is not None:
            raise UserError("--epochs and --batch-size apply only to --data, which is not given")
        return
    if missing := [split for split in ("train", "valid", "test") if not any(args.data.glob(f"{split}.*.idx"))]:
        raise UserError(f"{args.data} has no binarised {missing[0]} split. `lsaccel prepare` makes all three")
    if args.epochs == 1:
        raise UserError("--epochs must be at least 2, since the first is left out")
    if "lsaccel" not in args.systems or len(args.precision or ()) > 1:
        raise UserError("--data needs lsaccel among --systems, to train the model, and takes one --precision")


def _generation_cells(args: argparse.Namespace, gpus: int, scratch: Path) -> list[generation.Cell]:
    precisions = args.precision or ["fp16" if gpus else "fp32"]
    sentences = args.sentences or (() if args.data is not None else (1, 32, 400) if gpus else (1, 8))
    cells = generation.search_cells(precisions, sentences, args.systems, small=not gpus)
    if args.data is not None:
        sizes = (args.epochs or 12, args.batch_size or (8, 128))
        cells += generation.whole_run_cells(args.data.resolve(), scratch, precisions[0], *sizes, args.systems, not gpus)
    return cells


def _corpus(args: argparse.Namespace, gpus: int, scratch: Path) -> corpora.Corpus:
    languages = (args.source_lang, args.target_lang) if args.source_lang else None
    smallest = min(args.vocab_size or [workload.VOCABULARY if gpus else _CPU_VOCABULARY])
    if args.data is None:
        return corpora.seeded_corpus(scratch / "corpus", smallest, _SEEDED_PAIRS if gpus else _CPU_PAIRS)
    if corpora.is_prepared(args.data):
        return corpora.prepared_corpus(args.data, languages)
    pieces = min(smallest, workload.VOCABULARY)
    return corpora.raw_corpus(args.data, languages or ("en", "de"), scratch / "corpus", pieces, args.repeat or 1)


def _timing(args: argparse.Namespace) -> Timing:
    return Timing(**{name: getattr(args, name) for name in Timing._fields if getattr(args, name) is not None})


def _training_cells(args: argparse.Namespace, gpus: int, compile_mode: str, scratch: Path) -> tuple[list[Cell], str]:
    world_size = args.distributed_world_size or 1
    if 0 < gpus < world_size:
        raise UserError(f"--distributed-world-size is {world_size}, but the number of GPUs is {gpus}")
    corpus = _corpus(args, gpus, scratch)
    folders = {size: corpora.with_vocabulary(corpus, size, scratch) for size in args.vocab_size or [corpus.vocabulary]}
    if set(args.systems or ()) & set(workload.FP8_SYSTEMS) and "fp32" in (
        args.precision or ["fp16" if gpus else "fp32"]
    ):
        raise UserError("the systems in FP8 need --precision fp16 or bf16")
    shared = (world_size, _timing(args), compile_mode, not args.no_cudnn_attention)
    recipes = args.recipes or [UNMODIFIED]
    cells = [
        Cell(
            system,
            workload.find_model(model),
            tokens,
            folders[vocabulary],
            vocabulary,
            precision,
            frequency,
            *shared,
            recipe,
        )
        for model in args.models or (workload.GRID_MODELS if gpus else ["small"])
        for precision in args.precision or ["fp16" if gpus else "fp32"]
        for frequency in args.update_freq or [1]
        for vocabulary in folders
        for tokens in args.max_tokens or (workload.GRID_TOKENS if gpus else _CPU_TOKENS)
        for recipe in recipes
        for system in args.systems or (workload.SYSTEMS if recipes == [UNMODIFIED] else _RECIPE_SYSTEMS)
    ]
    return cells, corpus.description


def _measure_neurst(args: argparse.Namespace, command: str, output: Path) -> files.Results:
    from lsaccel.bench.harness.running import describe_run
    from lsaccel.bench.training.with_neurst import measure_neurst
    from lsaccel.text.progress import remark

    for name in _FAIRSEQ_ONLY:
        if getattr(args, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} does not apply to --framework neurst")
    for name in ("models", "precision", "vocab_size"):
        if len(getattr(args, name) or ()) > 1:
            raise UserError(f"--framework neurst takes one value of --{name.replace('_', '-')} at a time")
    (model,), (precision,) = args.models or ["6e6d"], args.precision or ["fp16"]
    if model not in _NEURST_MODELS:
        raise UserError(f"--framework neurst has the models {', '.join(_NEURST_MODELS)}, but not {model}")
    if args.data is None:
        raise UserError("--framework neurst needs --data, a folder with raw train.LANG files")
    _check_training_arguments(args)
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
    results = files.new_results(
        describe_run(command, {"device": device, "gpus": int(device != "CPU"), "versions": versions})
    )
    results["neurst"] = [row | {"model": model, "precision": precision, "run": 0} for row in rows]
    files.save(results, output)
    return results


def _report(args: argparse.Namespace) -> int:
    results = files.merge([files.load(path) for path in args.files])
    if args.plot is not None:
        if args.plot.suffix not in (".png", ".svg", ".pdf"):
            raise UserError(f"--plot must end in .png, .svg or .pdf, and {args.plot} does not")
        if importlib.util.find_spec("matplotlib") is None:
            raise UserError("--plot needs matplotlib. Install it with: uv pip install matplotlib")
    if args.output is not None:
        files.save(results, files.free_path(args.output, ""))
    if args.plot is not None and not importlib.import_module("lsaccel.bench.report.plot").draw(
        results, args.plot, True
    ):
        raise UserError("there is no finished fairseq or kernel cell to plot")
    print(render(results), end="")
    return 0


def _list_of(convert: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: list(dict.fromkeys(convert(word.strip()) for word in text.split(",")))


def _names(known: Collection[str]) -> Callable[[str], list[str]]:
    def checked(word: str) -> str:
        if word not in known:
            raise argparse.ArgumentTypeError(f"expected some of {','.join(known)}, not {word!r}")
        return word

    return _list_of(checked)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= 600:
        raise argparse.ArgumentTypeError(f"expected a number of seconds from 0 to 600, not {text!r}")
    return seconds
