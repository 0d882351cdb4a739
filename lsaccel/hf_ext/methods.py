"""Methods that are set on one model, not on its class, so that the model is saved under stock's name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

import torch

from lsaccel.engine.checks.snapshot import is_written_in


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
    """Whether the method does what `stock_class`'s does, apart from lsaccel's engine and Accelerate's autocast."""
    stock, method = getattr(stock_class, name), vars(module).get(name)
    if getattr(method, "__globals__", {}).get("__name__", "").startswith("accelerate."):
        method = vars(module).get(f"_original_{name}", method)
    own = method is None or isinstance(method, _Method)
    inherited = getattr(type(module), name) is stock and is_written_in(stock, "transformers")
    return inherited and (own or getattr(method, "__func__", None) in (stock, inspect.unwrap(stock)))
