"""Changing a built module's class, and telling stock's methods from a user's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

from lsaccel.engine.checks.snapshot import is_written_in


def insert_class(instance: Any, fused: type) -> None:
    """Puts `fused`, a subclass of a stock class, directly above that class in the instance's ancestry.

    So a user's overrides still come first, and their `super()` calls reach the fused methods.
    """
    if not isinstance(instance, fused):
        own: type = type(instance)
        instance.__class__ = _combined(own, fused)


@functools.cache
def _combined(own: type, fused: type) -> type:
    if issubclass(fused, own):
        return fused

    def reduce(instance: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (own, fused), vars(instance)  # pickle could not find this class by its name

    return type(own.__name__, (own, fused), {"__module__": __name__, "__reduce_ex__": reduce})


def _blank(own: type, fused: type) -> Any:
    return object.__new__(_combined(own, fused))


def overridden(instance: Any, names: Iterable[str], *owners: type) -> str | None:
    """Says which of the methods `names` is not that of any of `owners`, or None if they all are."""
    for name in names:
        method, stock = getattr(instance, name, None), [getattr(owner, name, False) for owner in owners]
        if method is not None and getattr(method, "__func__", None) not in stock:
            return f"{type(instance).__name__} overrides {name}"
    return None


def patched(owner: Any, names: Iterable[str]) -> str | None:
    """Says which of the functions `names` of a class or a module is no longer what fairseq wrote."""
    for name in names:
        function = getattr(owner, name, None)
        if function is not None and not is_written_in(function, "fairseq"):
            return f"{owner.__name__}.{name} was patched"
    return None


def altered(instance: Any, names: Collection[str], *owners: type) -> str | None:
    """Says which of the methods `names` is overridden, or patched on its class."""
    return overridden(instance, names, *owners) or patched(instance.__class__, names)  # also through a weak proxy
