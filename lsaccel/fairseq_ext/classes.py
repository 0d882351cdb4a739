"""Changing a built module's class, and telling stock's methods from a user's."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from typing import Any

from lsaccel.engine.checks.provenance import change_in, change_in_class, change_in_function, change_in_members

_PACKAGE = "fairseq"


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


def patched(owner: Any, names: Collection[str], kept: Collection[str] = ()) -> str | None:
    """Names a change to the functions `names` of a class or a module, or to anything that they use but `kept`."""
    return change_in_members(_PACKAGE, owner, names, kept)


def patched_class(*kinds: type) -> str | None:
    """As `patched`, for all the methods of these classes."""
    return next(filter(None, (change_in_class(_PACKAGE, kind, ["add_args"]) for kind in kinds)), None)


def patched_function(function: Any) -> str | None:
    return change_in_function(_PACKAGE, function)


def changed(instance: Any, stock: type, names: Collection[Any], kept: Collection[str] = ()) -> str | None:
    """As `patched`, for methods of `stock` that a fused class stands in for. The instance's own methods count too."""
    return change_in(_PACKAGE, instance, stock, names, kept)


def altered(instance: Any, names: Collection[str], *owners: type, kept: Collection[str] = ()) -> str | None:
    """As `changed`, for a caller that would not call the methods at all, and so would skip their overrides too."""
    stock = next((kind for kind in instance.__class__.__mro__ if kind in owners), None)  # also through a weak proxy
    return overridden(instance, names, *owners) or (None if stock is None else changed(instance, stock, names, kept))
