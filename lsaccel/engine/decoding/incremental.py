"""Decoding step by step, for a search that the caller runs. Each step is still one graph."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lsaccel.blocks.decoding import StateShape
from lsaccel.blocks.model import Side
from lsaccel.blocks.sublayer import Tap
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch.packing import to_device
from lsaccel.engine.decoding.decoder import Decoder, Sources, step_layout
from lsaccel.engine.decoding.weights import PresentWeights
from lsaccel.engine.decoding.workspace import Workspace
from lsaccel.engine.params.weights import Bind
from lsaccel.ops.decoding.history import extend_ancestry, mean_attention

_FIRST_STEPS = 16  # that the cache has room for at the start


class Decoded(NamedTuple):
    features: torch.Tensor  # [rows, width]
    attention: torch.Tensor | None  # [rows, source length]: the mean over heads, in the layer that was asked for
    taps: list[torch.Tensor]


class IncrementalDecoder:
    """Starts searches with the decoder that `describe` gives, and keeps a finished one's graphs for the next."""

    def __init__(self, describe: Callable[[Bind], Side]) -> None:
        self._weights = PresentWeights(describe)
        self._workspace: Workspace | None = None
        self._side: Side | None = None
        self._user: Callable[[], DecodingCache | None] = lambda: None
        self._lock = threading.Lock()  # so that two threads never take the same idle workspace

    def make_way(self) -> None:
        """Gives up the memory and the graphs, unless the device has plenty left for other work."""
        if self._workspace is not None and self._workspace.is_in_the_way():
            self._workspace = self._side = None
            self._weights.forget()

    def start(
        self, rows: int, like: torch.Tensor, memory: torch.Tensor | None = None, real: torch.Tensor | None = None
    ) -> DecodingCache:
        """Computes in the device and dtype of `like`. `memory` is `[rows, length, width]`, and `real` its mask."""
        with self._lock:
            side = self._weights.describe(like.dtype)
            if self._workspace is None or self._user() is not None or side is not self._side:
                self._workspace, self._side = Workspace(like.device), side
            cache = DecodingCache(self._weights, self._workspace, side, like.new_empty(0), rows)
            self._user = weakref.ref(cache)
        cache.read_source(memory, real)
        return cache


class DecodingCache:
    """One search's state. There is no dropout, and there are no gradients."""

    def __init__(
        self, weights: PresentWeights[Side], workspace: Workspace, side: Side, like: torch.Tensor, rows: int
    ) -> None:
        self.rows, self.steps = rows, 0
        self._weights, self._workspace, self._like = weights, workspace, like
        self._decoder = Decoder(side, workspace.backend.dtype(like))
        self._entries = 0
        self._width = 0  # of the features that steps start from, if they do
        self._parents = self._sentences = torch.arange(rows, device=like.device)
        self._spans = self._columns = torch.zeros(rows, 2, dtype=torch.int32, device=like.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> DecodingCache:
        other = copy.copy(self)
        other._workspace = Workspace(self._workspace.device)
        other._workspace.sizes = self._workspace.sizes
        with other._workspace.in_use():
            other._workspace.tensors = {name: tensor.clone() for name, tensor in self._workspace.tensors.items()}
        return other

    def read_source(self, memory: torch.Tensor | None, real: torch.Tensor | None) -> None:
        workspace, side = self._workspace, self._decoder.side
        if side.stack.memory is not None and (memory is None or len(memory) != self.rows):
            raise ValueError(f"this decoder attends to a source, and needs one for each of its {self.rows} rows")
        with workspace.in_use():
            workspace.grow(rows=workspace.capacity(self.rows), entries=self.rows * _FIRST_STEPS)
            if memory is None or side.stack.memory is None:
                workspace.arrange(self._layout(), keep=False)
                return
            sources = Sources(np.ones(memory.shape[:2], bool) if real is None else real.cpu().numpy())
            workspace.grow(source_rows=sources.rows, source_length=sources.longest + 1)
            workspace.arrange(self._layout(), keep=False)
            self._decoder.read_source(workspace, memory, sources)
            self._spans = to_device(sources.spans, workspace.device)
            # Padding shows a key past the sentence's end, whose weight is zero.
            columns = np.where(sources.columns < 0, sources.longest, sources.columns)
            self._columns = to_device(columns.astype(np.int64), workspace.device)

    def reorder(self, order: torch.Tensor) -> None:
        """The next step's row i continues the present row `order[i]`."""
        order = order.to(self._parents.device)
        self._parents, self._sentences = self._parents.index_select(0, order), self._sentences.index_select(0, order)
        self.rows = len(order)

    def step(
        self,
        x: torch.Tensor,
        real: torch.Tensor | None = None,
        position: int | torch.Tensor | None = None,
        attention: tuple[int, int | None] | None = None,
        taps: Sequence[Tap] = (),
    ) -> Decoded:
        """Takes ids `[rows]`, or features `[rows, width]` if the decoder has no embedding.

        Tokens that are not `real` are never attended to. `attention` names a layer, and how many of its heads.
        A tensor gives each row a `position` of its own, of at most the number of steps so far.
        """
        workspace, rows = self._workspace, self.rows
        if len(x) != rows:
            raise ValueError(f"the decoding cache holds {rows} hypotheses, but got {len(x)}")
        position = self.steps if position is None else position
        self._reach(position if isinstance(position, int) else self.steps)
        with workspace.in_use():
            capacity = workspace.capacity(rows)
            grown = workspace.grow(rows=capacity, entries=self._entries + rows, steps=self.steps + 1)
            width, self._width = self._width, x.shape[1] if self._decoder.side.embedding is None else 0
            if grown or width != self._width:
                workspace.arrange(self._layout(), keep=True)
            self._fill(x, real, position, capacity)
            features, weights, streams = workspace.run(
                (capacity, attention, tuple(taps)), lambda backend: self._launch(backend, capacity, attention, taps)
            )
            self._parents = torch.arange(rows, device=workspace.device)
            self.steps, self._entries = self.steps + 1, self._entries + rows
            if weights is not None:
                weights = weights[:rows].gather(1, self._columns.index_select(0, self._sentences)).to(features.dtype)
            features, *streams = torch.stack([each[:rows] for each in (features, *streams)])
            return Decoded(features, weights, streams)

    def _reach(self, position: int) -> None:
        """A toolkit may have lengthened its table of positions since the search began."""
        if not self._decoder.has_position(position):
            self._decoder = Decoder(self._weights.describe(self._like.dtype), self._decoder.dtype)
            self._workspace.drop_graphs()
        if not self._decoder.has_position(position):
            raise ValueError(f"the decoder's table of positions ends before position {position}")

    def _layout(self) -> dict[Hashable, StateShape]:
        sizes = self._workspace.sizes
        layout = step_layout(sizes) | self._decoder.layout(sizes)
        return layout | {"features": ((sizes.rows, self._width), self._decoder.dtype)} if self._width else layout

    def _fill(self, x: torch.Tensor, real: torch.Tensor | None, position: int | torch.Tensor, capacity: int) -> None:
        tensors, rows = self._workspace.tensors, self.rows
        entries = torch.arange(self._entries, self._entries + rows, device=x.device)
        tensors["index"].fill_(self.steps)
        for name, values, filler in (
            ("features", x, 0) if self._width else ("ids", x, -1),
            ("positions", position, 0),
            ("parents", self._parents, -1),
            ("entries", entries if real is None else entries.where(real, -1), -1),
            ("sources", self._spans.index_select(0, self._sentences), 0),
        ):
            if rows < capacity:
                tensors[name].fill_(filler)
            tensors[name][:rows] = values

    def _launch(
        self, backend: TorchBackend, rows: int, attention: tuple[int, int | None] | None, taps: Sequence[Tap]
    ) -> Decoded:
        tensors, (layer, heads) = self._workspace.tensors, attention or (None, None)
        extend_ancestry(
            backend, tensors["index"], tensors["parents"][:rows], tensors["entries"][:rows], tensors["ancestry"]
        )
        features = tensors["features"][:rows] if self._width else None
        output, scores, streams = self._decoder.step(backend, self._workspace, rows, features, layer, taps)
        if scores is None:
            return Decoded(output, None, streams)
        weights = backend.empty((rows, scores.shape[2]), scores.dtype)
        mean_attention(backend, scores, tensors["sources"][:rows], None, weights, heads or scores.shape[1])
        return Decoded(output, weights, streams)
