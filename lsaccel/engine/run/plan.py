"""A model as it was described for one compute type, with its gradients' buffers and its graphs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from lsaccel.engine.batch.tokens import SOURCE
from lsaccel.engine.graphs.slots import Slots
from lsaccel.engine.params.binding import FixedWeights
from lsaccel.engine.params.delivery import Link
from lsaccel.engine.params.gradients import Gradients
from lsaccel.engine.params.layout import Describe, final_offsets
from lsaccel.engine.params.weights import parameters_in, trains
from lsaccel.engine.run.passes import kv_product_is_fp8

Shared = TypeVar("Shared")


class Plan:
    """Small models wait on the host, so whatever a call asks of the description is worked out here, once."""

    def __init__(self, name: str, describe: Describe, dtype: torch.dtype | None, max_tokens: int | None) -> None:
        self.weights = FixedWeights(dtype)
        self.model = model = describe(self.weights)
        self.weights.seal()
        self.slots = Slots[Any](name, max_tokens)
        self.trains = trains(model)
        self.trains_source = trains((model.encoder, model.decoder.stack.memory))
        self.offloads = any(side and side.stack.offload for side in (model.encoder, model.decoder))
        self.kv_is_fp8 = functools.cache(functools.partial(kv_product_is_fp8, model))
        self.taps_get_gradients = False  # until one does, the backward graphs leave them out
        self.like = next(each.value for each in self.weights.groups if each.value.is_floating_point())
        decoder = model.decoder._replace(stack=model.decoder.stack._replace(memory=None))
        self._target_handles = set(parameters_in((decoder, model.projection)))
        self._shared = weakref.WeakValueDictionary[Hashable, Any]()

    @functools.cached_property
    def gradients(self) -> Gradients:
        """Only a whole step writes the flat buffers itself. Other stages share their weights with the user's code."""
        return Gradients(self.weights, share=self.model.projection is not None)

    @functools.cached_property
    def link(self) -> Link:
        return Link(self.gradients)

    @functools.cached_property
    def _final_offsets(self) -> dict[int, int]:
        return final_offsets(self.model, self.weights)

    def final_after(self, part: object) -> int:
        """How many elements at the front of the first flat buffer are final once `part` is done."""
        return self._final_offsets[id(part)]

    def expect_gradients(self, side: int, adds: bool) -> None:
        """Tells the handles whether the side's backward pass adds to their gradients or overwrites them."""
        for handle in self.weights.groups:  # the source's pass comes second, and may share a table with the target's
            handle.filled = adds or (side == SOURCE and handle in self._target_handles)

    def shared(self, key: Hashable, make: Callable[[], Shared]) -> Shared:
        """One buffer for all slots. It must hold nothing from a forward pass to its backward pass."""
        if (buffer := self._shared.get(key)) is None:
            buffer = self._shared[key] = make()
        return buffer
