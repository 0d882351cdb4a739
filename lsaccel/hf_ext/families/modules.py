"""How every family describes the modules that hold its matrices, so that each gets adapters and 4-bit weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from lsaccel.blocks.embedding import Embedding, TableAdapter
from lsaccel.blocks.linear import Adapter, Linear
from lsaccel.engine.adapters import LowRankTable, NewTokens
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.params.weights import Bind, Weight, biases
from lsaccel.hf_ext.wrapping import Lora, Unwrapped, is_four_bit, unwrap
from lsaccel.ops.adapters.four_bit import FourBit, Quantised
from lsaccel.ops.adapters.low_rank import LowRank
from lsaccel.ops.contract import Parameter


class _InOneType(NamedTuple):
    bind: Bind
    dtype: torch.dtype

    def __call__(self, *weights: Weight | None, dtype: torch.dtype | None = None) -> Any:
        return self.bind(*weights, dtype=dtype or self.dtype)


def in_one_type(bind: Bind, stack: Any) -> Bind:
    """A model's weights may differ in type. A pass computes in autocast's, or else in that of the stack's first."""
    return _InOneType(bind, getattr(bind, "dtype", None) or stack.dtype)


def pass_dtype(bind: Bind) -> torch.dtype:
    assert isinstance(bind, _InOneType), "a family's description starts with `in_one_type`"
    return bind.dtype


def linear(bind: Bind, *modules: Any) -> Linear:
    """Linear modules over one input, as one product."""
    parts = list(map(unwrap, modules))
    bases, weight = [part.base for part in parts], _weight(bind, parts)
    adapters: list[Adapter] = [*_low_rank(bind, parts), *_new_tokens(bind, parts[0])]
    return Linear(weight, biases(bind, bases), adapters=tuple(adapters))


def embedding(bind: Bind, words: Any) -> Embedding:
    """The look-up that the module `words` does. A family adds its positions, norm and dropout with `_replace`."""
    part = unwrap(words)
    base, table, adapters = part.base, bind(part.base.weight), list[TableAdapter](_new_tokens(bind, part))
    adapters += (LowRankTable(_wide(bind, lora.down), _wide(bind, lora.up), lora.scale) for lora in part.loras)
    scale, padding_index = getattr(base, "embed_scale", 1.0), -1 if base.padding_idx is None else base.padding_idx
    return Embedding(table, scale=scale, padding_index=padding_index, adapters=tuple(adapters))


def outputs(module: Any) -> int:
    """Of a linear module."""
    base = unwrap(module).base
    return base.out_features if is_four_bit(base) else len(base.weight)


def _weight(bind: Bind, parts: Sequence[Unwrapped]) -> Parameter | Quantised:
    quantised = [is_four_bit(part.base) for part in parts]
    if not any(quantised):
        return bind(*(part.base.weight for part in parts))
    if not all(quantised):
        raise Obstacle("only some of the projections that share an input are in 4 bits")
    matrices = tuple(_four_bit(bind, part.base.weight) for part in parts)
    return Quantised(matrices, str(pass_dtype(bind)).removeprefix("torch."))


def _four_bit(bind: Bind, weight: Any) -> FourBit:
    def constant(tensor: torch.Tensor, dtype: torch.dtype = torch.float32) -> Parameter:
        return bind(tensor.data.view(-1), dtype=dtype)

    state, packed = weight.quant_state, constant(weight.data.view(-1).view(torch.uint8), torch.uint8)
    first = tuple(state.shape), packed, constant(state.code), state.blocksize
    if not state.nested:
        return FourBit(*first, constant(state.absmax))
    outer, coded = state.state2, constant(state.absmax, torch.uint8)
    return FourBit(*first, constant(outer.absmax), outer.blocksize, coded, constant(outer.code), constant(state.offset))


def _low_rank(bind: Bind, parts: Sequence[Unwrapped]) -> Iterator[LowRank]:
    """Stacks the adapters that are alike and evenly spaced, such as those of every layer's values."""
    alike: dict[object, list[tuple[int, Lora]]] = {}
    starts = itertools.accumulate((outputs(part.base) for part in parts), initial=0)
    for start, part in zip(starts, parts, strict=False):
        for index, lora in enumerate(part.loras):
            key = index, lora.up.shape, lora.scale, lora.dropout, lora.down.requires_grad, lora.up.requires_grad
            alike.setdefault(key, []).append((start, lora))
    for members in alike.values():
        while members:
            first, step = members[0][0], members[1][0] - members[0][0] if len(members) > 1 else 0
            count = next((index for index, (start, _) in enumerate(members) if start != first + index * step), None)
            loras = [lora for _, lora in members[:count]]
            down, up = _wide(bind, *(lora.down for lora in loras)), _wide(bind, *(lora.up for lora in loras))
            yield LowRank(down, up, loras[0].scale, loras[0].dropout, len(loras), first, step)
            del members[:count]


def _new_tokens(bind: Bind, part: Unwrapped) -> Iterator[NewTokens]:
    for ids, rows in part.tokens:
        if part.base.weight.requires_grad:
            raise Obstacle("its table has trainable tokens and is trained as a whole too")
        yield NewTokens(_wide(bind, rows), bind(_ids(ids, rows.device), dtype=torch.int64), bind(part.base.weight))


def _wide(bind: Bind, *weights: torch.Tensor) -> Parameter:
    return bind(*weights, dtype=torch.promote_types(pass_dtype(bind), torch.float32))


@functools.cache  # a description that is made again must name the same tensors
@torch.inference_mode(False)
def _ids(ids: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(ids, device=device)
