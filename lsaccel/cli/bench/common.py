"""Flags and checks that several benchmarks share."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from lsaccel.bench.harness.workers import Task
from lsaccel.bench.training import corpus as corpora
from lsaccel.bench.training.workload import COMPILE_MODES, VOCABULARY
from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError

Value = TypeVar("Value")

# What the workers' parent imports for them all, besides torch. CUDA does not survive a fork, so transformers cannot be
# here: it imports whichever optional packages it finds, and some of those start CUDA.
FAIRSEQ = ("fairseq_cli.train",)
_SEEDED_PAIRS, _CPU_PAIRS, _CPU_VOCABULARY = 28000, 2000, 1024


class Benchmark(NamedTuple):
    summary: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    # Refuses whatever can be refused before PyTorch has started, and names the modules to import ahead.
    check: Callable[[argparse.Namespace], Sequence[str]]
    plan: Callable[[argparse.Namespace, int, Path], list[Task]]  # of the number of GPUs and a scratch folder


def list_of(convert: Callable[[str], Value]) -> Callable[[str], list[Value]]:
    return lambda text: list(dict.fromkeys(convert(word.strip()) for word in text.split(",")))


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def checked(word: str) -> str:
        if word not in known:
            raise argparse.ArgumentTypeError(f"expected some of {','.join(known)}, not {word!r}")
        return word

    return list_of(checked)


def add_compile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--compile",
        choices=COMPILE_MODES,
        help="torch.compile for PyTorch: for each shape, for all at once, or not (default: static; off on a CPU)",
    )


def compile_mode(args: argparse.Namespace, gpus: int) -> str:
    return args.compile or ("static" if gpus else "off")


def require(*packages: str) -> None:
    """Raises as importing them would, without the seconds that this takes."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"No module named {package!r}", name=package)


def refuse_flags(args: argparse.Namespace, names: Iterable[str]) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} does not apply to --framework {args.framework}")


def add_corpus(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        metavar="DIR",
        help="a binarised fairseq folder, or one with raw train.LANG files (default: seeded, news-like sentences)",
    )
    add("-s", "--source-lang", metavar="LANG", help="(default: a binarised folder's own, or else en)")
    add("-t", "--target-lang", metavar="LANG", help="(default: a binarised folder's own, or else de)")
    add("--repeat", type=positive_integer, metavar="N", help="copies of --data, so that it pads like a large corpus")


def check_corpus(args: argparse.Namespace) -> None:
    if (args.source_lang is None) != (args.target_lang is None):
        raise UserError("give both --source-lang and --target-lang, or neither")
    if args.data is None and (args.source_lang or args.repeat):
        raise UserError("--source-lang, --target-lang and --repeat apply only to --data, which is not given")
    if args.data is not None and not args.data.is_dir():
        raise UserError(f"{args.data} is not a folder")


def seeded_corpus(gpus: int, scratch: Path, vocabulary: int | None = None) -> corpora.Corpus:
    vocabulary = vocabulary or (VOCABULARY if gpus else _CPU_VOCABULARY)
    return corpora.seeded_corpus(scratch / "corpus", vocabulary, _SEEDED_PAIRS if gpus else _CPU_PAIRS)


def make_corpus(args: argparse.Namespace, gpus: int, scratch: Path, vocabulary: int | None = None) -> corpora.Corpus:
    languages = (args.source_lang, args.target_lang) if args.source_lang else None
    if args.data is None:
        return seeded_corpus(gpus, scratch, vocabulary)
    if any(args.data.glob("train.*.idx")):
        corpus = corpora.prepared_corpus(args.data, languages)
    else:
        pieces = min(vocabulary or (VOCABULARY if gpus else _CPU_VOCABULARY), VOCABULARY)
        corpus = corpora.raw_corpus(args.data, languages or ("en", "de"), scratch / "corpus", pieces)
    return corpora.repeated(corpus, args.repeat, scratch) if (args.repeat or 1) > 1 else corpus
