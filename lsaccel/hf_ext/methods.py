"""Methods that are set on one model, not on its class, so that the model is saved under stock's name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection

import torch

from lsaccel.engine.checks.provenance import change_in


class _Method(functools.partial):
    """Unlike a bound method it survives a pickle. Its last argument is the module that it is set on."""

    @property
    def __func__(self) -> Callable[..., object]:
        """Accelerate wraps this and binds it anew, so that a deep copy of a prepared model runs on its own weights."""
        function, leading = self.func, self.args[:-1]
        return functools.wraps(self.__wrapped__.__func__)(lambda *args, **kwargs: function(*leading, *args, **kwargs))  # type: ignore[attr-defined]


def method_for(module: torch.nn.Module, name: str, function: Callable[..., object], *leading: object) -> _Method:
    """It calls `function(*leading, module, ...)`, and shows the class's signature, which transformers reads."""
    method = _Method(function, *leading, module)
    functools.update_wrapper(method, getattr(type(module), name).__get__(module), ("__name__", "__doc__"), ())
    return method


def is_replaced(module: torch.nn.Module, name: str) -> bool:
    return isinstance(vars(module).get(name), _Method)


def has_stock_method(module: torch.nn.Module, name: str, stock_class: type) -> bool:
    """Whether the method is `stock_class`'s, apart from lsaccel's engine and Accelerate's autocast."""
    stock, method = getattr(stock_class, name), vars(module).get(name)
    if getattr(method, "__globals__", {}).get("__name__", "").startswith("accelerate."):
        method = vars(module).get(f"_original_{name}", method)
    own = (
        method is None
        or isinstance(method, _Method)
        or getattr(method, "__func__", None) in (stock, inspect.unwrap(stock))
    )
    return own and getattr(type(module), name) is stock


def method_obstacle(module: torch.nn.Module, name: str, stock_class: type, kept: Collection[str] = ()) -> str | None:
    """Why the method would not do what the release's does. A rehearsal vouches for a `forward` of no known release."""
    if not has_stock_method(module, name, stock_class):
        return f"{type(module).__name__} has a {name} method of its own"
    return change_in("transformers", module, stock_class, [name], kept, rehearsed=name == "forward")
