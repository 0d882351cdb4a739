"""One described decoder in a workspace: its states, its source, and the launches of a step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np
import torch

from lsaccel.blocks.attention import CrossAttention
from lsaccel.blocks.decoding import Room, StateShape, Step, at_step, state_shapes
from lsaccel.blocks.model import Input, Side
from lsaccel.blocks.sublayer import Context, Tap
from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.batch.packing import Packing, token_positions
from lsaccel.engine.decoding.workspace import Sizes, Workspace
from lsaccel.ops.attention import Heads
from lsaccel.ops.contract import Parameter, wide


class Sources:
    """Where a batch's real source tokens lie once they are packed. `real` is `[sentences, length]`."""

    def __init__(self, real: np.ndarray) -> None:
        self.packing = Packing.packed(real)
        lengths = real.sum(axis=1)
        self.spans = np.stack([lengths.cumsum() - lengths, lengths.cumsum()], axis=1).astype(np.int32)
        self.columns = token_positions(real).astype(np.int32)  # each position's key, or -1
        self.rows, self.longest = int(lengths.sum()), int(lengths.max(initial=0))


def step_layout(sizes: Sizes) -> dict[Hashable, StateShape]:
    """The tensors of a `Step`, and its tokens."""
    layout: dict[Hashable, StateShape] = {
        "index": ((1,), "int32"),
        "sources": ((sizes.rows, 2), "int32"),
        "ancestry": ((2, sizes.rows, sizes.steps), "int32"),
    }
    return layout | dict.fromkeys(("ids", "positions", "parents", "entries"), ((sizes.rows,), "int32"))


class Decoder:
    """`number` keeps the tensors of an ensemble's decoders apart."""

    def __init__(self, side: Side, dtype: str, number: int = 0) -> None:
        self.side, self.dtype, self._number = side, dtype, number

    def cross_heads(self, layer: int) -> Heads | None:
        """Those of a layer's attention to the source, if it has any."""
        sublayers = self.side.stack.layers[layer]
        return next((each.heads for each in sublayers if isinstance(each, CrossAttention)), None)

    def has_position(self, position: int) -> bool:
        table = None if self.side.embedding is None else self.side.embedding.positions
        return table is None or self.side.first_position + position < table.value.shape[0]

    def layout(self, sizes: Sizes) -> dict[Hashable, StateShape]:
        stack = self.side.stack
        layout: dict[Hashable, StateShape] = {
            (self._number, place, index): shape
            for place, shapes in state_shapes(stack, Room(sizes.rows, sizes.entries), self.dtype).items()
            for index, shape in enumerate(shapes)
        }
        if stack.memory is not None:
            layout[self._number, "memory_kv"] = (sizes.source_rows, stack.memory.outputs), self.dtype
        return layout

    def read_source(self, workspace: Workspace, memory: torch.Tensor, sources: Sources) -> None:
        """Makes the keys and values of `memory [sentences, length, width]`, once for all of a sentence's hypotheses."""
        assert self.side.stack.memory is not None
        if memory.shape[:2] != sources.columns.shape:
            raise ValueError(f"a source of shape {tuple(memory.shape)} has a mask of shape {sources.columns.shape}")
        into = workspace.tensors[self._number, "memory_kv"][: sources.rows]
        self.side.stack.memory.forward(workspace.backend, sources.packing.pack(memory.detach()).to(into.dtype), into)

    def step(
        self,
        backend: TorchBackend,
        workspace: Workspace,
        rows: int,
        features: torch.Tensor | None = None,
        scored_layer: int | None = None,
        taps: Sequence[Tap] = (),
    ) -> tuple[torch.Tensor, torch.Tensor | None, list[torch.Tensor]]:
        """Returns the output, the scores of `scored_layer`'s attention to the source, and the stream at `taps`."""
        tensors, sizes, side = workspace.tensors, workspace.sizes, self.side
        heads = None if scored_layer is None else self.cross_heads(scored_layer)
        scores = None
        if heads is not None:
            scores = backend.empty((rows, heads.count, sizes.source_length), getattr(torch, wide(self.dtype)))
        step = Step(
            *(tensors["index"], tensors["parents"][:rows], tensors["entries"][:rows], tensors["ancestry"]),
            *(tensors["sources"][:rows], tensors.get((self._number, "memory_kv")), scores),
        )
        states = {
            place: [tensors[self._number, place, index] for index in range(len(shapes))]
            for place, shapes in state_shapes(side.stack, Room(sizes.rows, sizes.entries), self.dtype).items()
        }
        embedding = side.embedding
        if embedding is not None and embedding.positions is not None:  # positions count from a hypothesis' start
            embedding = embedding._replace(positions=Parameter(embedding.positions.value[side.first_position :]))
        context = Context(taps=dict.fromkeys(taps))
        given = Input(tensors["ids"][:rows], tensors["positions"][:rows], features)
        output, _ = Side(embedding, at_step(side.stack, states, step, scored_layer)).forward(
            backend, given, context, keep=False
        )
        return output, scores, [context.taps[tap] for tap in taps]
