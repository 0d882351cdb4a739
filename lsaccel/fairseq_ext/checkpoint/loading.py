"""Records a run's vocabulary in its checkpoints, and refuses a checkpoint that is loaded with another one."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils, tasks
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from omegaconf.errors import MissingMandatoryValue

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import options
from lsaccel.fairseq_ext.checkpoint import appended, settings, vocabulary
from lsaccel.fairseq_ext.checkpoint.format import State
from lsaccel.fairseq_ext.checkpoint.optimizer_state import refuse_other_optimizer
from lsaccel.fairseq_ext.checkpoint.vocabulary import Vocabulary
from lsaccel_startup.fairseq_repairs.patching import replaced

logger = logging.getLogger("lsaccel")


def refuse_differences(path: str | Path, differences: Iterator[str], allowed: bool) -> None:
    difference = next(differences, None)
    if difference is not None and not allowed:
        raise UserError(
            f"{path} was trained {difference}. Use what it was trained with (`lsaccel prepare --vocab-from` encodes "
            f"new text with an old vocabulary), or add {options.OTHER_VOCABULARY_FLAG} if you mean it."
        )
    if difference is not None:
        logger.warning("%s was trained %s", path, difference)


def wrap_state_dict(stock_state_dict: Callable[[Trainer], State]) -> Callable[[Trainer], State]:
    def state_dict(trainer: Trainer) -> State:
        checkpoint = stock_state_dict(trainer)
        checkpoint[vocabulary.RECORD] = record = _vocabulary_of(trainer)
        task = checkpoint["cfg"].get("task") if isinstance(checkpoint["cfg"], dict) else None
        if record["languages"] and isinstance(task, dict) and "source_lang" in task:
            task["source_lang"], task["target_lang"] = record["languages"]  # stock forgets those that it inferred
        return checkpoint

    return state_dict


def wrap_load_checkpoint(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    def load_checkpoint(
        trainer: Trainer, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
    ) -> Any:
        if Path(filename).is_dir():  # fairseq would find no checkpoint there, and train from scratch
            example = next(iter(sorted(Path(filename).glob("*.pt"))), Path(filename, "model.pt"))
            raise UserError(f"{filename} is a folder. Name the checkpoint to load, such as {example}.")
        _vocabulary_of(trainer)  # now, because the files may be replaced during the run

        def examine(path: str, checkpoint: State) -> None:
            settings.refuse_other_architecture(path, checkpoint, trainer.cfg.model)
            if not reset_optimizer:
                refuse_other_optimizer(path, checkpoint, trainer.cfg)
            saved = vocabulary.read_vocabulary(checkpoint)
            if saved is not None:
                dictionaries = vocabulary.task_dictionaries(trainer.task)
                languages = vocabulary.task_languages(trainer.task)
                differences = vocabulary.differences(saved, dictionaries, languages, _sentencepiece_of(trainer))
                refuse_differences(path, differences, options.other_vocabulary_allowed(trainer.cfg))
                appended.grow_tables(checkpoint, saved, dictionaries, trainer.get_model())

        with _on_reading([filename], examine):
            return stock_load(trainer, filename, reset_optimizer, *args, **kwargs)

    return load_checkpoint


def wrap_load_ensemble(stock_load: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(stock_load)

    def load_model_ensemble_and_task(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        overrides, task, stock_setup = given.get("arg_overrides") or {}, given.get("task"), tasks.setup_task
        unchecked: list[tuple[str, Vocabulary]] = []

        def check_once_there_is_a_task() -> None:
            while task is not None and unchecked:
                _check_for_inference(*unchecked.pop(), task, overrides)

        def examine(path: str, checkpoint: State) -> None:
            saved = vocabulary.read_vocabulary(checkpoint)
            if saved is not None and not checkpoint.get("task_state"):  # such a task brings its own dictionaries
                unchecked.append((path, saved))
                check_once_there_is_a_task()

        def setup_task(*task_args: Any, **task_kwargs: Any) -> FairseqTask:
            nonlocal task
            built = stock_setup(*task_args, **task_kwargs)
            task = built if task is None else task
            check_once_there_is_a_task()
            return built

        if given.get("state") is not None:
            examine(given["filenames"][0], given["state"])
        with _on_reading(given["filenames"], examine), replaced(tasks, "setup_task", setup_task):
            return stock_load(*args, **kwargs)

    return load_model_ensemble_and_task


def wrap_build_bpe(stock_build: Callable[..., Any]) -> Callable[..., Any]:
    def build_bpe(task: FairseqTask, args: Any) -> Any:
        model = vocabulary.find_sentencepiece(None, _named_sentencepiece(args))
        for path, saved, allowed in vars(task).get("_lsaccel_models", ()):
            refuse_differences(path, vocabulary.differences(saved, [], None, model), allowed)
        return stock_build(task, args)

    return build_bpe


def _check_for_inference(path: str, saved: Vocabulary, task: FairseqTask, overrides: dict[str, Any]) -> None:
    allowed = bool(overrides.get(options.OTHER_VOCABULARY))
    dictionaries = vocabulary.task_dictionaries(task)
    pieces = vocabulary.find_sentencepiece(vocabulary.data_folder(task), overrides.get("sentencepiece_model"))
    languages = vocabulary.task_languages(task)
    refuse_differences(path, vocabulary.differences(saved, dictionaries, languages, pieces), allowed)
    loaded = vars(task).setdefault("_lsaccel_models", [])
    if not loaded:  # an ensemble's first model has been built for the dictionaries as they are
        appended.shorten_dictionaries(saved, dictionaries)
    loaded.append((path, saved, allowed))


@contextmanager
def _on_reading(filenames: Sequence[str], examine: Callable[[str, State], None]) -> Iterator[None]:
    """fairseq reads a checkpoint and loads its weights in one function. This steps in between the two."""
    stock_read = checkpoint_utils.load_checkpoint_to_cpu

    def read(path: str, *args: Any, **kwargs: Any) -> State:
        checkpoint = stock_read(path, *args, **kwargs)
        # fairseq may add a suffix to the name. Any other file is a pretrained part, read by a model as it is built.
        if str(path).startswith(tuple(str(name).removesuffix(".pt") for name in filenames)):
            examine(path, checkpoint)
        return checkpoint

    with replaced(checkpoint_utils, "load_checkpoint_to_cpu", read):
        yield


def _vocabulary_of(trainer: Trainer) -> Vocabulary:
    if "_lsaccel_vocabulary" not in vars(trainer):
        dictionaries, languages = vocabulary.task_dictionaries(trainer.task), vocabulary.task_languages(trainer.task)
        trainer._lsaccel_vocabulary = vocabulary.describe(dictionaries, languages, _sentencepiece_of(trainer))
    return trainer._lsaccel_vocabulary


def _sentencepiece_of(trainer: Trainer) -> Path | None:
    given = _named_sentencepiece(getattr(trainer.cfg, "bpe", None))
    return vocabulary.find_sentencepiece(vocabulary.data_folder(trainer.task), given)


def _named_sentencepiece(settings: object) -> str | None:
    try:
        return getattr(settings, "sentencepiece_model", None)
    except MissingMandatoryValue:  # --bpe sentencepiece alone, which training accepts
        return None
