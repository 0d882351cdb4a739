"""Puts the fused model, criterion and optimizer into NeurST's registries."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from neurst.utils.registry import REGISTRIED_CLS2ALIAS, REGISTRIES

from lsaccel.errors import UserError
from lsaccel.tf_ext.adam import Adam
from lsaccel.tf_ext.neurst_criterion import LabelSmoothedCrossEntropy
from lsaccel.tf_ext.neurst_model import USE_STOCK, Transformer

# Registry -> our name, and the class. Each class has the name of the stock class that it stands for.
_PARTS: dict[str, tuple[str, type]] = {
    "model": ("ls_transformer", Transformer),
    "criterion": ("ls_label_smoothed_cross_entropy", LabelSmoothedCrossEntropy),
    "optimizer": ("ls_adam", Adam),
}


def on_import(command_line: Sequence[str]) -> None:
    """Registers the parts by name. Only a command that asks, with `--include`, has stock's names taken over."""
    for registry, (name, part) in _PARTS.items():
        REGISTRIES["tf"][registry][name] = part
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--include", nargs="*", action="extend", default=[])
    if __package__ in parser.parse_known_args(command_line)[0].include:
        take_over_stock_names()


def take_over_stock_names() -> None:
    """Makes a stock configuration select the fused parts, and refuses the models that have no fused form."""
    for registry, (_, part) in _PARTS.items():
        REGISTRIES["tf"][registry].update(dict.fromkeys(REGISTRIED_CLS2ALIAS["tf"][registry][part.__name__], part))
    models = REGISTRIES["tf"]["model"]
    for name, model in models.items():
        if model.__module__.startswith("neurst.models."):
            models[name] = type(model.__name__, (_Refused, model), {"__module__": __name__})


class _Refused:
    @classmethod
    def new(cls, *args: Any, **kwargs: Any) -> None:
        raise UserError(f"model.class {cls.__name__} has no fused form; only Transformer has. {USE_STOCK}")
