"""Turn raw parallel text into a SentencePiece model and a fairseq data folder.

A PREFIX names two files with one sentence a line (PREFIX.de and PREFIX.en), or a
table of two tab-separated columns (PREFIX.tsv, or PREFIX itself). Files may be
UTF-8 or UTF-16, and compressed with gzip, bzip2 or xz.

example:
  lsaccel prepare --source-lang de --target-lang en --trainpref train \\
      --validpref valid --vocab-size 8000 --destdir data-bin
"""

import argparse
from pathlib import Path

from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", "--source-lang", required=True, metavar="LANG", help="the language to translate from")
    add("-t", "--target-lang", required=True, metavar="LANG", help="the language to translate into")
    add("--trainpref", required=True, type=Path, metavar="PREFIX", help="training text; the vocabulary comes from it")
    add("--validpref", type=Path, metavar="PREFIX", help="validation text, kept whole")
    add("--testpref", type=Path, metavar="PREFIX", help="test text, kept whole")
    add("--destdir", type=Path, default="data-bin", metavar="DIR", help="a new or empty folder (default: %(default)s)")
    add(
        "--vocab-size",
        type=positive_integer,
        default=8000,
        metavar="N",
        help="BPE pieces, shared by both languages (default: %(default)s)",
    )
    add(
        "--max-length",
        type=positive_integer,
        default=250,
        metavar="N",
        help="drop training pairs with a side of more than N pieces (default: %(default)s)",
    )
    add(
        "--character-coverage",
        type=float,
        default=1.0,
        metavar="SHARE",
        help="share of the text whose characters get pieces; 0.9995 suits Chinese or noisy text (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if not 0.98 <= args.character_coverage <= 1:
        raise UserError(f"--character-coverage must be from 0.98 to 1, not {args.character_coverage}")

    from lsaccel.text.prepare import prepare

    prepare(
        source_lang=args.source_lang,
        target_lang=args.target_lang,
        trainpref=args.trainpref,
        validpref=args.validpref,
        testpref=args.testpref,
        destdir=args.destdir,
        vocab_size=args.vocab_size,
        max_length=args.max_length,
        character_coverage=args.character_coverage,
    )
    print(f"wrote {args.destdir}")
    return 0
