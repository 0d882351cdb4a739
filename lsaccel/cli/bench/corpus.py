"""The sentences that `lsaccel bench train` was asked to train on."""

from __future__ import annotations

import argparse
from pathlib import Path

from lsaccel.bench.training import corpus as corpora
from lsaccel.bench.training import workload
from lsaccel.errors import UserError

_SEEDED_PAIRS, _CPU_PAIRS, _CPU_VOCABULARY = 28000, 2000, 1024


def check_corpus_arguments(args: argparse.Namespace) -> None:
    if (args.source_lang is None) != (args.target_lang is None):
        raise UserError("give both --source-lang and --target-lang, or neither")
    if args.data is None and args.source_lang is not None:
        raise UserError("--source-lang and --target-lang name the files in --data, which is not given")
    if (args.data is None or corpora.is_prepared(args.data)) and args.repeat is not None:
        raise UserError("--repeat applies only to raw text in --data")


def make_corpus(args: argparse.Namespace, gpus: int, scratch: Path) -> corpora.Corpus:
    languages = (args.source_lang, args.target_lang) if args.source_lang else None
    smallest = min(args.vocab_size or [workload.VOCABULARY if gpus else _CPU_VOCABULARY])
    if args.data is None:
        return corpora.seeded_corpus(scratch / "corpus", smallest, _SEEDED_PAIRS if gpus else _CPU_PAIRS)
    if corpora.is_prepared(args.data):
        return corpora.prepared_corpus(args.data, languages)
    pieces = min(smallest, workload.VOCABULARY)
    return corpora.raw_corpus(args.data, languages or ("en", "de"), scratch / "corpus", pieces, args.repeat or 1)
