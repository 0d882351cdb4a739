"""A model's weights as they are when a search starts, at addresses that its graphs can keep."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from lsaccel.engine.params.binding import FixedWeights
from lsaccel.engine.params.weights import Bind

Description = TypeVar("Description")


class PresentWeights(Generic[Description]):
    def __init__(self, describe: Callable[[Bind], Description]) -> None:
        self._describe = describe
        self._known: tuple[FixedWeights, Description] | None = None

    def forget(self) -> None:
        """Frees the copies of weights that had to be joined or cast."""
        self._known = None

    def describe(self, dtype: torch.dtype) -> Description:
        """The same object for as long as graphs that were made from it hold."""
        with torch.inference_mode(False), torch.no_grad():
            if self._known is not None:
                weights, description = self._known
                if weights.dtype == dtype and weights.is_current() and self._describe(weights) == description:
                    weights.frozen.follow()
                    weights.refresh()
                    return description
            self._known, weights = None, FixedWeights(dtype)
            self._known = weights, self._describe(weights)
            weights.seal()
            weights.frozen.follow()
            return self._known[1]
