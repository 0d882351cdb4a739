"""What fairseq and hydra 1.0 need from Python itself before they can be imported."""

from __future__ import annotations

import dataclasses
import sys
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import FileFinder
from types import ModuleType
from typing import Any

_CONFIG_PACKAGES = ("fairseq", "hydra")
_NEWEST_PYTHON = (3, 14)


def repair() -> None:
    _allow_dataclass_defaults()
    _restore_find_module()
    _restore_typing_io()


@contextmanager
def naming_supported_versions() -> Iterator[None]:
    """If fairseq fails to import on a Python newer than these repairs, the error says which one to use."""
    try:
        yield
    except Exception as error:
        if sys.version_info[:2] <= _NEWEST_PYTHON:
            raise
        newest = ".".join(map(str, _NEWEST_PYTHON))
        raise ImportError(f"fairseq does not import on this Python ({error}). Use Python 3.10 to {newest}.") from error


def recognise_optional_fields(dataclass_utils: ModuleType) -> None:
    """fairseq recognises ``Optional[X]`` by how it prints, and Python 3.14 prints it as ``X | None``."""
    if sys.version_info < (3, 14):
        return
    stock_interpret = dataclass_utils.interpret_dc_type

    def interpret_dc_type(field_type: Any) -> Any:
        members = typing.get_args(field_type)
        if typing.get_origin(field_type) is typing.Union and type(None) in members:
            return next(member for member in members if member is not type(None))
        return stock_interpret(field_type)

    vars(dataclass_utils)["interpret_dc_type"] = interpret_dc_type


def _allow_dataclass_defaults() -> None:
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


def _restore_find_module() -> None:
    """hydra 1.0 finds its plug-ins through ``FileFinder.find_module``, which Python 3.12 removed."""
    if hasattr(FileFinder, "find_module"):
        return

    def find_module(self: FileFinder, name: str) -> Any:
        spec = self.find_spec(name)
        return spec.loader if spec else None

    FileFinder.find_module = find_module  # type: ignore[attr-defined,assignment,method-assign]


def _restore_typing_io() -> None:
    """hydra's generated parser and antlr 4.8 import ``TextIO`` from ``typing.io``, which Python 3.13 removed."""
    if "typing.io" not in sys.modules:
        sys.modules["typing.io"] = module = ModuleType("typing.io")
        vars(module).update(IO=typing.IO, TextIO=typing.TextIO, BinaryIO=typing.BinaryIO)
