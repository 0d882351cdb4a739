"""Runs an encoder's or a decoder's layers as stages of the engine, with stock's padded tensors on either side.

Neighbouring layers that can be fused form one stage. Any other layer is called as a module, between two stages.
Padded positions keep their rows, so that every output is stock's at every position.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from lsaccel.blocks.model import INPUT, Side
from lsaccel.blocks.sublayer import Tap
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.batch.tokens import Tokens
from lsaccel.engine.checks.snapshot import snapshot, transient
from lsaccel.engine.params.weights import Bind
from lsaccel.engine.run.stage import Stage
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.model.describing import choose_layers, describe_side, layer_list, layers_of, present_rate
from lsaccel.fairseq_ext.model.layers import dropouts_in, forward_obstacle, hook_obstacle
from lsaccel.fairseq_ext.model.obstacles import embedding_obstacle, norm_obstacle

STAGE_OPTIONS = "_lsaccel_stage_options"  # the attribute in which an encoder or a decoder keeps them
_MOST_STAGES = 16  # of one encoder or decoder. Modes and the outputs that callers ask for each need their own


class Source(NamedTuple):
    """What a decoder attends to."""

    features: torch.Tensor  # [length, batch, width]
    packing: Packing


class Result(NamedTuple):
    """All are `[length, batch, width]`."""

    output: torch.Tensor  # after the final norm
    states: list[torch.Tensor]  # the input, and the output of each layer that ran
    aligned: tuple[Any, torch.Tensor] | None  # if a stage ran the layer to align: it, and its input to cross-attention


class _Plan(NamedTuple):
    layers: list[Any]
    runs: list[tuple[int, int, bool]]  # first layer, end, and whether a stage runs them
    embeds: bool  # the first stage can start from ids
    normalizes: bool  # the last stage applies the final norm


class Layers:
    """The layers of `owner`, as it is now."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._snapshot = owner, name, snapshot(owner)
        hooked = self._snapshot.has_inner_hooks()  # hooks come and go without a new snapshot
        self._plan = _plan(owner, name) if hooked else self._snapshot.cached(_plan, name)
        self.any_fused = any(fused for _, _, fused in self._plan.runs)
        self.embeds = self._plan.embeds

    def run(
        self,
        x: torch.Tensor | Tokens,
        packing: Packing,
        call_layer: Callable[[Any, torch.Tensor, bool], torch.Tensor],
        *,
        causal: bool = False,
        source: Source | None = None,
        states: bool = True,
        align: int | None = None,
    ) -> Result:
        """`x` is `[length, batch, width]`, or tokens if `embeds`. `align` counts the layers that LayerDrop keeps.

        `call_layer(layer, x, aligns)` runs a layer that no stage can.
        """
        plan, kept = self._plan, choose_layers(self._owner)
        running = [index for index in range(len(plan.layers)) if kept is None or kept[index]]
        aligned_index = running[align] if align is not None and 0 <= align < len(running) else None
        found, aligned = [x] if isinstance(x, torch.Tensor) else [], None
        for start, end, fused in plan.runs:
            if not fused:
                for index in (index for index in running if start <= index < end):
                    x = call_layer(plan.layers[index], _tensor(x), index == aligned_index)
                    found.append(x)
                continue
            outputs = {index: (index, 1 if source is None else 2) for index in range(start, end)} if states else {}
            taps: list[Tap] = [*[INPUT] * (states and isinstance(x, Tokens)), *outputs.values()]
            if align is not None:  # under LayerDrop any layer may be the one, and the graphs must serve them all
                taps += [(index, 0) for index in range(start, end) if kept is not None or index == aligned_index]
            x, tapped = self._run_stage(start, end, taps, x, packing, causal, source, kept and kept[start:end])
            found += [tapped[tap] for tap in (INPUT, *map(outputs.get, running)) if tap in tapped]
            if aligned_index is not None and start <= aligned_index < end:
                aligned = plan.layers[aligned_index], tapped[aligned_index, 0]
        norm = None if plan.normalizes else self._owner.layer_norm
        return Result(_tensor(x) if norm is None else norm(x), found if states else [], aligned)

    def _run_stage(
        self,
        start: int,
        end: int,
        taps: list[Tap],
        x: torch.Tensor | Tokens,
        packing: Packing,
        causal: bool,
        source: Source | None,
        kept: list[bool] | None,
    ) -> tuple[torch.Tensor, dict[Any, torch.Tensor]]:
        rates = tuple(map(present_rate, self._snapshot.cached(dropouts_in)))
        stage = self._stage(start, end, _table_length(self._owner, x), tuple(taps), rates)
        output, tapped = stage(
            x if isinstance(x, Tokens) else packing.pack(x.transpose(0, 1)),
            packing,
            self._plan.layers[start].fc1.weight.device,
            causal=causal,
            drops=any(rates),
            memory=None if source is None else source.packing.pack(source.features.transpose(0, 1)),
            source=None if source is None else source.packing,
            kept=kept,
        )
        # Copies in stock's memory order, since callers view them and change them in place.
        output = packing.unpack(output).transpose(0, 1).contiguous()
        if tapped is None:
            return output, {}
        tapped = tapped.unflatten(1, (packing.batch, packing.length)).transpose(1, 2).contiguous()
        return output, {tap: tapped[index] for index, tap in enumerate(taps)}

    def _stage(
        self, start: int, end: int, length: int | None, taps: tuple[Tap, ...], rates: tuple[float, ...]
    ) -> Stage:
        owner, holder = self._owner, transient(self._owner, "_lsaccel_stages")
        if holder.value is None or holder.value[0] != self._plan:
            holder.value = self._plan, {}
        stages: dict[Hashable, Stage] = holder.value[1]
        # A schedule may change the rates at every update; the stage follows that. Only on and off need two stages.
        key = (start, end, length, taps, tuple(map(bool, rates)))
        if key not in stages:
            if len(stages) == _MOST_STAGES:
                del stages[next(iter(stages))]
            layers, normalizes = self._plan.layers[start:end], self._plan.normalizes and end == len(self._plan.layers)
            describe = functools.partial(_describe, owner, layers, length, normalizes, start)
            stages[key] = Stage(self._name, describe, taps, **vars(owner).get(STAGE_OPTIONS, {}))
        stages[key].follow(self._snapshot)
        return stages[key]


def _describe(owner: Any, layers: list[Any], length: int | None, normalizes: bool, first: int, bind: Bind) -> Side:
    return describe_side(bind, owner, layers, present_rate, length, owner.layer_norm if normalizes else None, first)


def _tensor(x: torch.Tensor | Tokens) -> torch.Tensor:
    assert isinstance(x, torch.Tensor), "only a stage takes tokens"
    return x


def _table_length(owner: Any, x: torch.Tensor | Tokens) -> int | None:
    """How many positions the embedding must have. Sinusoids grow in large steps, since each needs new graphs."""
    if not isinstance(x, Tokens):
        return None
    length = owner.max_positions()
    while length < x.longest:
        length *= 2
    return length


def _plan(owner: Any, name: str) -> _Plan:
    layers = layers_of(owner)
    reasons = [forward_obstacle(layer) or hook_obstacle(layer) for layer in layers]
    if len(set(map(id, layers))) < len(layers) and getattr(layer_list(owner), "p", False):
        reasons = ["LayerDrop chooses among layers of which one is used twice"] * len(layers)
    for reason in dict.fromkeys(filter(None, reasons)):
        numbers = [str(index) for index, each in enumerate(reasons) if each == reason]
        paths.outside_graphs(f"the {name} side's layer {', '.join(numbers)} (of {len(layers)})", reason)

    def kind(index: int) -> tuple[bool, bool] | None:
        layer = layers[index]
        return None if reasons[index] else (layer.normalize_before, getattr(layer, "encoder_attn", None) is None)

    groups = [(list(indices), key) for key, indices in itertools.groupby(range(len(layers)), kind)]
    runs = [(indices[0], indices[-1] + 1, key is not None) for indices, key in groups]
    embeds = bool(runs) and runs[0][2] and hasattr(owner, "embed_tokens") and not embedding_obstacle(owner)
    if embeds:
        parts = (owner.embed_tokens, owner.embed_positions, owner.layernorm_embedding, owner.dropout_module)
        embeds = not any(hook_obstacle(part) for part in parts if part is not None)
    norm = owner.layer_norm
    normalizes = bool(runs) and runs[-1][2] and (norm is None or not (norm_obstacle(norm) or hook_obstacle(norm)))
    return _Plan(layers, runs, embeds, normalizes)
