"""Keeps a stage's graphs by capacity, with the buffers and the memory that they run on.

A slot holds the saved activations of one forward pass until its backward pass. Another forward pass before then
takes another slot.
"""

from __future__ import annotations

import collections
import logging
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import torch

from lsaccel.engine.batch.packing import Shape, capacity_for
from lsaccel.engine.graphs.capture import Capturer, Pool, Recording

logger = logging.getLogger("lsaccel")

MOST_SLOTS = 8
_HEADROOM = 1.125  # over the largest batch so far, so that graphs are rarely captured again

Buffers = TypeVar("Buffers")


class Holder(Protocol):
    def awaits_backward(self) -> bool: ...


class Slot(Generic[Buffers]):
    """Graphs for batches of up to `limits` rows a side. All of them read and write the same `buffers`."""

    def __init__(self, capturer: Capturer, limits: Sequence[int], buffers: Buffers) -> None:
        self.capturer, self.limits, self.buffers = capturer, limits, buffers
        self.pools: dict[int, Pool] = {}
        self.recordings: dict[Hashable, Recording] = {}
        self._holder: Callable[[], Holder | None] = lambda: None

    def hold_for(self, holder: Holder) -> None:
        self._holder = weakref.ref(holder)

    def is_busy(self) -> bool:
        holder = self._holder()
        return holder is not None and holder.awaits_backward()


class Slots(Generic[Buffers]):
    """`max_tokens`, if known, lets a slot be sized once, for the largest batch that will come."""

    def __init__(self, name: str, max_tokens: int | None) -> None:
        self._name, self._max_tokens = name, max_tokens
        self._slots = collections.defaultdict[Hashable, list[Slot[Buffers]]](list)
        self._short_of_memory = self._warned = False

    def any_busy(self) -> bool:
        return any(slot.is_busy() for slots in self._slots.values() for slot in slots)

    def take(
        self,
        capturer: Capturer,
        kind: Hashable,
        rows: Sequence[int],
        make_buffers: Callable[[Sequence[int]], Buffers],
        steady: int | None = None,
    ) -> Slot[Buffers] | None:
        """A free slot with room for `rows`, or None if all are busy. Each `kind` of pass has slots of its own.

        The side `steady` is expected to keep its size, and gets no room for more until it does grow.
        """
        slots = self._slots[kind]
        index = next((index for index, slot in enumerate(slots) if not slot.is_busy()), len(slots))
        if index == MOST_SLOTS:
            if not self._warned:
                self._warned = True
                logger.warning(
                    "%d forward passes of %s await their backward passes, so further ones run without CUDA graphs, "
                    "several times slower. Use torch.no_grad() where no backward pass will come.",
                    *(MOST_SLOTS, self._name),
                )
            return None
        earlier: Sequence[int] = slots[index].limits if index < len(slots) else [0] * len(rows)
        if all(map(int.__le__, rows, earlier)):
            return slots[index]
        if index < len(slots):
            del slots[index]
        capturer.release_memory()
        limits = self._limits_for(rows, earlier)
        if steady is not None and (not earlier[steady] or rows[steady] <= earlier[steady]):
            limits[steady] = max(rows[steady], earlier[steady])
        logger.debug("capturing CUDA graphs of %s for up to %s rows", self._name, limits)
        with torch.inference_mode(False):  # the buffers outlive this call
            slots.insert(index, Slot(capturer, limits, make_buffers(limits)))
        return slots[index]

    def recording(
        self, slot: Slot[Buffers], side: int, shape: Shape, variant: Hashable, work: Callable[[Shape], Iterator[object]]
    ) -> Recording:
        """The graphs of `work(shape)`, captured at first use. `variant` names whatever else they depend on."""
        key = (side, shape, variant)
        if key not in slot.recordings:
            try:
                if side not in slot.pools:
                    slot.pools[side] = slot.capturer.new_pool()
                    # The largest shape comes first and sizes the pool; the others then fit in its blocks.
                    self.recording(slot, side, shape._replace(rows=slot.limits[side]), variant, work)
                if key not in slot.recordings:
                    slot.recordings[key] = slot.capturer.record(slot.pools[side], work(shape))
            except BaseException as error:  # the pool is now in an unknown state
                self._short_of_memory |= isinstance(error, torch.cuda.OutOfMemoryError)
                for slots in self._slots.values():
                    slots[:] = [other for other in slots if other is not slot]
                raise
        return slot.recordings[key]

    def _limits_for(self, rows: Sequence[int], earlier: Sequence[int]) -> list[int]:
        if self._short_of_memory:  # room for larger batches must not cost the ones that fit
            return list(map(max, rows, earlier))
        most = 0 if self._max_tokens is None else capacity_for(self._max_tokens)
        # Batches far below `max_tokens` are limited by something else, such as a number of sentences.
        if max(rows) <= most <= 2 * max(rows):
            wanted = [count and most for count in rows]
        else:
            wanted = [count and capacity_for(int(count * _HEADROOM)) for count in rows]
        return list(map(max, wanted, earlier))
