"""Translate raw sentences with a checkpoint: one line out for each line in.

The vocabulary and the SentencePiece model come from the model's own folder, or else from
the data folder that it was trained on.

examples:
  echo 'A dog runs.' | lsaccel translate checkpoints
  lsaccel translate checkpoints/checkpoint_last.pt test.en --reference test.de --output hypotheses.de
  lsaccel translate first.pt:second.pt test.en --nbest 3
  lsaccel translate multilingual-model test.de -s de -t en
  lsaccel translate reverse-model news.en --top-k 10 --seed 2 --output news.de
"""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING

from lsaccel.cli.values import add_encoding, number_from, positive_integer, whole_number
from lsaccel.errors import UserError
from lsaccel.text.locating import DATA_FILES, find_checkpoints
from lsaccel.text.parallel import align
from lsaccel.text.reading import read_lines, stream_lines

if TYPE_CHECKING:
    from lsaccel.text.ensemble import Ensemble
    from lsaccel.text.translator import Translation

# Lines are sorted by length within a buffer, so a larger one wastes less on padding.
_FILE_BUFFER, _PIPE_BUFFER = 10_000, 2000
_BEAM = 5
_MODEL_FILES = ("*.pt", "*.bin", "*.model", "*.safetensors", *DATA_FILES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "checkpoint",
        type=Path,
        metavar="MODEL",
        help="a checkpoint, a folder of checkpoints or an exported model folder; A:B for an ensemble",
    )
    add("input", nargs="?", default="-", metavar="FILE", help="one sentence a line (default: standard input)")
    add("-o", "--output", type=Path, metavar="FILE", help="write the translations here, not to standard output")
    add(
        "--reference",
        type=Path,
        metavar="FILE",
        help="print chrF and BLEU against these translations: to standard output with --output, else to standard error",
    )
    add("--tokenize", metavar="NAME", help="any of sacreBLEU's tokenizers, such as 13a or char (default: by language)")
    add_encoding(parser)

    add = parser.add_argument_group("model").add_argument
    add("--data", type=Path, metavar="DIR", help="the data folder, if it has moved")
    add(
        "--sentencepiece-model", type=Path, metavar="FILE", help="for a data folder that `lsaccel prepare` did not make"
    )
    add("-s", "--source-lang", metavar="LANG", help="the language to read, if the model has several")
    add("-t", "--target-lang", metavar="LANG", help="the language to write, if the model has several")
    add(
        "--allow-other-vocabulary",
        action="store_true",
        help="go on although the model was trained with other dictionaries or another SentencePiece model",
    )
    add("--user-dir", type=Path, metavar="DIR", help="your own fairseq extensions, if the checkpoint needs them")

    search = parser.add_argument_group("search")
    add = search.add_argument
    add("--beam", type=positive_integer, metavar="N", help=f"beam size (default: {_BEAM})")
    add("--nbest", type=positive_integer, metavar="N", help="write N translations a line, as line number, score, text")
    add("--lenpen", type=float, default=1.0, metavar="X", help="above 1 favours longer output (default: %(default)s)")
    add("--max-tokens", type=positive_integer, default=4096, metavar="N", help="batch size (default: %(default)s)")
    add("--cpu", action="store_true", help="do not use the GPU")
    precision = search.add_mutually_exclusive_group()
    for name in ("fp16", "bf16"):
        precision.add_argument(
            f"--{name}", dest="precision", action="store_const", const=name, default="fp32", help=f"compute in {name}"
        )

    group = parser.add_argument_group("sampling", "Any of the first four draws translations at random, with no beam.")
    group.add_argument("--sampling", action="store_true", help="draw from the model's whole distribution")
    add = group.add_mutually_exclusive_group().add_argument
    add("--top-k", "--sampling-topk", type=positive_integer, metavar="K", help="only from the K likeliest pieces")
    add(
        "--top-p",
        "--sampling-topp",
        type=number_from(0.001, 1),
        metavar="P",
        help="only from the fewest pieces whose probabilities add up to P",
    )
    add = group.add_argument
    add("--temperature", type=number_from(0.01, 100), metavar="T", help="below 1 is less random (default: 1)")
    add("--seed", type=whole_number, metavar="N", help="the same seed and input give the same samples (default: 1)")


def run(args: argparse.Namespace) -> int:
    from lsaccel.scoring import Scorer

    _check_options(args)
    checkpoints = find_checkpoints(args.checkpoint)
    _check_output(args.output, [Path("/dev/stdin" if args.input == "-" else args.input), args.reference, *checkpoints])
    with _open_input(args.input) as (stream, name):
        # Read all that can be read now, so that a fault in it is reported before the model is loaded.
        lines, total = _read_input(stream, name, args.encoding, keep=args.reference is not None)
        references = _read_references(args.reference, lines, name, args.encoding) if args.reference else None
        with _only_translations_on_stdout():
            from lsaccel.text.translator import Sampling, Translator

            ensemble = _load(checkpoints, args)
            _check_output(args.output, ensemble.files)
            scorer = Scorer(ensemble.target_lang, args.tokenize) if references else None
            options = {name: getattr(args, name) for name in ("lenpen", "max_tokens", "precision", "cpu")}
            if _samples(args):
                given = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
                sampling = Sampling(**{name: value for name, value in given.items() if value is not None})
                options.update(sampling=sampling, beam=args.nbest or 1)
            else:
                options.update(beam=args.beam or _BEAM)
            translator = Translator(ensemble, nbest=args.nbest or 1, **options)
        buffer_lines = _FILE_BUFFER if total is not None else 1 if stream.isatty() else _PIPE_BUFFER
        best: list[str] = []
        done = 0
        with _open_output(args.output) as output:
            for batch in translator.translate(lines, total, buffer_lines):
                output.write("".join(_format(batch, done + 1, args.nbest)).encode())
                output.flush()
                done += len(batch)
                if scorer:
                    best += (translations[0].text for translations in batch)
    if scorer and references:
        print(scorer.report(best[: len(references)], references), file=sys.stdout if args.output else sys.stderr)
    return 0


def _samples(args: argparse.Namespace) -> bool:
    return bool(args.sampling or args.top_k or args.top_p or args.temperature)


def _check_options(args: argparse.Namespace) -> None:
    if _samples(args) and args.beam:
        raise UserError("sampling uses no beam. For several samples of each line, pass --nbest in place of --beam")
    if args.seed is not None and not _samples(args):
        raise UserError("--seed is for sampling, and beam search draws nothing. Add --sampling, --top-k or --top-p")
    if args.tokenize and not args.reference:
        raise UserError("--tokenize is for scoring, and needs --reference")
    if args.nbest and args.nbest > (args.beam or _BEAM) and not _samples(args):
        raise UserError(f"--nbest {args.nbest} needs a beam at least as wide. Pass --beam {args.nbest}")


def _check_output(output: Path | None, inputs: Iterable[Path | None]) -> None:
    if output is None:
        return
    if output.is_dir() or not output.parent.is_dir():
        raise UserError(f"--output {output} must name a file in a folder that exists")
    if not output.is_file():
        return
    if any(path and path.exists() and output.samefile(path) for path in inputs):
        raise UserError(f"--output {output} would overwrite one of the inputs")
    if any(map(output.resolve().match, _MODEL_FILES)) and not _is_portuguese(output):
        raise UserError(f"--output {output} would overwrite a model or its data. Choose another name")


def _is_portuguese(path: Path) -> bool:
    """Portuguese text shares its suffix with checkpoints, which start as zip archives or pickles."""
    with open(path, "rb") as stream:
        return path.suffix == ".pt" and not stream.read(4).startswith((b"PK\x03\x04", b"\x80"))


@contextlib.contextmanager
def _open_input(name: str) -> Iterator[tuple[IO[bytes], str]]:
    if name == "-":
        yield sys.stdin.buffer, "standard input"
    else:
        with open(name, "rb") as stream:
            yield stream, name


def _read_input(stream: IO[bytes], name: str, encoding: str | None, keep: bool) -> tuple[Iterable[str], int | None]:
    """The lines and, unless they are yet to arrive, their number. `keep` lets them be read more than once."""
    if keep:
        lines = list(stream_lines(stream, name, encoding))
        return lines, len(lines)
    total = None
    if stream.seekable() and not stream.isatty():
        start = os.lseek(stream.fileno(), 0, os.SEEK_CUR)
        total = sum(1 for _ in stream_lines(stream, name, encoding))
        os.lseek(stream.fileno(), start, os.SEEK_SET)
    return stream_lines(stream, name, encoding), total


def _read_references(path: Path, sources: Iterable[str], name: str, encoding: str | None) -> list[str]:
    references = [reference for _, reference in align(sources, read_lines(path, encoding), (name, str(path)))]
    if not any(references):
        raise UserError(f"there are no sentences in {path}")
    return references


def _open_output(path: Path | None) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Bytes, so that the translations are UTF-8 whatever the locale is."""
    from lsaccel.text.writing import replacing

    return contextlib.nullcontext(sys.stdout.buffer) if path is None else replacing(path)


def _format(batch: "list[list[Translation]]", first_line: int, nbest: int | None) -> Iterator[str]:
    for number, translations in enumerate(batch, start=first_line):
        if nbest is None:
            yield f"{translations[0].text}\n"
        else:
            yield from (f"{number}\t{score:.4f}\t{text}\n" for text, score in translations)


def _only_translations_on_stdout() -> contextlib.AbstractContextManager[object]:
    # Set before fairseq is imported, or it would log every step; lsaccel still says which path runs.
    logging.basicConfig(level=logging.WARNING, format="%(message)s", stream=sys.stderr, force=True)
    logging.getLogger("lsaccel").setLevel(logging.INFO)
    return contextlib.redirect_stdout(sys.stderr)  # for whatever an extension prints


def _load(checkpoints: list[Path], args: argparse.Namespace) -> "Ensemble":
    from lsaccel.text.ensemble import load_ensemble

    return load_ensemble(
        checkpoints,
        data=args.data,
        sentencepiece_model=args.sentencepiece_model,
        user_dir=args.user_dir,
        languages=(args.source_lang, args.target_lang),
        allow_other_vocabulary=args.allow_other_vocabulary,
    )
