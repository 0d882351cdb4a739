"""Turn raw parallel text into a fairseq data folder with its SentencePiece model."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor

from lsaccel.errors import UserError
from lsaccel.text.binary import DatasetWriter
from lsaccel.text.parallel import ParallelText
from lsaccel.text.progress import in_batches, progress_bar, remark
from lsaccel.text.vocabulary import MODEL_FILE, SPECIAL_IDS, learn_vocabulary, sample_sentences

_BATCH_PAIRS = 2000
_FAIRSEQ_MAX_POSITIONS = 1024


def prepare(
    *,
    source_lang: str,
    target_lang: str,
    trainpref: Path | str,
    validpref: Path | str | None = None,
    testpref: Path | str | None = None,
    destdir: Path | str,
    vocab_size: int = 8000,
    max_length: int = 250,
    character_coverage: float = 1.0,
    repeat: int = 1,
) -> dict[str, int]:
    """Write `destdir` whole or not at all, and return the number of pairs in each split.

    `repeat` stores the training pairs that many times, so that a small corpus batches as tightly as a large one.
    """
    _check_languages(source_lang, target_lang)
    prefixes = {"train": trainpref, "valid": validpref, "test": testpref}
    texts = {
        split: ParallelText.find(Path(prefix), source_lang, target_lang)
        for split, prefix in prefixes.items()
        if prefix is not None
    }
    with _new_folder(Path(destdir)) as folder:
        # Counting reads everything, so that a fault in any file is reported before the long work.
        totals = {split: _count_pairs(split, text) for split, text in texts.items()}
        model = _learn(texts["train"], totals["train"], vocab_size, max_length, character_coverage)
        (folder / MODEL_FILE).write_bytes(model)
        pieces = SentencePieceProcessor(model_proto=model)
        written = {}
        for split, text in texts.items():
            stem = f"{split}.{source_lang}-{target_lang}"
            source, target = (DatasetWriter(folder / f"{stem}.{language}", vocab_size) for language in text.languages)
            _encode(split, text, totals[split], pieces, (source, target), max_length)
            for writer in (source, target):
                writer.finish(repeat if split == "train" else 1)
            if split == "train":
                for language in text.languages:
                    _write_dictionary(
                        folder / f"dict.{language}.txt", pieces, source.token_counts + target.token_counts
                    )
            written[split] = source.sentences
    return written


def _check_languages(source_lang: str, target_lang: str) -> None:
    for language in (source_lang, target_lang):
        if not re.fullmatch(r"\w[\w-]*", language):
            raise UserError(f"{language!r} cannot name a language: use letters, digits, _ and -, as in en or pt_BR")
    if source_lang == target_lang:
        raise UserError(f"both languages are called {source_lang!r}. Give them different names, such as src and tgt")


@contextlib.contextmanager
def _new_folder(destination: Path) -> Iterator[Path]:
    """A scratch folder on the same file system, whose files reach `destination` only if the block succeeds."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        # Checkpoints trained on an earlier folder are useless without its vocabulary.
        raise UserError(f"{destination} already exists and is not an empty folder. Remove it, or choose another")
    destination = destination.resolve()
    nearest = next(path for path in (destination, *destination.parents) if path.exists())
    try:
        scratch = tempfile.TemporaryDirectory(prefix=".lsaccel-prepare-", dir=nearest)
    except OSError as error:
        raise UserError(f"cannot write to {nearest}: {error.strerror}") from None
    with scratch:
        folder = Path(scratch.name, "data")  # unlike the scratch folder, it gets the user's usual permissions
        folder.mkdir()
        yield folder
        if nearest == destination:  # it may be a mount point or someone's working directory, so it stays
            for path in list(folder.iterdir()):
                path.rename(destination / path.name)
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            folder.rename(destination)


def _count_pairs(split: str, text: ParallelText) -> int:
    total = 0
    with progress_bar(f"checking {split}", "pairs") as bar:
        for batch in in_batches(text, _BATCH_PAIRS):
            total += len(batch)
            bar.update(len(batch))
    if total == 0:
        raise UserError(f"there are no sentences in {text}")
    return total


def _learn(text: ParallelText, total: int, vocab_size: int, max_length: int, character_coverage: float) -> bytes:
    def sentences() -> Iterator[str]:
        with progress_bar("sampling train", "pairs", total) as bar:
            for source, target in text:
                bar.update()
                # Leave out the pairs that will be dropped whatever the vocabulary is.
                if source and target and max(source.count(" "), target.count(" ")) < max_length:
                    yield from (source, target)

    sample = sample_sentences(sentences())
    if not sample:
        raise _nothing_left(text, max_length)
    remark(f"learning {vocab_size:,} pieces from {len(sample):,} sentences")
    return learn_vocabulary(sample, vocab_size, character_coverage, str(text))


def _encode(
    split: str,
    text: ParallelText,
    total: int,
    pieces: SentencePieceProcessor,
    writers: tuple[DatasetWriter, DatasetWriter],
    max_length: int,
) -> None:
    limit = max_length if split == "train" else _FAIRSEQ_MAX_POSITIONS - 1
    empty, too_long = 0, 0
    with progress_bar(f"encoding {split}", "pairs", total) as bar:
        for batch in in_batches(text, _BATCH_PAIRS):
            sides = (pieces.encode([pair[side] for pair in batch]) for side in range(2))
            kept = []
            for pair in zip(*sides, strict=True):
                is_empty = not all(pair)
                is_too_long = not is_empty and max(map(len, pair)) > limit
                empty += is_empty
                too_long += is_too_long
                if split != "train" or not (is_empty or is_too_long):
                    kept.append(pair)
            for side, writer in enumerate(writers):
                writer.add([[*pair[side], pieces.eos_id()] for pair in kept])
            bar.update(len(batch))
    if writers[0].sentences == 0:
        raise _nothing_left(text, max_length)
    report = f"{split}: {writers[0].sentences:,} pairs"
    if empty or too_long:
        action = "dropped" if split == "train" else "kept"
        report += f"; {action} {empty:,} with an empty side and {too_long:,} longer than {limit:,} pieces"
    if too_long and split != "train":
        report += ", for which fairseq needs --skip-invalid-size-inputs-valid-test or more positions"
    remark(report)


def _nothing_left(text: ParallelText, max_length: int) -> UserError:
    return UserError(f"every pair in {text} has an empty side or is longer than {max_length} pieces")


def _write_dictionary(path: Path, pieces: SentencePieceProcessor, counts: np.ndarray) -> None:
    entries = (f"{pieces.id_to_piece(index)} {counts[index]}\n" for index in range(len(SPECIAL_IDS), len(pieces)))
    path.write_text("".join(entries), encoding="utf-8")
