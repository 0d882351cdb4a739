"""Turn raw parallel text into a SentencePiece model and a fairseq data folder.

A PREFIX names two files with one sentence a line (PREFIX.de and PREFIX.en), or one
file of pairs: PREFIX.tsv, .csv, .jsonl, .parquet, .tmx, a zip file from OPUS, or
PREFIX itself. With --lang-pairs, the names start with PREFIX.de-en and so on. Text
may be UTF-8 or UTF-16, and compressed with gzip, bzip2, xz or zstd.

examples:
  lsaccel prepare --source-lang de --target-lang en --trainpref train \\
      --validpref valid --vocab-size 8000 --destdir data-bin
  lsaccel prepare --lang-pairs de-en,fr-en --trainpref train --validpref valid --clean
  lsaccel prepare -s de -t en --trainpref general --trainpref medical.tmx:3 \\
      --vocab-from data-bin --destdir medical-bin
"""

import argparse
import re
from pathlib import Path

from lsaccel.cli.values import add_columns, add_encoding, positive_integer
from lsaccel.errors import UserError

_LEARNING_FLAGS = {
    "vocab_size": "--vocab-size",
    "character_coverage": "--character-coverage",
    "normalization": "--normalization",
    "byte_fallback": "--no-byte-fallback",
}
_LARGEST_WEIGHT = 1000


def _comma_separated(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def _weighted_prefix(text: str) -> tuple[Path, float]:
    match = re.fullmatch(r"(.+):(-?[\d.]*\d)", text)
    if match is None:
        return Path(text), 1.0
    if match[2].count(".") > 1 or not 0 < float(match[2]) <= _LARGEST_WEIGHT:
        raise argparse.ArgumentTypeError(f"a weight is above 0 and at most {_LARGEST_WEIGHT}, not {match[2]}")
    return Path(match[1]), float(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", "--source-lang", metavar="LANG", help="the language to translate from")
    add("-t", "--target-lang", metavar="LANG", help="the language to translate into")
    add(
        "--lang-pairs",
        type=_comma_separated,
        action="extend",
        default=[],
        metavar="PAIRS",
        help="instead of -s and -t, the directions of one multilingual model, as in de-en,fr-en",
    )
    add(
        "--trainpref",
        type=_weighted_prefix,
        action="append",
        default=[],
        metavar="PREFIX[:WEIGHT]",
        help="training text; repeat the flag for more. Each pair is stored WEIGHT times (default: 1)",
    )
    add("--validpref", type=Path, action="append", metavar="PREFIX", help="validation text, kept whole")
    add("--testpref", type=Path, action="append", metavar="PREFIX", help="test text, kept whole")
    add("--destdir", type=Path, default="data-bin", metavar="DIR", help="a new or empty folder (default: %(default)s)")
    add("--workers", type=positive_integer, metavar="N", help="processes (default: one for each core, up to 16)")
    add_columns(parser)
    add_encoding(parser)

    add = parser.add_argument_group("training pairs").add_argument
    add(
        "--clean",
        action="store_true",
        help="drop duplicates, untranslated copies, extreme length ratios and pairs of the validation or test set",
    )
    add(
        "--max-ratio",
        type=float,
        metavar="R",
        help="a length ratio is extreme at R times the usual one of its corpus (default: 3)",
    )
    add(
        "--max-length",
        type=positive_integer,
        metavar="N",
        help="drop training pairs with a side of more than N pieces (default: 250)",
    )

    add = parser.add_argument_group("vocabulary").add_argument
    add("--vocab-from", type=Path, metavar="DIR", help="reuse the vocabulary of prepared data or of a model folder")
    add("--vocab-size", type=positive_integer, metavar="N", help="BPE pieces, shared by all languages (default: 8000)")
    add(
        "--reserve",
        type=_comma_separated,
        action="extend",
        default=[],
        metavar="SYMBOLS",
        help="symbols that are always one piece, as in '<BT>,<formal>'",
    )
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
    filtering = {name: value for name in ("clean", "max_ratio", "max_length") if (value := getattr(args, name))}
    if filtering and not args.trainpref:
        flag = "--" + next(iter(filtering)).replace("_", "-")
        raise UserError(f"{flag} is for training text, and there is no --trainpref. Other text is kept whole")
    if args.max_ratio is not None and not args.max_ratio > 1:
        raise UserError(f"--max-ratio must be above 1, not {args.max_ratio}")

    from lsaccel.text.corpora import Weighted
    from lsaccel.text.prepare import prepare

    prepare(
        source_lang=args.source_lang,
        target_lang=args.target_lang,
        lang_pairs=args.lang_pairs,
        trainpref=[Weighted(*given) for given in args.trainpref],
        validpref=args.validpref,
        testpref=args.testpref,
        destdir=args.destdir,
        vocab_from=args.vocab_from,
        reserve=args.reserve,
        workers=args.workers,
        columns=args.columns,
        encoding=args.encoding,
        **learning,
        **filtering,
    )
    print(f"wrote {args.destdir}")
    return 0
