"""Ways to change what fairseq sees without changing it for anyone else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any


def overlay(module: ModuleType, **replacements: Any) -> ModuleType:
    """A stand-in for ``module`` in which only the given names differ."""
    stand_in = ModuleType(module.__name__)
    vars(stand_in).update(replacements, __getattr__=lambda name: getattr(module, name))
    return stand_in


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of a module or class for the length of a ``with`` block."""
    absent = object()
    previous = vars(owner).get(name, absent)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if previous is absent:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)
