"""Train a small translation model from raw text, translate unseen sentences and score them.

The steps are `lsaccel prepare`, `lsaccel train` and `lsaccel translate`,
on the GPU where there is one. The default corpus is synthetic English-German text from a
small grammar, so nothing is downloaded.

examples:
  lsaccel demo
  lsaccel demo --corpus multi30k --workdir demo-run
"""

import argparse
import contextlib
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from lsaccel.cli.values import add_columns, add_encoding, positive_integer
from lsaccel.errors import UserError
from lsaccel.text.grammar import write_synthetic_corpus
from lsaccel.text.locating import find_checkpoint
from lsaccel.text.parallel import ParallelText

_SYNTHETIC_SIZES = {"train": 30_000, "valid": 100, "test": 300}
_SYNTHETIC_PIECES, _PIECES_ON_CPU, _PIECES_ON_GPU = 640, 2000, 8000
# The grammar needs a far smaller model than real text of that length would.
_SYNTHETIC_FLAGS = (
    *("--encoder-embed-dim=64", "--encoder-ffn-embed-dim=128", "--encoder-layers=2", "--decoder-layers=2"),
    *("--encoder-attention-heads=4", "--decoder-attention-heads=4", "--dropout=0", "--max-tokens=768", "--lr=5e-3"),
)
_SYNTHETIC_UPDATES, _UPDATES_ON_CPU = 300, 1500
_SAMPLES = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--corpus", type=Path, metavar="DIR", help="real text: train, valid and test, as `lsaccel prepare` reads them")
    add("-s", "--source-lang", default="en", metavar="LANG", help="the language to translate from (default: en)")
    add("-t", "--target-lang", default="de", metavar="LANG", help="the language to translate into (default: de)")
    add("--workdir", type=Path, metavar="DIR", help="keep the data, log and checkpoint in this new or empty folder")
    add("--updates", type=positive_integer, metavar="N", help="training updates (default: to suit corpus and device)")
    add("--vocab-size", type=positive_integer, metavar="N", help="BPE pieces (default: to suit corpus and device)")
    add("--cpu", action="store_true", help="do not use the GPU")
    add("--tokenize", metavar="NAME", help="any of sacreBLEU's tokenizers (default: by language)")
    add_columns(parser)
    add_encoding(parser)


def run(args: argparse.Namespace) -> int:
    languages = (args.source_lang, args.target_lang)
    if args.corpus is None and languages != ("en", "de"):
        raise UserError("the synthetic corpus is English to German. For other languages, pass --corpus")
    if args.corpus is None and (args.columns or args.encoding):
        raise UserError("--columns and --encoding describe your own text, and need --corpus")
    if args.corpus is not None and not args.corpus.is_dir():
        raise UserError(f"--corpus {args.corpus} is not a folder")

    logging.basicConfig(level=logging.WARNING, format="%(message)s")  # or importing fairseq turns on its own log
    import torch

    from lsaccel.scoring import Scorer
    from lsaccel.text.ensemble import load_ensemble
    from lsaccel.text.prepare import prepare
    from lsaccel.text.translator import Translator

    scorer = Scorer(languages[1], args.tokenize)
    on_gpu = torch.cuda.is_available() and not args.cpu
    if args.corpus is None:
        pieces, updates, flags = _SYNTHETIC_PIECES, _SYNTHETIC_UPDATES, list(_SYNTHETIC_FLAGS)
    else:
        pieces, updates, flags = (_PIECES_ON_GPU, 0, []) if on_gpu else (_PIECES_ON_CPU, _UPDATES_ON_CPU, [])
    if updates := args.updates or updates:
        flags.append(f"--max-update={updates}")
    flags.append("--distributed-world-size=1" if on_gpu else "--cpu")
    with _work_folder(args.workdir) as folder:
        corpus = args.corpus or folder / "text"
        if args.corpus is None:
            _say("[1/4] Text: synthetic English-German from a small grammar. Its BLEU says nothing about real text.")
            write_synthetic_corpus(corpus, _SYNTHETIC_SIZES, seed=1)
        else:
            _say(f"[1/4] Text: {corpus}, {languages[0]} to {languages[1]}")

        _say("[2/4] SentencePiece and fairseq's data folder (lsaccel prepare)")
        prepare(
            source_lang=languages[0],
            target_lang=languages[1],
            trainpref=corpus / "train",
            validpref=corpus / "valid",
            testpref=corpus / "test",
            destdir=folder / "data-bin",
            vocab_size=args.vocab_size or pieces,
            byte_fallback=False,  # these vocabularies are too small to spare 256 entries
            columns=args.columns,
            encoding=args.encoding,
        )

        _say(f"[3/4] Training on the {'GPU' if on_gpu else 'CPU'} (lsaccel train)")
        _train(folder, flags)

        test_set = ParallelText.find(corpus / "test", *languages, columns=args.columns, encoding=args.encoding)
        sources, references = zip(*test_set, strict=True)
        _say(f"[4/4] Translating {len(sources):,} unseen sentences (lsaccel translate)")
        checkpoint = find_checkpoint(folder / "checkpoints")
        translator = Translator(load_ensemble([checkpoint], data=folder / "data-bin"), cpu=not on_gpu)
        translations = [line[0].text for batch in translator.translate(sources, len(sources)) for line in batch]
        if args.workdir:
            (folder / "translations.txt").write_text("".join(f"{line}\n" for line in translations), encoding="utf-8")
            _say(
                f"Kept in {args.workdir}. To translate your own text: lsaccel translate {args.workdir / 'checkpoints'}"
            )
    for source, translation, reference in list(zip(sources, translations, references, strict=True))[:_SAMPLES]:
        _say(f"\n  source       {source}\n  translation  {translation}\n  reference    {reference}")
    _say(f"\n{scorer.report(translations, references)}")
    return 0


def _say(message: str) -> None:
    encoding = sys.stdout.encoding  # an ASCII locale cannot show the sample sentences
    print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)


@contextlib.contextmanager
def _work_folder(kept: Path | None) -> Iterator[Path]:
    if kept is None:
        with tempfile.TemporaryDirectory(prefix="lsaccel-demo-") as scratch:
            yield Path(scratch)
    elif kept.exists() and (not kept.is_dir() or any(kept.iterdir())):
        raise UserError(f"--workdir {kept} already exists and is not an empty folder. Remove it, or choose another")
    else:
        yield kept.resolve()


def _train(folder: Path, flags: list[str]) -> None:
    started = time.monotonic()
    paths = [str(folder / "data-bin"), f"--save-dir={folder / 'checkpoints'}"]
    if status := subprocess.run([sys.executable, "-m", "lsaccel", "train", *paths, *flags], check=False).returncode:
        raise UserError(f"`lsaccel train` stopped with status {status}, for the reason above")
    _say(f"Trained in {time.monotonic() - started:.0f} s.")
