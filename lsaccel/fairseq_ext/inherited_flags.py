"""Flags that a checkpoint already answers: the architecture when fine-tuning, and the task and tags when using it.

The checkpoint's values become the flags' defaults. A value that the user gives instead is refused.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

from fairseq import models, tasks

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import multilingual, options
from lsaccel.fairseq_ext.checkpoint import settings
from lsaccel.fairseq_ext.checkpoint.format import State
from lsaccel.fairseq_ext.generation.settings import check_length_penalty

_TAG_FLAGS = ("encoder_langtok", "decoder_langtok", "lang_tok_style", "lang_tok_replacing_bos_eos")


def wrap_parse_args_and_arch(stock_parse: Callable[..., Any]) -> Callable[..., Any]:
    def parse_args_and_arch(
        parser: argparse.ArgumentParser,
        input_args: list[str] | None = None,
        parse_known: bool = False,
        suppress_defaults: bool = False,
        modify_parser: Callable[[argparse.ArgumentParser], None] | None = None,
    ) -> Any:
        flags = parser._option_string_actions
        trains, searches = "--max-update" in flags, "--beam" in flags
        given = _flags_that_name_a_model(input_args)
        path = given.finetune_from_model if trains else given.path and given.path.split(os.pathsep)[0]
        checkpoint = settings.peek(path) if path else None
        if trains and path and checkpoint is None and given.arch is None:
            example = os.path.join(path if os.path.isdir(path) else "checkpoints", "checkpoint_best.pt")
            raise UserError(f"--finetune-from-model {path} is not a checkpoint. Name a file, such as {example}")
        defaults = {}
        if checkpoint is not None:
            defaults = _for_fine_tuning(checkpoint, given) if trains else _for_inference(checkpoint, given, parser)

        def modify(parser: argparse.ArgumentParser) -> None:
            if modify_parser is not None:
                modify_parser(parser)
            parser.set_defaults(**defaults)
            if trains and "--lang-tok-style" in flags and "--eval-bleu" not in flags:
                multilingual.add_validation_flags(parser)

        result = stock_parse(parser, input_args, parse_known, suppress_defaults, modify)
        args = result[0] if isinstance(result, tuple) else result
        if searches:
            check_length_penalty(getattr(args, "lenpen", 1))
        if checkpoint is not None and trains:
            settings.refuse_other_architecture(path, checkpoint, args)
            _refuse_another_runs_folder(args)
        elif checkpoint is not None and searches and not suppress_defaults:
            _choose_languages(path, checkpoint, args)
        return result

    return parse_args_and_arch


def _flags_that_name_a_model(input_args: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for spellings in (["--finetune-from-model"], ["--path"], ["--task"], ["--arch", "-a"], ["--lang-dict"]):
        parser.add_argument(*spellings, nargs="?")  # fairseq's own parser reports a missing value
    return parser.parse_known_args(input_args)[0]


def _for_fine_tuning(checkpoint: State, given: argparse.Namespace) -> dict[str, Any]:
    """Another --arch keeps its own sizes, which must then agree with the checkpoint's."""
    saved = str(settings.architecture_name(checkpoint))
    if given.arch is None and saved not in models.ARCH_MODEL_REGISTRY:
        raise UserError(f"{given.finetune_from_model} needs --arch {saved}. Pass the folder with it as --user-dir")
    if given.arch is not None and given.arch.removeprefix("ls_") != saved.removeprefix("ls_"):
        return {}
    return {"arch": saved, **settings.architecture(checkpoint)}


def _for_inference(checkpoint: State, given: argparse.Namespace, parser: argparse.ArgumentParser) -> dict[str, Any]:
    saved = settings.section(checkpoint, "task")
    name, languages = saved.get("_name") or saved.get("task"), settings.languages_of(checkpoint)
    if "--beam" not in parser._option_string_actions or languages is None:
        # fairseq-validate builds the checkpoint's own task, and yet has no default for the flag.
        return {"task": name} if parser.get_default("task") is None and name in tasks.TASK_REGISTRY else {}
    if given.task is not None and not multilingual.is_multilingual_name(given.task):
        raise UserError(f"{given.path} is multilingual, and cannot run under --task {given.task}. Leave that flag out")
    defaults = {"task": name, **multilingual.as_settings(languages)}
    defaults |= {key: saved[key] for key in ("lang_tok_replacing_bos_eos", "langtoks_specs") if key in saved}
    return {**defaults, "langs": None} if given.lang_dict else defaults


def _choose_languages(path: str, checkpoint: State, args: argparse.Namespace) -> None:
    languages = settings.languages_of(checkpoint)
    if languages is None:
        return
    allowed = getattr(args, options.OTHER_VOCABULARY, False)
    saved = {**settings.section(checkpoint, "task"), **multilingual.as_settings(languages)}
    for name in _TAG_FLAGS:
        if not allowed and (saved.get(name) or None) != (getattr(args, name) or None):
            flag = f"--{name.replace('_', '-')}"
            raise UserError(f"{path} was trained with other language tags than {flag} asks for. Leave that flag out")
    args.source_lang, args.target_lang = multilingual.choose_direction(
        languages, path, args.source_lang, args.target_lang, any_language=allowed
    )


def _refuse_another_runs_folder(args: argparse.Namespace) -> None:
    """With a last checkpoint in --save-dir, fairseq resumes from it and ignores --finetune-from-model."""
    last = os.path.join(args.save_dir, "checkpoint_last.pt")
    checkpoint = settings.peek(last)
    if checkpoint is not None and not settings.section(checkpoint, "checkpoint").get("finetune_from_model"):
        raise UserError(
            f"{last} is from a run that was not fine-tuned, and would be resumed in place of "
            f"{args.finetune_from_model}. Give the new run a --save-dir of its own"
        )
