"""A folder that holds all that a model needs: its weights, dictionaries, SentencePiece model and languages."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fairseq.data import Dictionary, data_utils
from fairseq.data.multilingual.multilingual_utils import augment_dictionary

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import multilingual
from lsaccel.fairseq_ext.checkpoint import vocabulary
from lsaccel.fairseq_ext.checkpoint.format import State
from lsaccel.fairseq_ext.checkpoint.loading import refuse_differences
from lsaccel.fairseq_ext.checkpoint.settings import languages_of, section
from lsaccel.fairseq_ext.checkpoint.vocabulary import SENTENCEPIECE_FILES, TaskDictionary
from lsaccel.languages import Multilingual

WEIGHTS_FILE = "model.pt"  # the name that fairseq's from_pretrained looks for


def make_self_contained(
    checkpoint: State, source: Path, data: Path, sentencepiece: Path | None, allow_other_vocabulary: bool
) -> dict[str, Path]:
    """Points the checkpoint at its own folder. Returns the files that go beside it, by their names there."""
    if sentencepiece is not None and not sentencepiece.is_file():
        raise UserError(f"--sentencepiece-model {sentencepiece} does not exist")
    sentencepiece = vocabulary.find_sentencepiece(data, sentencepiece)
    settings, saved = section(checkpoint, "task"), vocabulary.read_vocabulary(checkpoint)
    languages = None
    if known := languages_of(checkpoint):
        dictionaries = _multilingual_dictionaries(known, settings, source, data)
    elif settings.get("lang_pairs"):
        raise UserError(f"{source} has a model for each language pair, and a folder holds one. Export it as a file.")
    else:
        languages = saved["languages"] if saved else _languages(settings, source, data)
        sides = zip(("source", "target"), languages or (None, None), strict=True)
        dictionaries = [_read(side, language, source, data) for side, language in sides]
    files = {Path(each.file).name: Path(each.file) for each in dictionaries}
    if saved is not None:
        differences = vocabulary.differences(saved, dictionaries, languages, sentencepiece)
        refuse_differences(source, differences, allow_other_vocabulary)
        if saved["sentencepiece"] and sentencepiece is None:
            raise UserError(f"{data} has no {SENTENCEPIECE_FILES[0]}. Pass the model's as --sentencepiece-model")
    _check_sizes(checkpoint["model"], dictionaries, source, not known and _adds_entries(settings))
    if saved is not None and allow_other_vocabulary:  # these files are the model's vocabulary from now on
        checkpoint[vocabulary.RECORD] = vocabulary.describe(dictionaries, languages, sentencepiece)

    settings["data"] = "."
    if known:
        settings.update(multilingual.as_settings(known), source_dict=None, target_dict=None, fixed_dictionary=None)
    if languages:
        settings["source_lang"], settings["target_lang"] = languages
    if settings.get("eval_bleu"):  # or building the model would need training's detokenizer
        settings["eval_bleu"] = False
    if sentencepiece is not None:
        files.update(dict.fromkeys(SENTENCEPIECE_FILES, sentencepiece))  # lsaccel's name, and from_pretrained's
        _split_with_sentencepiece(checkpoint)
    return files


def _read(side: str | None, language: str | None, source: Path, data: Path) -> TaskDictionary:
    file = data / (f"dict.{language}.txt" if language else "dict.txt")
    if not file.is_file():
        raise UserError(f"{data} has no {file.name}. Pass the folder that {source} was trained on as --data")
    return TaskDictionary(side, language, str(file), Dictionary.load(str(file)))


def _multilingual_dictionaries(
    known: Multilingual, settings: dict[str, Any], source: Path, data: Path
) -> list[TaskDictionary]:
    """One for each language, with the tags that the task appends: first a source's, and last a target's."""
    sources, targets = zip(*(pair.split("-") for pair in known.lang_pairs), strict=True)
    untrained = [each for each in known.langs if (data / f"dict.{each}.txt").is_file()]
    read = {each: _read(None, each, source, data) for each in (*sources, *untrained, *targets)}
    for each in read.values():
        specs = settings.get("langtoks_specs") or ["main"]
        augment_dictionary(each.dictionary, known.langs, known.lang_tok_style, specs, settings.get("extra_data"))
    return [*read.values(), read[targets[0]]]


def _languages(settings: dict[str, Any], source: Path, data: Path) -> list[str] | None:
    """For a checkpoint without a record, those that fairseq would take."""
    if "source_lang" not in settings:
        return None
    languages = [settings["source_lang"], settings["target_lang"]]
    if not all(languages):
        languages = list(data_utils.infer_language_pair(str(data)))
    if not all(languages):
        raise UserError(f"Neither {source} nor {data} names the languages. Pass the folder it was trained on as --data")
    return languages


def _adds_entries(settings: dict[str, Any]) -> bool:
    """Whether the task may add a mask or language tags to the entries in a dictionary's file."""
    return (settings.get("_name") or settings.get("task")) not in ("translation", "language_modeling")


def _check_sizes(weights: State, dictionaries: list[TaskDictionary], source: Path, task_adds_entries: bool) -> None:
    """Stock opens a model only with dictionaries of its tables' size."""
    for side, each in (("encoder", dictionaries[0]), ("decoder", dictionaries[-1])):
        table, size = weights.get(f"{side}.embed_tokens.weight"), len(each.dictionary)
        if table is not None and (size > len(table) or (size < len(table) and not task_adds_entries)):
            raise UserError(
                f"{source} has a vocabulary of {len(table)} but {each.file} has one of {size}. "
                "Pass the folder that it was trained on as --data"
            )


def _split_with_sentencepiece(checkpoint: State) -> None:
    settings = {
        "sentencepiece_model": SENTENCEPIECE_FILES[1],
        "sentencepiece_enable_sampling": False,
        "sentencepiece_alpha": None,
    }
    if checkpoint.get("args") is not None:
        section(checkpoint, "task").update(settings, bpe="sentencepiece")
    else:
        checkpoint["cfg"]["bpe"] = {"_name": "sentencepiece", **settings}
