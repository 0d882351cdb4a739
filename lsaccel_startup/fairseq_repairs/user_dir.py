"""``--user-dir lsaccel`` means the installed package, from any folder and whether or not it is imported already.

fairseq looks only in the current folder and beside itself, which misses an editable install, and it does nothing for,
or refuses, a package that something else imported first.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
from typing import Any

_PACKAGE = "lsaccel"


def repair() -> None:
    from fairseq import utils
    from fairseq.dataclass import initialize

    stock_import, stock_add_defaults = utils.import_user_module, initialize.add_defaults

    @functools.wraps(stock_import)
    def import_user_module(args: Any) -> None:
        user_dir = getattr(args, "user_dir", None)
        if user_dir is not None and _is_lsaccel(os.fspath(user_dir)):
            importlib.import_module(f"{_PACKAGE}.fairseq_ext").activate()
        else:
            stock_import(args)

    @functools.wraps(stock_add_defaults)
    def add_defaults(cfg: Any) -> None:
        """fairseq-hydra-train loads a user directory only inside `call_main`, which the plug-in wraps."""
        if cfg.common.user_dir and _is_lsaccel(cfg.common.user_dir):
            import_user_module(cfg.common)
        stock_add_defaults(cfg)

    utils.import_user_module, initialize.add_defaults = import_user_module, add_defaults


def _is_lsaccel(user_dir: str) -> bool:
    if os.path.normpath(user_dir) == _PACKAGE:
        return True
    spec = importlib.util.find_spec(_PACKAGE)
    if spec is None or spec.origin is None:
        return False
    return os.path.realpath(user_dir) == os.path.realpath(os.path.dirname(spec.origin))
