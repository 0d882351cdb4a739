"""Translate raw sentences with a checkpoint: one line out for each line in.

The vocabulary and the SentencePiece model come from the data folder that the checkpoint
was trained on, or from the checkpoint's own folder if you copy them there.

examples:
  echo 'A dog runs.' | lsaccel translate checkpoints
  lsaccel translate checkpoints/checkpoint_last.pt test.en --reference test.de --output hypotheses.de
"""

import argparse
import contextlib
import io
import logging
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from lsaccel.cli.values import positive_integer
from lsaccel.errors import UserError
from lsaccel.text.parallel import align
from lsaccel.text.reading import clean, stream_lines

if TYPE_CHECKING:
    from lsaccel.text.translator import Translator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a checkpoint, or a folder with checkpoint_best.pt")
    add("input", nargs="?", default="-", metavar="FILE", help="one sentence a line (default: standard input)")
    add("-o", "--output", type=Path, metavar="FILE", help="write the translations here, not to standard output")
    add(
        "--reference",
        type=Path,
        metavar="FILE",
        help="print sacreBLEU against these translations: to standard output with --output, else to standard error",
    )
    add(
        "--tokenize", choices=["13a", "intl", "char", "zh", "none"], help="sacreBLEU's tokenizer (default: by language)"
    )
    add("--data", type=Path, metavar="DIR", help="the data folder, if it has moved")
    add(
        "--sentencepiece-model", type=Path, metavar="FILE", help="for a data folder that `lsaccel prepare` did not make"
    )
    add("--user-dir", type=Path, metavar="DIR", help="your own fairseq extensions, if the checkpoint needs them")
    add("--beam", type=positive_integer, default=5, metavar="N", help="beam size (default: %(default)s)")
    add("--lenpen", type=float, default=1.0, metavar="X", help="above 1 favours longer output (default: %(default)s)")
    add("--max-tokens", type=positive_integer, default=4096, metavar="N", help="batch size (default: %(default)s)")
    add("--cpu", action="store_true", help="do not use the GPU")
    precision = parser.add_mutually_exclusive_group()
    for name in ("fp16", "bf16"):
        precision.add_argument(
            f"--{name}", dest="precision", action="store_const", const=name, default="fp32", help=f"compute in {name}"
        )


def run(args: argparse.Namespace) -> int:
    from lsaccel.text.locating import find_checkpoint
    from lsaccel.text.scoring import Scorer

    _check_options(args)
    checkpoint = find_checkpoint(args.checkpoint)
    with _open_input(args.input) as (stream, name):
        lines: Iterable[str] = stream_lines(stream, name)
        total, references = None, None
        if args.reference or stream.seekable():
            # Read it all now, so that a fault in it is reported before the model is loaded.
            lines = list(lines)
            total = len(lines)
            references = _read_references(args.reference, lines, name) if args.reference else None
        translator = _load_translator(checkpoint, args)
        scorer = Scorer(translator.target_lang, args.tokenize) if references else None
        translations: list[str] = []
        with _open_output(args.output) as output:
            for batch in translator.translate(lines, total, buffer_lines=1 if stream.isatty() else 2000):
                output.write("".join(f"{line}\n" for line in batch).encode())
                output.flush()
                if scorer:
                    translations += batch
    if scorer and references:
        print(
            scorer.report(translations[: len(references)], references), file=sys.stdout if args.output else sys.stderr
        )
    return 0


def _check_options(args: argparse.Namespace) -> None:
    if not math.isfinite(args.lenpen):
        raise UserError(f"--lenpen must be a finite number, not {args.lenpen}")
    if args.tokenize and not args.reference:
        raise UserError("--tokenize is for scoring, and needs --reference")
    if args.output is None:
        return
    if args.output.is_dir() or not args.output.parent.is_dir():
        raise UserError(f"--output {args.output} must name a file in a folder that exists")
    inputs = ("/dev/stdin" if args.input == "-" else args.input, args.reference, args.checkpoint)
    if args.output.is_file() and any(path and Path(path).exists() and args.output.samefile(path) for path in inputs):
        raise UserError(f"--output {args.output} would overwrite one of the inputs")


@contextlib.contextmanager
def _open_input(name: str) -> Iterator[tuple[io.BufferedReader, str]]:
    if name == "-":
        yield cast(io.BufferedReader, sys.stdin.buffer), "standard input"
    else:
        with open(name, "rb") as stream:
            yield stream, name


def _open_output(path: Path | None) -> contextlib.AbstractContextManager[BinaryIO]:
    """Bytes, so that the translations are UTF-8 whatever the locale is."""
    return contextlib.nullcontext(sys.stdout.buffer) if path is None else open(path, "wb")


def _read_references(path: Path, sources: list[str], name: str) -> list[str]:
    with open(path, "rb") as stream:
        references = [reference for _, reference in align(sources, stream_lines(stream, str(path)), (name, str(path)))]
    if not any(map(clean, references)):
        raise UserError(f"there are no sentences in {path}")
    return references


def _load_translator(checkpoint: Path, args: argparse.Namespace) -> "Translator":
    # Set before fairseq is imported, or it would log every step; lsaccel still says which path runs.
    logging.basicConfig(level=logging.WARNING, format="%(message)s", stream=sys.stderr, force=True)
    logging.getLogger("lsaccel").setLevel(logging.INFO)
    with contextlib.redirect_stdout(sys.stderr):  # whatever an extension prints is not a translation
        from lsaccel.text.translator import Translator

        return Translator(
            checkpoint,
            data=args.data,
            sentencepiece_model=args.sentencepiece_model,
            user_dir=args.user_dir,
            beam=args.beam,
            lenpen=args.lenpen,
            max_tokens=args.max_tokens,
            precision=args.precision,
            cpu=args.cpu,
        )
