"""Turn raw parallel text into a fairseq data folder with its SentencePiece model."""

import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lsaccel.errors import UserError
from lsaccel.text.binary import DatasetWriter
from lsaccel.text.parallel import ParallelText
from lsaccel.text.pieces import EOS, SPECIAL_SYMBOLS, UNK, Tokenizer, check_model_fits, load_model, read_dictionary
from lsaccel.text.progress import in_batches, progress_bar, remark
from lsaccel.text.reading import TOO_LONG
from lsaccel.text.tables import Pair
from lsaccel.text.vocabulary import MODEL_FILE, VocabularySettings, find_dictionary, learn_vocabulary, sample_sentences
from lsaccel.text.writing import new_folder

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
    vocab_size: int = VocabularySettings.size,
    character_coverage: float = VocabularySettings.character_coverage,
    normalization: str | None = None,
    byte_fallback: bool = True,
    vocab_from: Path | None = None,
    max_length: int = 250,
    columns: Pair | None = None,
    encoding: str | None = None,
    repeat: int = 1,
) -> dict[str, int]:
    """Write `destdir` whole or not at all, and return the number of pairs in each split.

    `repeat` stores the training pairs that many times, so that a small corpus batches as tightly as a large one.
    """
    languages = (source_lang, target_lang)
    _check_languages(*languages)
    prefixes = {"train": trainpref, "valid": validpref, "test": testpref}
    texts = {
        split: ParallelText.find(
            Path(prefix), *languages, columns=columns, encoding=encoding, skip_long=split == "train"
        )
        for split, prefix in prefixes.items()
        if prefix is not None
    }
    if columns and not any(text.table for text in texts.values()):
        raise UserError(f"--columns is for tables, but the text is in two files, {texts['train']}")
    with new_folder(Path(destdir)) as folder:
        tokenizers = _copy_vocabulary(vocab_from, folder, languages) if vocab_from else None
        # Counting reads everything, so that a fault in any file is reported before the long work.
        totals = {split: _count_pairs(split, text) for split, text in texts.items()}
        if tokenizers is None:
            settings = VocabularySettings(vocab_size, character_coverage, normalization, byte_fallback)
            tokenizers = [_learn(texts["train"], totals["train"], settings, max_length, folder)] * 2
        written = {}
        for split, text in texts.items():
            writers = [
                DatasetWriter(folder / f"{split}.{source_lang}-{target_lang}.{language}", len(tokenizer.symbols))
                for language, tokenizer in zip(languages, tokenizers, strict=True)
            ]
            _encode(split, text, totals[split], tokenizers, writers, max_length)
            for writer in writers:
                writer.finish(repeat if split == "train" else 1)
            if split == "train" and not vocab_from:
                counts = writers[0].token_counts + writers[1].token_counts
                for language in languages:
                    _write_dictionary(folder / f"dict.{language}.txt", tokenizers[0], counts)
            written[split] = writers[0].sentences
    return written


def _check_languages(source_lang: str, target_lang: str) -> None:
    for language in (source_lang, target_lang):
        if not re.fullmatch(r"\w[\w-]*", language):
            raise UserError(f"{language!r} cannot name a language: use letters, digits, _ and -, as in en or pt_BR")
    if source_lang == target_lang:
        raise UserError(f"both languages are called {source_lang!r}. Give them different names, such as src and tgt")


def _copy_vocabulary(origin: Path, folder: Path, languages: Pair) -> list[Tokenizer]:
    if not (origin / MODEL_FILE).is_file():
        fault = f"has no {MODEL_FILE}" if origin.is_dir() else "is not a folder"
        raise UserError(
            f"--vocab-from {origin} {fault}. Give a folder that `lsaccel prepare` or `lsaccel export` wrote"
        )
    model = load_model(origin / MODEL_FILE)
    shutil.copyfile(origin / MODEL_FILE, folder / MODEL_FILE)
    tokenizers = []
    for language in languages:
        path = find_dictionary(origin, language)
        symbols = read_dictionary(path)
        check_model_fits(model, symbols, origin / MODEL_FILE, origin)
        shutil.copyfile(path, folder / f"dict.{language}.txt")
        tokenizers.append(Tokenizer(model, symbols))
    return tokenizers


def _batches(text: ParallelText) -> Iterator[list[Pair]]:
    return in_batches(text, _BATCH_PAIRS, lambda pair: len(pair[0]) + len(pair[1]))


def _count_pairs(split: str, text: ParallelText) -> int:
    if text.table:
        remark(f"{text}: reading {text.table.description}")
    total = 0
    with progress_bar(f"checking {split}", "pairs") as bar:
        for batch in _batches(text):
            total += len(batch)
            bar.update(len(batch))
    if total == 0:
        raise UserError(f"there are no sentences in {text}")
    return total


def _learn(text: ParallelText, total: int, settings: VocabularySettings, max_length: int, folder: Path) -> Tokenizer:
    def sentences() -> Iterator[str]:
        with progress_bar("sampling train", "pairs", total) as bar:
            for pair in text:
                bar.update()
                # Leave out the pairs that will be dropped whatever the vocabulary is.
                if all(pair) and TOO_LONG not in pair and max(pair[0].count(" "), pair[1].count(" ")) < max_length:
                    yield from pair

    sample = sample_sentences(sentences())
    if not sample:
        raise _nothing_left(text, max_length)
    remark(f"learning {settings.size:,} pieces from {len(sample):,} sentences")
    (folder / MODEL_FILE).write_bytes(learn_vocabulary(sample, settings, str(text)))
    model = load_model(folder / MODEL_FILE)
    if settings.byte_fallback and not model.is_byte(len(SPECIAL_SYMBOLS)):
        remark(f"{settings.size:,} pieces leave no room for byte pieces, so unseen characters will be <unk>")
    return Tokenizer(model, model.id_to_piece(list(range(len(model)))))


def _encode(
    split: str,
    text: ParallelText,
    total: int,
    tokenizers: list[Tokenizer],
    writers: list[DatasetWriter],
    max_length: int,
) -> None:
    training = split == "train"
    limit = max_length if training else _FAIRSEQ_MAX_POSITIONS - 1
    longest = limit * max(tokenizer.longest_piece for tokenizer in tokenizers)  # in characters
    empty, too_long = 0, 0
    with progress_bar(f"encoding {split}", "pairs", total) as bar:
        for batch in _batches(text):
            bar.update(len(batch))
            if training:  # drop what cannot fit without encoding it
                fitting = [pair for pair in batch if TOO_LONG not in pair and max(map(len, pair)) <= longest]
                too_long += len(batch) - len(fitting)
                batch = fitting
            sides = (tokenizer.encode([pair[side] for pair in batch]) for side, tokenizer in enumerate(tokenizers))
            kept = []
            for pair in zip(*sides, strict=True):
                is_empty = not all(pair)
                is_too_long = not is_empty and max(map(len, pair)) > limit
                empty += is_empty
                too_long += is_too_long
                if not training or not (is_empty or is_too_long):
                    kept.append(pair)
            for side, writer in enumerate(writers):
                writer.add([[*pair[side], EOS] for pair in kept])
    if writers[0].sentences == 0:
        raise _nothing_left(text, max_length)
    report = f"{split}: {writers[0].sentences:,} pairs"
    if empty or too_long:
        action = "dropped" if training else "kept"
        report += f"; {action} {empty:,} with an empty side and {too_long:,} longer than {limit:,} pieces"
    if too_long and not training:
        report += ", for which fairseq needs --skip-invalid-size-inputs-valid-test or more positions"
    rates = (_unknown_rate(writer, language) for writer, language in zip(writers, text.languages, strict=True))
    remark(f"{report}; unknown pieces: {', '.join(rates)}")


def _unknown_rate(writer: DatasetWriter, language: str) -> str:
    unknown, pieces = int(writer.token_counts[UNK]), int(writer.token_counts.sum()) - writer.sentences
    return f"{language} {100 * unknown / pieces:.3g}% ({unknown:,} of {pieces:,})" if unknown else f"{language} 0%"


def _nothing_left(text: ParallelText, max_length: int) -> UserError:
    return UserError(f"every pair in {text} has an empty side or is longer than {max_length} pieces")


def _write_dictionary(path: Path, tokenizer: Tokenizer, counts: np.ndarray) -> None:
    entries = [f"{symbol} {count}\n" for symbol, count in zip(tokenizer.symbols, counts, strict=True)]
    path.write_text("".join(entries[len(SPECIAL_SYMBOLS) :]), encoding="utf-8")
