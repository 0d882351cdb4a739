"""The two BART tasks, which crash as published."""

from __future__ import annotations

import argparse
import functools
from typing import Any


def repair() -> None:
    _give_bart_translation_its_args()
    _share_denoising_flags()


def _give_bart_translation_its_args() -> None:
    """translation_from_pretrained_bart reads ``self.args``, which its base class renamed to ``cfg``."""
    from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask as Task

    if not hasattr(Task, "args"):
        Task.args = functools.cached_property(lambda task: task.cfg)  # unlike a property, a subclass may assign it
        Task.args.__set_name__(Task, "args")


def _share_denoising_flags() -> None:
    """denoising defines --max-source-positions and --max-target-positions, and so does the model."""
    from fairseq.tasks.denoising import DenoisingTask

    if "add_args" in vars(DenoisingTask):
        stock_add_args = DenoisingTask.add_args
        DenoisingTask.add_args = staticmethod(lambda parser: stock_add_args(_SharingParser(parser)))


class _SharingParser:
    """Passes for a parser. A flag that exists already only takes the new default."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parser = parser

    def add_argument(self, *flags: str, **options: Any) -> argparse.Action:
        existing = self._parser._option_string_actions.get(flags[0])
        if existing is None:
            return self._parser.add_argument(*flags, **options)
        existing.default = options.get("default", existing.default)
        return existing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)
