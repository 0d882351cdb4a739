"""Train a small translation model from raw text, translate unseen sentences and score them.

The steps are `lsaccel prepare`, `fairseq-train --user-dir lsaccel` and `lsaccel translate`,
on the GPU where there is one. The default corpus is synthetic English-German text from a
small grammar, so nothing is downloaded.

examples:
  lsaccel demo
  lsaccel demo --corpus multi30k --workdir demo-run
"""

import argparse
import contextlib
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import lsaccel
from lsaccel.cli.values import add_columns, add_encoding, positive_integer
from lsaccel.errors import UserError
from lsaccel.text.grammar import write_synthetic_corpus
from lsaccel.text.parallel import ParallelText


@dataclass(frozen=True)
class _Recipe:
    vocab_size: int
    updates: int
    width: int
    feed_forward: int
    heads: int
    layers: int
    max_tokens: int
    learning_rate: float
    dropout: float


_SYNTHETIC = _Recipe(
    640, 500, width=64, feed_forward=128, heads=4, layers=2, max_tokens=768, learning_rate=5e-3, dropout=0
)
_REAL_ON_CPU = _Recipe(
    2000, 1500, width=128, feed_forward=256, heads=2, layers=2, max_tokens=1024, learning_rate=3e-3, dropout=0
)
_REAL_ON_GPU = _Recipe(
    8000, 3000, width=512, feed_forward=1024, heads=4, layers=6, max_tokens=4096, learning_rate=1e-3, dropout=0.3
)

_SYNTHETIC_SIZES = {"train": 30_000, "valid": 200, "test": 300}
_SAMPLES = 4
_PROGRESS_LINES = 10
# The fairseq-train script, which need not be on PATH, with its repairs even if the start-up hook is off.
_FAIRSEQ_TRAIN = "import lsaccel_startup as hook; hook.install(); from fairseq_cli.train import cli_main; cli_main()"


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

    from lsaccel.text.ensemble import load_ensemble
    from lsaccel.text.prepare import prepare
    from lsaccel.text.scoring import Scorer
    from lsaccel.text.translator import Translator

    scorer = Scorer(languages[1], args.tokenize)
    on_gpu = torch.cuda.is_available() and not args.cpu
    recipe = _SYNTHETIC if args.corpus is None else _REAL_ON_GPU if on_gpu else _REAL_ON_CPU
    updates = args.updates or recipe.updates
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
            vocab_size=args.vocab_size or recipe.vocab_size,
            byte_fallback=False,  # these vocabularies are too small to spare 256 entries
            columns=args.columns,
            encoding=args.encoding,
        )

        device = "GPU" if on_gpu else "CPU"
        _say(f"[3/4] Training for {updates:,} updates on the {device} (fairseq-train --user-dir lsaccel)")
        _train(_training_arguments(folder, languages, recipe, updates, on_gpu), folder / "train.log", updates)

        test_set = ParallelText.find(corpus / "test", *languages, columns=args.columns, encoding=args.encoding)
        sources, references = zip(*test_set, strict=True)
        _say(f"[4/4] Translating {len(sources):,} unseen sentences (lsaccel translate)")
        checkpoint = folder / "checkpoints" / "checkpoint_last.pt"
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


def _training_arguments(
    folder: Path, languages: tuple[str, str], recipe: _Recipe, updates: int, on_gpu: bool
) -> list[str]:
    settings = {
        "user-dir": Path(lsaccel.__file__).parent,
        "source-lang": languages[0],
        "target-lang": languages[1],
        "arch": "ls_transformer",
        "criterion": "ls_label_smoothed_cross_entropy",
        "label-smoothing": 0.1,
        "dropout": recipe.dropout,
        "optimizer": "ls_adam",
        "adam-betas": "(0.9,0.98)",
        "weight-decay": 1e-4,
        "lr": recipe.learning_rate,
        "lr-scheduler": "inverse_sqrt",
        "warmup-updates": min(max(1, updates // 3), 4000),
        "max-tokens": recipe.max_tokens,
        "max-tokens-valid": 4096,
        "max-update": updates,
        "distributed-world-size": 1,
        "num-workers": int(on_gpu),
        "save-dir": folder / "checkpoints",
        # More epochs than the run can have: validate and save once, at the end.
        "save-interval": updates + 1,
        "validate-interval": updates + 1,
        "log-format": "json",
        "log-interval": max(1, updates // _PROGRESS_LINES),
    }
    arguments = [str(folder / "data-bin"), "--share-all-embeddings", "--no-epoch-checkpoints"]
    arguments += ["--skip-invalid-size-inputs-valid-test"]
    arguments += ["--fp16", "--fp16-init-scale=4"] if on_gpu else ["--cpu"]
    for side in ("encoder", "decoder"):
        arguments.append(f"--{side}-normalize-before")
        settings[f"{side}-embed-dim"] = recipe.width
        settings[f"{side}-ffn-embed-dim"] = recipe.feed_forward
        settings[f"{side}-attention-heads"] = recipe.heads
        settings[f"{side}-layers"] = recipe.layers
    return arguments + [f"--{name}={value}" for name, value in settings.items()]


def _train(arguments: list[str], log_path: Path, updates: int) -> None:
    """Run fairseq's own command, keep its whole log, and show the lines that matter."""
    started = time.monotonic()
    command = [sys.executable, "-u", "-c", _FAIRSEQ_TRAIN, *arguments]
    with (
        open(log_path, "w", encoding="utf-8") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                log.write(line)
                if summary := _summarise(line, updates):
                    _say(f"  {summary}")
        except BaseException:
            process.kill()
            raise
    if process.returncode != 0:
        ending = "\n".join(log_path.read_text(encoding="utf-8").splitlines()[-15:])
        raise UserError(f"fairseq-train stopped with status {process.returncode}. Its log ends:\n{ending}")
    _say(f"  trained in {time.monotonic() - started:.0f} s")


def _summarise(line: str, updates: int) -> str | None:
    fields = line.rstrip().split(" | ", 3)  # time, level, logger, message
    if len(fields) < 4:
        return None
    logger, message = fields[2:]
    if logger.startswith("lsaccel"):
        return message
    if logger not in ("train_inner", "valid") or not message.startswith("{"):
        return None
    stats = json.loads(message)
    if logger == "valid":
        return f"validation loss {float(stats['valid_loss']):.2f}" if "valid_loss" in stats else None
    if "loss" not in stats:
        return None
    update = stats["num_updates"].rjust(len(str(updates)))
    return f"update {update}/{updates}  loss {float(stats['loss']):5.2f}  {float(stats['wps']):,.0f} words/s"
