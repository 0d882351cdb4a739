"""Load translation checkpoints with their vocabulary, and refuse those that do not belong together."""

import argparse
import dataclasses
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils, models, tasks, utils
from fairseq.data import data_utils
from fairseq.models import BaseFairseqModel
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import activate, multilingual
from lsaccel.fairseq_ext.checkpoint.settings import languages_of, section
from lsaccel.fairseq_ext.checkpoint.vocabulary import read_vocabulary
from lsaccel.languages import Multilingual, same_language
from lsaccel.text.locating import find_data_folder
from lsaccel.text.pieces import Tokenizer, check_model_fits, load_model, read_dictionary
from lsaccel.text.vocabulary import MODEL_FILE, dictionary_languages, find_dictionary

Checkpoint = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Ensemble:
    """One model or several, with the task and the vocabulary that they share."""

    task: FairseqTask
    models: list[BaseFairseqModel]
    source: Tokenizer
    target: Tokenizer
    target_lang: str
    languages: Multilingual | None  # all that a multilingual model knows
    sentencepiece_model: Path
    files: list[Path]  # all that it was read from


def load_ensemble(
    checkpoints: Sequence[Path],
    *,
    data: Path | None = None,
    sentencepiece_model: Path | None = None,
    user_dir: Path | None = None,
    languages: tuple[str | None, str | None] = (None, None),
    allow_other_vocabulary: bool = False,
) -> Ensemble:
    """The first checkpoint decides the task and the vocabulary.

    `languages` choose a multilingual model's direction, or serve a checkpoint that records none.
    """
    activate()
    if user_dir is not None:
        if not user_dir.exists():
            raise UserError(f"--user-dir {user_dir} does not exist")
        utils.import_user_module(argparse.Namespace(user_dir=str(user_dir)))

    state = _read(checkpoints[0])
    data = data or find_data_folder(checkpoints[0], _training_data(state))
    if not dictionary_languages(data):
        raise UserError(f"{data} is not a fairseq data folder: it has no dict.*.txt")
    if known := languages_of(state):
        pair = multilingual.choose_direction(known, checkpoints[0], *languages, any_language=allow_other_vocabulary)
        task = _set_up_multilingual_task(state, data, pair, known)
    else:
        pair = _language_pair(state, checkpoints[0], data, languages)
        task = _set_up_task(state, data, pair)
    if sentencepiece_model is None and not (data / MODEL_FILE).is_file():
        raise UserError(f"{data} has no {MODEL_FILE}. Pass the one that split its text as --sentencepiece-model")
    pieces_path = sentencepiece_model or data / MODEL_FILE
    pieces = load_model(pieces_path)

    # The plug-in makes fairseq's loader compare a checkpoint's record of its vocabulary with the task's.
    overrides = {"allow_other_vocabulary": allow_other_vocabulary, "sentencepiece_model": str(pieces_path)}
    members = []
    for index, path in enumerate(checkpoints):
        if index:
            state = _read(path)
            if not allow_other_vocabulary:
                _check_member(state, path, pair, known)
        record = read_vocabulary(state)
        # With a record, the first model's dictionaries are cut down to its size if they have grown since.
        _check_sizes(state["model"], task, path, data, may_have_grown=record is not None and index == 0)
        _check_finite(state["model"], path)
        members += checkpoint_utils.load_model_ensemble_and_task([str(path)], overrides, task=task, state=state)[0]
        if not (allow_other_vocabulary or (record and record["sentencepiece"])):
            check_model_fits(pieces, task.source_dictionary.symbols, pieces_path, data)
    source, target = (Tokenizer(pieces, side.symbols) for side in (task.source_dictionary, task.target_dictionary))
    files = [*checkpoints, pieces_path, *data.glob("dict.*.txt")]
    return Ensemble(task, members, source, target, pair[1], known, pieces_path, files)


def _read(path: Path) -> Checkpoint:
    try:
        state = checkpoint_utils.load_checkpoint_to_cpu(str(path))
        settings, model_settings = state["cfg"].task, state["cfg"].model
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is not a fairseq checkpoint: it has no training configuration") from None
    task_name = _registered_name(settings, "task", tasks.TASK_REGISTRY, path)
    if not issubclass(tasks.TASK_REGISTRY[task_name], TranslationTask | multilingual.Task):
        raise UserError(f"{path} is for --task {task_name}, which this cannot run. Use fairseq-generate")
    _registered_name(model_settings, "arch", {*models.ARCH_MODEL_REGISTRY, *models.MODEL_REGISTRY}, path)
    return state


def _registered_name(settings: object, flag: str, registry: Container[str], path: Path) -> str:
    name = str(getattr(settings, "_name", None) or getattr(settings, flag, None))
    if name not in registry:
        raise UserError(f"{path} needs --{flag} {name}, which is not fairseq's. Pass its folder as --user-dir")
    return name


def _training_data(state: Checkpoint) -> Path:
    return Path(state["cfg"].task.data.split(os.pathsep)[0])


def _recorded_languages(state: Checkpoint) -> tuple[str, str]:
    """Both are empty if fairseq inferred them, unless the plug-in wrote the checkpoint."""
    return state["cfg"].task.source_lang or "", state["cfg"].task.target_lang or ""


def _check_direction(path: Path, recorded: tuple[str, str], wanted: tuple[str, str]) -> None:
    if not all(map(same_language, recorded, wanted)):
        raise UserError(f"{path} translates {' to '.join(recorded)}, not {' to '.join(wanted)}")


def _check_member(state: Checkpoint, path: Path, pair: tuple[str, str], first: Multilingual | None) -> None:
    """A later model of an ensemble reads the input that is made for the first."""
    known = languages_of(state)
    tags = [each and dataclasses.replace(each, lang_pairs=[]) for each in (first, known)]
    if tags[0] != tags[1]:
        raise UserError(f"{path} has other language tags than the ensemble's first model")
    if known:
        multilingual.choose_direction(known, path, *pair)
    elif all(_recorded_languages(state)):
        _check_direction(path, _recorded_languages(state), pair)


def _language_pair(state: Checkpoint, path: Path, data: Path, given: tuple[str | None, str | None]) -> tuple[str, str]:
    """As the checkpoint has them; failing that as given; failing that from the names of the data's files."""
    (source, target), recorded = given, _recorded_languages(state)
    if all(recorded):
        _check_direction(path, recorded, (source or recorded[0], target or recorded[1]))
        return recorded
    if source and target:
        return source, target
    present = dictionary_languages(data)
    if one := source or target:
        others = [language for language in present if not same_language(language, one)]
        if len(others) == 1:
            return source or others[0], target or others[0]
    else:
        for folder in filter(Path.is_dir, (data, _training_data(state))):
            source, target = data_utils.infer_language_pair(str(folder))
            if source in present and target in present:
                return str(source), str(target)
    raise UserError(
        f"{path} does not record its languages, and {data} has dictionaries for {' and '.join(present)}. "
        "Give the direction with --source-lang and --target-lang"
    )


def _set_up_task(state: Checkpoint, data: Path, languages: tuple[str, str]) -> TranslationTask:
    settings = state["cfg"].task
    settings.data = str(data)
    paths = [find_dictionary(data, language) for language in languages]
    for path in paths:
        read_dictionary(path)  # for its message about a damaged one
    settings.source_lang, settings.target_lang = (path.stem.removeprefix("dict.") for path in paths)
    if getattr(settings, "eval_bleu", False):  # or building the model would need training's detokenizer
        settings.eval_bleu = False
    if state.get("args") is not None:  # fairseq prefers this older copy of the settings where there is one
        state["args"].data = str(data)
    return tasks.setup_task(settings)


def _set_up_multilingual_task(state: Checkpoint, data: Path, pair: tuple[str, str], known: Multilingual) -> FairseqTask:
    if not known.langs:
        raise UserError(f"the model's list of languages, {section(state, 'task')['lang_dict']}, is not there now")
    for language in pair:
        read_dictionary(data / f"dict.{language}.txt")  # for its message about a missing or damaged one
    settings = argparse.Namespace(**{**vars(state["cfg"].task), **multilingual.as_settings(known)})
    settings.data, settings.source_lang, settings.target_lang = str(data), *pair
    settings.source_dict = settings.target_dict = settings.fixed_dictionary = None
    return tasks.setup_task(settings)


def _check_sizes(
    weights: dict[str, torch.Tensor], task: FairseqTask, path: Path, data: Path, may_have_grown: bool
) -> None:
    for side, dictionary in (("encoder", task.source_dictionary), ("decoder", task.target_dictionary)):
        table = weights.get(f"{side}.embed_tokens.weight")
        if table is not None and (len(dictionary) < len(table) if may_have_grown else len(dictionary) != len(table)):
            raise UserError(
                f"{path} has a vocabulary of {len(table)} but {data} has one of {len(dictionary)}. "
                "Pass the folder that it was trained on as --data"
            )


def _check_finite(weights: dict[str, torch.Tensor], path: Path) -> None:
    for name, weight in weights.items():
        # fairseq keeps an uninitialised tensor under this name, only for its type and device.
        if torch.is_tensor(weight) and not name.endswith("_float_tensor") and not weight.isfinite().all():
            raise UserError(f"{path} has NaN or infinity in {name}: its training diverged. Use an earlier checkpoint")
