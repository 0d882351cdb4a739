"""Runs `torch.nn`'s Transformer layers as a stage of the engine."""

from __future__ import annotations

import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.checks.snapshot import Snapshot, transient
from lsaccel.engine.decoding import IncrementalDecoder
from lsaccel.engine.params.weights import Slice, Weight
from lsaccel.engine.run.stage import Stage
from lsaccel.nn.budget import Budget
from lsaccel.nn.describing import check_layer, describe_layers, dropping_modules, runs_as
from lsaccel.nn.masks import hidden_by, is_causal_mask
from lsaccel.ops.attention import Spans

logger = logging.getLogger("lsaccel")

_ATTRIBUTE = "_lsaccel_runner"


class Sentences(NamedTuple):
    """One argument of `forward`, with its padding mask."""

    name: str
    tensor: Tensor
    padding: Tensor | None

    def batch_first(self, attention: Any) -> tuple[Tensor, Tensor | None]:
        """`[batch, length, width]` features, and True where they are padding."""
        x, padding = self.tensor, hidden_by(self.padding, f"{self.name}_key_padding_mask")
        if x.dim() not in (2, 3) or x.shape[-1] != attention.embed_dim:
            raise ValueError(
                f"{self.name} must have 2 or 3 dimensions and end in {attention.embed_dim}, not {tuple(x.shape)}"
            )
        if x.dim() == 2:
            return x[None], None if padding is None else padding[None]
        return x if attention.batch_first else x.transpose(0, 1), padding

    def packed(self, attention: Any) -> tuple[Packing, Tensor]:
        x, padding = self.batch_first(attention)
        packing = Packing.on_device(x.shape[0], x.shape[1], x.device, padding)
        return packing, packing.pack(x)


class _CausalOnDevice(Packing):
    """A packing whose self-attention is causal if a flag in device memory says so."""

    def __init__(self, packing: Packing, causal: Tensor) -> None:
        super().__init__(packing.batch, packing.length, packing.bounds)
        self._causal = causal

    def self_spans(self, device: torch.device, causal: bool, rows: int | None = None) -> Spans:
        masked, unmasked = super().self_spans(device, True, rows), super().self_spans(device, False, rows)
        assert masked.queries is not None and unmasked.queries is not None
        return unmasked._replace(
            keys=masked.keys.where(self._causal, unmasked.keys),
            queries=masked.queries.where(self._causal, unmasked.queries),
        )


class Runner:
    """Runs some layers, and perhaps a final norm, as one stage. It keeps their graphs."""

    def __init__(self, name: str, layers: Sequence[Any], final_norm: nn.Module | None) -> None:
        self.layers, self.final_norm = layers, final_norm
        self._name = name
        self._modules = nn.ModuleList([*layers, *([] if final_norm is None else [final_norm])])
        self._snapshot = Snapshot(self._modules)
        self._describe = functools.partial(describe_layers, layers, final_norm)
        self._stage = Stage(name, functools.partial(self._describe, ()))
        self._partly_dropping: tuple[frozenset[nn.Module], Stage] | None = None
        self._budget = Budget()
        self._decoder: IncrementalDecoder | None = None

    def follow_changes(self) -> None:
        if not self._snapshot.is_current():
            self._snapshot = Snapshot(self._modules)

    def can_join(self, layer_class: type[nn.Module]) -> bool:
        """Whether the layers can stay packed throughout. If not, torch's own loop must call each, and its hooks."""
        return self._examined(_can_join, len(self.layers), layer_class)

    def __call__(
        self, sentences: Sentences, mask: Tensor | None, is_causal: bool | None, memory: Sentences | None, graphs: bool
    ) -> Tensor:
        dropping, attention = self._examined(_check_layers, len(self.layers)), self.layers[0].self_attn
        packing, rows = sentences.packed(attention)
        stage, drops = self._present_stage(dropping, graphs and self._budget.allows(self.layers, rows))
        source, memory_rows = (None, None) if memory is None else memory.packed(attention)
        causal = is_causal_mask(mask, is_causal, packing.length, f"{sentences.name}_mask")
        layout = _CausalOnDevice(packing, causal) if isinstance(causal, Tensor) else packing
        output = stage(rows, layout, rows.device, causal=causal is True, drops=drops, memory=memory_rows, source=source)
        y = packing.unpack(output.features)
        if sentences.tensor.dim() == 2:
            return y[0]
        return y if attention.batch_first else y.transpose(0, 1).contiguous()

    def decoder(self) -> IncrementalDecoder:
        self._examined(_check_layers, len(self.layers))
        self._decoder = self._decoder or IncrementalDecoder(functools.partial(self._describe, ()))
        return self._decoder

    def _examined(self, examine: Any, *args: Any) -> Any:
        # A snapshot stays current when a hook is added, so hooks rule out its cache.
        snapshot = self._snapshot
        return examine(self._modules, *args) if snapshot.has_inner_hooks() else snapshot.cached(examine, *args)

    def _present_stage(self, dropping: list[nn.Module], graphs: bool) -> tuple[Stage, bool]:
        """The stage for the modules' present modes, and whether anything drops."""
        resting = [module for module in dropping if not module.training]
        drops = len(resting) < len(dropping)
        without_dropout = frozenset(resting if drops else ())
        describe = functools.partial(self._describe, without_dropout)
        if not graphs or not self._snapshot.cached(_reads_only_parameters, self._describe, self._name):
            stage = Stage(self._name, describe)
            stage.graphs = False
            return stage, drops
        if without_dropout and (self._partly_dropping is None or self._partly_dropping[0] != without_dropout):
            self._partly_dropping = without_dropout, Stage(self._name, describe)
        stage = self._partly_dropping[1] if without_dropout and self._partly_dropping else self._stage
        stage.follow(self._snapshot)
        return stage, drops


def runner_for(owner: nn.Module, layers: Sequence[Any], final_norm: nn.Module | None = None) -> Runner:
    """The runner that `owner` keeps for these layers. Its copies and pickles start without one."""
    holder = transient(owner, _ATTRIBUTE)
    runner = holder.value
    if runner is not None and runner.layers == layers and runner.final_norm is final_norm:
        runner.follow_changes()
        return runner
    runner = Runner(type(owner).__name__, layers, final_norm)
    # DataParallel's replicas, which have no parameters, share the original's holder and last for one call.
    if next(owner.parameters(), None) is not None:
        holder.value = runner
    return runner


def drop_runner(owner: nn.Module) -> None:
    """Frees the graphs that `owner` keeps."""
    transient(owner, _ATTRIBUTE).value = None


def _can_join(modules: Any, count: int, layer_class: type[nn.Module]) -> bool:
    layers, norms = list(modules)[:count], list(modules)[count:]
    if not layers or not all(runs_as(layer, layer_class) for layer in layers):
        return False
    kinds = {(layer.norm_first, layer.self_attn.batch_first, layer.self_attn.in_proj_bias is None) for layer in layers}
    return len(kinds) == 1 and all(runs_as(norm, nn.LayerNorm) and len(norm.normalized_shape) == 1 for norm in norms)


def _check_layers(modules: Any, count: int) -> list[nn.Module]:
    """Refuses what would not run as written, and returns the `dropping_modules`."""
    layers = list(modules)[:count]
    for layer in layers:
        check_layer(layer)
    return dropping_modules(layers)


def _reads_only_parameters(modules: nn.Module, describe: Any, name: str) -> bool:
    """A graph would go on reading a weight that a parametrization or `functional_call` has since replaced."""
    bound: list[Tensor] = []

    def bind(*weights: Weight | None, dtype: torch.dtype | None = None) -> None:
        bound.extend(each.tensor if isinstance(each, Slice) else each for each in weights if each is not None)

    describe((), bind)
    own = {id(parameter) for parameter in modules.parameters() if isinstance(parameter, nn.Parameter)}
    if own.issuperset(map(id, bound)):
        return True
    if bound[0].is_cuda:
        _warn_of_computed_weights(name)
    return False


@functools.cache
def _warn_of_computed_weights(name: str) -> None:
    logger.warning(
        "%s runs without CUDA graphs, up to several times slower, while its weights are not its own parameters, "
        "as under a parametrization, functional_call, DataParallel or FSDP.",
        name,
    )
