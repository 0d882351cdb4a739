"""Attributes that a trainer lends to a module. The module's copies and pickles get neither them nor anything else of
lsaccel's, so those are plain transformers models.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

_LOANS = "_lsaccel_loans"


class _Loan(NamedTuple):
    lent: object
    earlier: dict[str, object]  # the attribute that it hides, if there was one


def lend(module: torch.nn.Module, name: str, value: object) -> None:
    attributes = vars(module)
    if _LOANS not in attributes:
        attributes[_LOANS] = {}
        lend(module, "__getstate__", functools.partial(_plain_state, module))
    attributes[_LOANS][name] = _Loan(value, {name: attributes[name]} if name in attributes else {})
    attributes[name] = value


@contextlib.contextmanager
def lent(module: torch.nn.Module, name: str, value: object) -> Iterator[None]:
    lend(module, name, value)
    try:
        yield
    finally:
        _take_back(vars(module), name)


def take_all_back(module: torch.nn.Module) -> None:
    _take_all_back(vars(module))


def _take_all_back(attributes: dict[str, Any]) -> None:
    for name in list(attributes.get(_LOANS, ())):
        _take_back(attributes, name)


def _take_back(attributes: dict[str, Any], name: str) -> None:
    """An attribute that someone has set since the loan stays."""
    loans = attributes.get(_LOANS, {})
    if (loan := loans.pop(name, None)) is not None and attributes.get(name) is loan.lent:
        del attributes[name]
        attributes.update(loan.earlier)
    if loans.keys() == {"__getstate__"}:
        _take_back(attributes, "__getstate__")
    if not loans:
        attributes.pop(_LOANS, None)


def _plain_state(module: torch.nn.Module) -> dict[str, Any]:
    state = type(module).__getstate__(module)
    state = state | {_LOANS: dict(state[_LOANS])}
    _take_all_back(state)
    return {name: value for name, value in state.items() if not name.startswith("_lsaccel")}
