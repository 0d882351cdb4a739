"""fairseq-hydra-train: its error printer, and models that are configured by argparse."""

from __future__ import annotations

import traceback
from typing import Any


def repair() -> None:
    _print_errors()


def _print_errors() -> None:
    """hydra 1.0 passes ``etype=`` and a fake traceback, both of which crash current Python and hide the real error."""
    from hydra._internal import utils

    def print_exception(etype: Any, value: BaseException, tb: Any) -> None:
        traceback.print_exception(value)

    if hasattr(utils, "print_exception"):
        utils.print_exception = print_exception
