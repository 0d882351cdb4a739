"""Turn raw parallel text into a SentencePiece model and a fairseq data folder.

A PREFIX names two files with one sentence a line (PREFIX.de and PREFIX.en), or one
table (PREFIX.tsv, PREFIX.csv, PREFIX.jsonl, or PREFIX itself). Files may be UTF-8 or
UTF-16, and compressed with gzip, bzip2, xz or zstd.

examples:
  lsaccel prepare --source-lang de --target-lang en --trainpref train \\
      --validpref valid --vocab-size 8000 --destdir data-bin
  lsaccel prepare -s de -t en --trainpref medical.csv --vocab-from data-bin --destdir medical-bin
"""

import argparse
from pathlib import Path

from lsaccel.cli.values import add_columns, add_encoding, positive_integer
from lsaccel.errors import UserError

_LEARNING_FLAGS = {
    "vocab_size": "--vocab-size",
    "character_coverage": "--character-coverage",
    "normalization": "--normalization",
    "byte_fallback": "--no-byte-fallback",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", "--source-lang", required=True, metavar="LANG", help="the language to translate from")
    add("-t", "--target-lang", required=True, metavar="LANG", help="the language to translate into")
    add("--trainpref", required=True, type=Path, metavar="PREFIX", help="training text; the vocabulary comes from it")
    add("--validpref", type=Path, metavar="PREFIX", help="validation text, kept whole")
    add("--testpref", type=Path, metavar="PREFIX", help="test text, kept whole")
    add("--destdir", type=Path, default="data-bin", metavar="DIR", help="a new or empty folder (default: %(default)s)")
    add(
        "--max-length",
        type=positive_integer,
        default=250,
        metavar="N",
        help="drop training pairs with a side of more than N pieces (default: %(default)s)",
    )
    add_columns(parser)
    add_encoding(parser)

    add = parser.add_argument_group("vocabulary").add_argument
    add("--vocab-from", type=Path, metavar="DIR", help="reuse the vocabulary of prepared data or of a model folder")
    add("--vocab-size", type=positive_integer, metavar="N", help="BPE pieces, shared by both languages (default: 8000)")
    add(
        "--character-coverage",
        type=float,
        metavar="SHARE",
        help="share of the text whose characters get pieces; 0.9995 suits Chinese or noisy text (default: 1)",
    )
    add(
        "--normalization",
        type=str.lower,
        choices=["nfc", "nfkc"],
        help="nfkc also turns full-width forms, ligatures and the like into plain ones, for good (default: nfc)",
    )
    add(
        "--no-byte-fallback",
        dest="byte_fallback",
        action="store_false",
        default=None,
        help="make a character without a piece <unk>, instead of spelling it in bytes",
    )


def run(args: argparse.Namespace) -> int:
    learning = {name: value for name in _LEARNING_FLAGS if (value := getattr(args, name)) is not None}
    if args.vocab_from and learning:
        flag = _LEARNING_FLAGS[next(iter(learning))]
        raise UserError(f"{flag} is for learning a vocabulary, and --vocab-from reuses one. Drop one of them")
    if not 0.98 <= learning.get("character_coverage", 1) <= 1:
        raise UserError(f"--character-coverage must be from 0.98 to 1, not {args.character_coverage}")

    from lsaccel.text.prepare import prepare

    prepare(
        source_lang=args.source_lang,
        target_lang=args.target_lang,
        trainpref=args.trainpref,
        validpref=args.validpref,
        testpref=args.testpref,
        destdir=args.destdir,
        vocab_from=args.vocab_from,
        max_length=args.max_length,
        columns=args.columns,
        encoding=args.encoding,
        **learning,
    )
    print(f"wrote {args.destdir}")
    return 0
