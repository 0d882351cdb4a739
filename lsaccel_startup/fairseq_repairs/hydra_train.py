"""fairseq-hydra-train: its error printer, and models that are configured by argparse."""

from __future__ import annotations

import functools
import traceback
from typing import Any


def repair() -> None:
    _default_base_layers()
    _print_errors()


def _default_base_layers() -> None:
    """A model without a config class reads every missing key as None, and the trainer tests ``base_layers > 0``."""
    from fairseq.trainer import Trainer

    stock_init = Trainer.__init__

    @functools.wraps(stock_init)
    def init(trainer: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        if getattr(getattr(cfg, "model", None), "base_layers", 0) is None:
            cfg.model.base_layers = 0
        stock_init(trainer, cfg, *args, **kwargs)

    Trainer.__init__ = init


def _print_errors() -> None:
    """hydra 1.0 passes ``etype=`` and a fake traceback, both of which crash current Python and hide the real error."""
    from hydra._internal import utils

    def print_exception(etype: Any, value: BaseException, tb: Any) -> None:
        traceback.print_exception(value)

    if hasattr(utils, "print_exception"):
        vars(utils)["print_exception"] = print_exception
