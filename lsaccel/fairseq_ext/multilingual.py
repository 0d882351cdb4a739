"""fairseq's `translation_multi_simple_epoch`: the languages and tags of a trained model, and its validation data."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq import tasks
from fairseq.data import ConcatDataset
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask as Task

from lsaccel.errors import UserError
from lsaccel.languages import Multilingual, closest

logger = logging.getLogger("lsaccel")

TASK = "translation_multi_simple_epoch"
_TAG = re.compile(r"__(\w+)__|\[(\w+)\]")
_PAIR_KEY = "language_pair"


def is_multilingual(task: object) -> bool:
    return isinstance(task, Task)


def is_multilingual_name(name: object) -> bool:
    return issubclass(tasks.TASK_REGISTRY.get(name, object), Task)


def has_decoder_tag(task: Task) -> bool:
    return bool(task.args.langtoks["main"][1])


def describe(settings: Mapping[str, Any], added: Sequence[str] = ()) -> Multilingual | None:
    """What a task's saved `settings` say, or None for another task. `added` are its dictionary's last entries."""
    if not is_multilingual_name(settings.get("_name") or settings.get("task")):
        return None
    pairs = settings["lang_pairs"]
    pairs = pairs.split(",") if isinstance(pairs, str) else list(pairs)
    langs = settings.get("langs") or sorted({language for pair in pairs for language in pair.split("-")})
    if lang_dict := settings.get("lang_dict"):  # that file may be gone, but the tags keep its order
        langs = [tag[1] or tag[2] for tag in map(_TAG.fullmatch, added) if tag]
        langs = langs or (Path(lang_dict).read_text(encoding="utf-8").split() if Path(lang_dict).is_file() else [])
    encoder, decoder = (settings.get("langtoks") or {}).get("main") or (
        settings.get("encoder_langtok"),
        settings.get("decoder_langtok"),
    )
    return Multilingual(list(langs), pairs, encoder, bool(decoder), settings.get("lang_tok_style") or "multilingual")


def as_settings(model: Multilingual) -> dict[str, Any]:
    """The task's settings that need no file beside the dictionaries."""
    settings = {**dataclasses.asdict(model), "lang_pairs": ",".join(model.lang_pairs), "lang_dict": None}
    return settings if model.langs else {**settings, "langs": None}


def choose_direction(
    model: Multilingual, name: object, source: str | None, target: str | None, any_language: bool = False
) -> tuple[str, str]:
    """The model's spelling of both languages. One may be left out where the model has no other on that side.

    With `any_language`, a language needs only a tag, and need not have been on that side in the model's last training.
    """
    chosen = []
    for side, (given, flag, verb) in enumerate(((source, "--source-lang", "from"), (target, "--target-lang", "into"))):
        trained = sorted({pair.split("-")[side] for pair in model.lang_pairs})
        known = model.langs if any_language and given else trained
        index = closest(given, known) if given else 0 if len(known) == 1 else None
        if index is None:
            fault = f"does not translate {verb} {given}" if given else f"translates {verb} several languages"
            raise UserError(
                f"{name} {fault}. Pass {flag} with one of {', '.join(known)} "
                f"(it was trained on {', '.join(model.lang_pairs)})"
            )
        chosen.append(known[index])
    if "-".join(chosen) not in model.lang_pairs:
        logger.warning("%s was not trained on %s, so it will translate that pair less well", name, "-".join(chosen))
    return chosen[0], chosen[1]


def add_validation_flags(parser: argparse.ArgumentParser) -> None:
    """The flags of `translation`'s validation BLEU, which this task lacks."""
    add = parser.add_argument_group("lsaccel: validation of a multilingual model").add_argument
    add("--eval-bleu", action="store_true", help="report BLEU and chrF for each language pair, and their means")
    add("--eval-bleu-args", default="{}", metavar="JSON", help='the search, such as \'{"beam": 4, "lenpen": 0.6}\'')
    add("--eval-bleu-remove-bpe", nargs="?", const="@@ ", help="how to join subwords (default: by the dictionary)")
    add("--eval-tokenized-bleu", action="store_true", help="score the text without sacreBLEU's tokenizer")
    add("--eval-bleu-print-samples", action="store_true", help="print a translation from each batch")


class _PairsInTurn(ConcatDataset):
    """The data of several language pairs, in batches that say which pair each sentence is from."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {**super().__getitem__(index), "id": index}

    def collater(self, samples: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
        batch = super().collater(samples, **options)
        if samples:
            batch[_PAIR_KEY] = torch.bucketize(batch["id"], torch.tensor(self.cumulative_sizes), right=True)
        return batch


def wrap_load_into_concat_dataset(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    def load_into_concat_dataset(manager: Any, *args: Any, **kwargs: Any) -> Any:
        dataset = stock_load(manager, *args, **kwargs)
        scored = getattr(manager.args, "eval_bleu", False) and type(dataset) is ConcatDataset
        return _PairsInTurn(dataset.datasets) if scored else dataset

    return load_into_concat_dataset


def pairs_in(sample: Mapping[str, Any]) -> np.ndarray:
    """Each sentence's position in `--lang-pairs`."""
    if _PAIR_KEY not in sample:
        raise UserError("--eval-bleu needs a validation set that is not the training set. Prepare one with --validpref")
    return sample[_PAIR_KEY].cpu().numpy()
