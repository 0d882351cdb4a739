"""Puts the fused models, criterion and optimizer into NeurST's registries."""

from __future__ import annotations

import argparse
import functools
import logging
from collections.abc import Sequence
from typing import Any

from neurst.models.encoder_decoder_ensemble_model import EncoderDecoderEnsembleModel
from neurst.models.model import BaseModel
from neurst.training import training_utils
from neurst.utils.registry import REGISTRIED_CLS2ALIAS, REGISTRIES

from lsaccel.errors import UserError
from lsaccel.tf_ext.adam import Adam
from lsaccel.tf_ext.neurst_plugin.criterion import LabelSmoothedCrossEntropy
from lsaccel.tf_ext.neurst_plugin.models import FusedModel, SpeechTransformer, Transformer

logger = logging.getLogger("lsaccel")

# The registry, our name in it, and the class. Each class has the name of the stock class that it replaces.
_FUSED: tuple[tuple[str, str, type], ...] = (
    ("model", "ls_transformer", Transformer),
    ("model", "ls_speech_transformer", SpeechTransformer),
    ("criterion", "ls_label_smoothed_cross_entropy", LabelSmoothedCrossEntropy),
    ("optimizer", "ls_adam", Adam),
)


def on_import(command_line: Sequence[str]) -> None:
    """Registers the `ls_` names. Stock's names are taken over only if the command asks for that with `--include`."""
    for registry, name, fused in _FUSED:
        REGISTRIES["tf"][registry][name] = fused
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--include", nargs="*", action="extend", default=[])
    included = parser.parse_known_args(command_line)[0].include
    if "lsaccel.tf_ext" in included:
        take_over_stock_names()
    elif __package__ in included:
        _refuse_horovod()


@functools.cache  # once is enough
def take_over_stock_names() -> None:
    """Makes a stock configuration select the fused classes."""
    for registry, _, fused in _FUSED:
        aliases = REGISTRIED_CLS2ALIAS["tf"][registry][fused.__name__]
        REGISTRIES["tf"][registry].update(dict.fromkeys(aliases, fused))
    _report_unfused_models()
    _refuse_horovod()


def _report_unfused_models() -> None:
    """Every model passes through `BaseModel.__init__`, so this also sees those that users register later."""
    stock_init = BaseModel.__init__

    @functools.wraps(stock_init)
    def init(model: BaseModel, *args: Any, **kwargs: Any) -> None:
        stock_init(model, *args, **kwargs)
        if not isinstance(model, FusedModel | EncoderDecoderEnsembleModel):
            _report_unfused(type(model).__name__)

    BaseModel.__init__ = init


@functools.cache  # a validator builds the model a second time
def _report_unfused(name: str) -> None:
    logger.warning("lsaccel: %s runs on NeurST's own layers; only Transformer and SpeechTransformer are fused", name)


def _refuse_horovod() -> None:
    """NeurST calls a private function of Horovod's with 8 arguments, and current Horovod needs 9."""
    stock_handle = training_utils.handle_distribution_strategy

    @functools.wraps(stock_handle)
    def handle_distribution_strategy(strategy: str | dict[str, Any] | None) -> Any:
        name = strategy.get("distribution_strategy") if isinstance(strategy, dict) else strategy
        if training_utils.is_third_party_allreduce(str(name).lower()):
            raise UserError(
                f"--distribution_strategy {name} is not supported: NeurST's Horovod and BytePS code predates today's "
                "libraries. For several GPUs, use --distribution_strategy mirrored, or multi_worker_mirrored on "
                "several machines"
            )
        return stock_handle(strategy)

    training_utils.handle_distribution_strategy = handle_distribution_strategy
