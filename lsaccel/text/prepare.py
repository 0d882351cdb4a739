"""Turn raw parallel text into a fairseq data folder with its SentencePiece model."""

import dataclasses
import functools
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lsaccel.errors import UserError
from lsaccel.languages import Multilingual, closeness, read_multilingual
from lsaccel.text import cleaning
from lsaccel.text.binarizing import binarize, nothing_left
from lsaccel.text.binary import DatasetWriter
from lsaccel.text.chunks import StoredCorpus, store
from lsaccel.text.cleaning import Rules
from lsaccel.text.corpora import Corpus, Weighted, find_corpora
from lsaccel.text.parallel import ParallelText
from lsaccel.text.pieces import SPECIAL_SYMBOLS, Tokenizer, check_model_fits, load_model, read_dictionary
from lsaccel.text.progress import remark
from lsaccel.text.sampling import sample_sentences
from lsaccel.text.tables import Pair
from lsaccel.text.tmx import TranslationMemory
from lsaccel.text.vocabulary import MODEL_FILE, VocabularySettings, find_dictionary, learn_vocabulary
from lsaccel.text.workers import default_workers
from lsaccel.text.writing import new_folder

Prefixes = Path | str | list[Path | str | Weighted] | None
Part = tuple[str, Pair]  # a split and a direction


def prepare(
    *,
    source_lang: str | None = None,
    target_lang: str | None = None,
    lang_pairs: Sequence[str] = (),
    trainpref: Prefixes = None,
    validpref: Prefixes = None,
    testpref: Prefixes = None,
    destdir: Path | str,
    vocab_size: int = VocabularySettings.size,
    character_coverage: float = VocabularySettings.character_coverage,
    normalization: str = VocabularySettings.normalization,
    byte_fallback: bool = True,
    reserve: Sequence[str] = (),
    vocab_from: Path | None = None,
    max_length: int = Rules.max_length,
    max_ratio: float = Rules.max_ratio,
    clean: bool = False,
    columns: Pair | None = None,
    encoding: str | None = None,
    workers: int | None = None,
    repeat: int = 1,
) -> dict[str, int]:
    """Write `destdir` whole or not at all, and return the number of pairs in each split.

    The arguments are the flags of `lsaccel prepare`. `repeat` stores the training pairs that many times, so that a
    small corpus batches as tightly as a large one.
    """
    directions = _directions(source_lang, target_lang, lang_pairs)
    record = _multilingual_record(directions, bool(lang_pairs), vocab_from)
    languages = record.langs if record else directions[0]
    settings = VocabularySettings(vocab_size, character_coverage, normalization, byte_fallback, tuple(reserve))
    rules, workers = Rules(max_length, max_ratio, clean), workers or default_workers()
    if not trainpref and not (vocab_from and (validpref or testpref)):
        raise UserError("give --trainpref, or --vocab-from with --validpref or --testpref")
    corpora = _find({"train": trainpref, "valid": validpref, "test": testpref}, directions, columns, encoding)
    labels = {part: f"{part[0]} {'-'.join(part[1])}" if len(directions) > 1 else part[0] for part in corpora}

    with new_folder(Path(destdir)) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        if vocab_from:
            tokenizers = _copy_vocabulary(vocab_from, folder, languages, reserve, shared=record is not None)
        stored = _read(corpora, labels, rules, Path(scratch), workers)
        if not vocab_from:
            training = [one for (split, _), ones in stored.items() if split == "train" for one in ones]
            tokenizer = _learn(training, settings, rules, record is not None, folder, workers)
            tokenizers = dict.fromkeys(languages, tokenizer)

        written: dict[str, int] = {}
        training_counts = []
        for (split, direction), ones in stored.items():
            sides = [tokenizers[language] for language in direction]
            stems = [folder / f"{split}.{'-'.join(direction)}.{language}" for language in direction]
            writers = [DatasetWriter(stem, len(side.symbols)) for stem, side in zip(stems, sides, strict=True)]
            binarize(labels[split, direction], ones, sides, writers, rules if split == "train" else None, workers)
            for writer in writers:
                writer.finish(repeat if split == "train" else 1)
            if split == "train":
                training_counts += [writer.token_counts for writer in writers]
            written[split] = written.get(split, 0) + writers[0].sentences
        if not vocab_from:
            _write_dictionaries(folder, languages, tokenizer, np.sum(training_counts, 0))
        if record:
            record.write(folder)
    return written


def _directions(source_lang: str | None, target_lang: str | None, lang_pairs: Sequence[str]) -> list[Pair]:
    if source_lang and target_lang and not lang_pairs:
        directions = [(source_lang, target_lang)]
    elif lang_pairs and not source_lang and not target_lang:
        directions = list(dict.fromkeys(map(_split_pair, lang_pairs)))
    else:
        raise UserError("give either --source-lang and --target-lang, or --lang-pairs")
    for source, target in directions:
        for language in (source, target):
            if not re.fullmatch(r"\w[\w-]*", language):
                raise UserError(f"{language!r} cannot name a language: use letters, digits, _ and -, as in en or pt_BR")
        if source == target:
            raise UserError(f"both languages are called {source!r}. Give them different names, such as src and tgt")
    return directions


def _split_pair(pair: str) -> Pair:
    if pair.count("-") != 1:
        raise UserError(f"{pair!r} is not a language pair. Join two languages with one hyphen, as in de-en or en-pt_BR")
    source, _, target = pair.partition("-")
    return source, target


def _multilingual_record(directions: list[Pair], asked: bool, vocab_from: Path | None) -> Multilingual | None:
    """A reused vocabulary keeps its languages in their order, so that each tag keeps its id."""
    earlier = read_multilingual(vocab_from) if vocab_from else None
    if not earlier and not asked:
        return None
    pairs = ["-".join(_split_pair("-".join(direction))) for direction in directions]
    languages = sorted({language for direction in directions for language in direction})
    if not earlier:
        return Multilingual(languages, pairs)
    new = [language for language in languages if language not in earlier.langs]
    for language in new:
        if known := [other for other in earlier.langs if closeness(language, other) >= 3]:
            raise UserError(f"{vocab_from} calls {language} {known[0]}. Use that name, so that it keeps its tag")
        remark(f"{language} is new to the vocabulary of {vocab_from}: no model trained with it has learned that tag")
    return dataclasses.replace(earlier, langs=[*earlier.langs, *new], lang_pairs=pairs)


def _find(
    prefixes: dict[str, Prefixes], directions: list[Pair], columns: Pair | None, encoding: str | None
) -> dict[Part, list[Corpus]]:
    corpora: dict[Part, list[Corpus]] = {}
    for split, given in prefixes.items():
        if given:
            listed = given if isinstance(given, list) else [given]
            weighted = [prefix if isinstance(prefix, Weighted) else Weighted(Path(prefix)) for prefix in listed]
            find = functools.partial(ParallelText.find, columns=columns, encoding=encoding, skip_long=split == "train")
            corpora |= {(split, pair): found for pair, found in find_corpora(weighted, directions, find).items()}
    texts = [corpus.text for found in corpora.values() for corpus in found]
    if columns and all(text.table is None or isinstance(text.table, TranslationMemory) for text in texts):
        raise UserError(f"--columns is for tables, but the text is in {texts[0]}")
    return corpora


def _read(
    corpora: dict[Part, list[Corpus]], labels: dict[Part, str], rules: Rules, scratch: Path, workers: int
) -> dict[Part, list[StoredCorpus]]:
    """Read everything, so that a fault in any file is reported before the long work."""
    stored = {
        part: [StoredCorpus(corpus, list(store(corpus, scratch))) for corpus in found]
        for part, found in corpora.items()
        if part[0] != "train"
    }
    held_out = cleaning.held_out_hashes([one for ones in stored.values() for one in ones])
    for part, found in corpora.items():
        if part[0] == "train":
            stored[part] = cleaning.check(labels[part], found, held_out, rules, scratch, workers)
            cleaning.report(labels[part], stored[part], rules)
    return {part: stored[part] for part in corpora}


def _copy_vocabulary(
    origin: Path, folder: Path, languages: Sequence[str], reserved: Sequence[str], shared: bool
) -> dict[str, Tokenizer]:
    if not (origin / MODEL_FILE).is_file():
        fault = f"has no {MODEL_FILE}" if origin.is_dir() else "is not a folder"
        raise UserError(
            f"--vocab-from {origin} {fault}. Give a folder that `lsaccel prepare` or `lsaccel export` wrote"
        )
    model = load_model(origin / MODEL_FILE)
    shutil.copyfile(origin / MODEL_FILE, folder / MODEL_FILE)
    tokenizers: dict[str, Tokenizer] = {}
    by_content: dict[tuple[str, ...], Tokenizer] = {}
    for language in languages:
        path = find_dictionary(origin, language)
        symbols = tuple(read_dictionary(path))
        if symbols not in by_content:
            check_model_fits(model, symbols, origin / MODEL_FILE, origin)
            by_content[symbols] = Tokenizer(model, symbols)
        shutil.copyfile(path, folder / f"dict.{language}.txt")
        tokenizers[language] = by_content[symbols]
    if shared and len(by_content) > 1:
        raise UserError(f"the languages of {origin} have different dictionaries, and --lang-pairs needs one for all")
    for symbol in reserved:
        if model.encode(symbol, out_type=str)[-1:] != [symbol] or not any(symbol in known for known in by_content):
            raise UserError(
                f"the vocabulary of {origin} has no piece {symbol}. Reserve it when a vocabulary is learned"
            )
    return tokenizers


def _learn(
    training: list[StoredCorpus], settings: VocabularySettings, rules: Rules, balanced: bool, folder: Path, workers: int
) -> Tokenizer:
    sample = sample_sentences(training, rules, settings.size, balanced, workers)
    if not sample:
        raise nothing_left(training, rules)
    remark(f"learning {settings.size:,} pieces from {len(sample):,} sentences")
    origin = str(training[0].corpus.text) if len(training) == 1 else "the training text"
    (folder / MODEL_FILE).write_bytes(learn_vocabulary(sample, settings, origin))
    model = load_model(folder / MODEL_FILE)
    if settings.byte_fallback and not model.is_byte(model.piece_to_id("<0x00>")):
        remark(f"{settings.size:,} pieces leave no room for byte pieces, so unseen characters will be <unk>")
    return Tokenizer(model, model.id_to_piece(list(range(len(model)))))


def _write_dictionaries(folder: Path, languages: Sequence[str], tokenizer: Tokenizer, counts: np.ndarray) -> None:
    entries = [f"{symbol} {count}\n" for symbol, count in zip(tokenizer.symbols, counts, strict=True)]
    for language in languages:
        (folder / f"dict.{language}.txt").write_text("".join(entries[len(SPECIAL_SYMBOLS) :]), encoding="utf-8")
