"""One side's batch, for a caller that has the weights of only one part of the side at a time, as under FSDP."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import torch

from lsaccel.blocks.model import Model, Side
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import draw_seed
from lsaccel.engine.batch.packing import Packing, Shape, to_device
from lsaccel.engine.batch.tokens import SOURCE, TARGET, Tokens
from lsaccel.engine.graphs.capture import capturer_for
from lsaccel.engine.params.gathered import GatheredWeights
from lsaccel.engine.params.weights import Bind, autocast_dtype
from lsaccel.engine.run import fp8
from lsaccel.engine.run.layer_graphs import LayerBatch, LayerGraphs
from lsaccel.engine.run.parts import launch_part
from lsaccel.engine.run.passes import Start

Describe = Callable[[Bind], Side]


class SideInParts:
    """A side with a `source` is a decoder. Without autocast, all parts compute in the type of the first features.

    Each part has a `number` below `parts`, and a seed of its own, since layers that share a graph share its dropout
    sites too. A part that runs twice, as under activation checkpointing, draws the same masks.
    """

    def __init__(
        self,
        graphs: LayerGraphs,
        parts: int,
        packing: Packing,
        source: Packing | None,
        device: torch.device,
        drops: bool,
    ) -> None:
        self._graphs, self._device, self._dtype = graphs, device, autocast_dtype(device)
        self._seeds = (draw_seed(device) + torch.arange(parts, device=device)).split(1) if drops else (None,) * parts
        cross_spans = None if source is None else packing.cross_spans(device, source)
        self._context = Context(packing.self_spans(device, source is not None), cross_spans=cross_spans)
        self._shape = Shape(packing.rows, causal=False, long=False, fp8=fp8.take_request())
        capturer = None if graphs.just_changed else capturer_for(device)
        self._batch = None if capturer is None else LayerBatch(capturer, packing, source, self._shape.fp8)

    def embed(self, number: int, describe: Describe, tokens: Tokens) -> torch.Tensor:
        side = describe(weights := GatheredWeights(self._dtype))
        tokens.check("source" if self._context.cross_spans is None else "target", side)
        ids, positions = (
            to_device(x, self._device).int() for x in (tokens.ids, tokens.positions + side.first_position)
        )
        output = launch_part(Model(None, side), weights, self._start(number)._replace(ids=ids, positions=positions), {})
        self._dtype = output.dtype
        return output

    def run(
        self,
        number: int,
        describe: Describe,
        x: torch.Tensor,
        memory: torch.Tensor | None = None,
        stand_ins: Mapping[int, torch.Tensor] | None = None,
        layer: torch.nn.Module | None = None,
    ) -> torch.Tensor:
        """A part that is one `layer` may be replayed. `stand_ins` are as for the weights."""
        self._dtype = self._dtype or x.dtype
        inputs = {side: each.to(self._dtype) for side, each in ((SOURCE, memory), (TARGET, x)) if each is not None}
        if layer is not None and self._batch is not None and self._graphs.gains(layer, self._batch):
            return self._graphs.run(layer, describe, self._batch, inputs, self._seeds[number], stand_ins or {})
        side = describe(weights := GatheredWeights(self._dtype, stand_ins))
        return launch_part(Model(None, side), weights, self._start(number), inputs)

    def _start(self, number: int) -> Start:
        return Start(self._shape, dataclasses.replace(self._context, seed=self._seeds[number]))
