"""What fairseq and hydra 1.0 need from Python itself before they can be imported."""

from __future__ import annotations

import dataclasses
import sys
from importlib.machinery import FileFinder
from typing import Any

_CONFIG_PACKAGES = ("fairseq", "hydra")


def allow_dataclass_defaults() -> None:
    """Python 3.11 refuses unhashable field defaults, and both libraries use config instances as defaults.

    Their dataclasses, and users' subclasses of them, are made hashable as they are defined. No other class changes.
    """
    process_class = vars(dataclasses)["_process_class"]
    if sys.version_info < (3, 11) or process_class.__module__ == __name__:
        return

    def process_config_class(cls: type, *args: Any, **kwargs: Any) -> type:
        result = process_class(cls, *args, **kwargs)
        packages = (str(base.__module__).partition(".")[0] for base in result.__mro__)
        if result.__hash__ is None and any(package in _CONFIG_PACKAGES for package in packages):
            result.__hash__ = object.__hash__
        return result

    vars(dataclasses)["_process_class"] = process_config_class


def restore_find_module() -> None:
    """hydra 1.0 finds its plug-ins through ``FileFinder.find_module``, which Python 3.12 removed."""
    if hasattr(FileFinder, "find_module"):
        return

    def find_module(self: FileFinder, name: str) -> Any:
        spec = self.find_spec(name)
        return spec.loader if spec else None

    FileFinder.find_module = find_module  # type: ignore[attr-defined,assignment,method-assign]
