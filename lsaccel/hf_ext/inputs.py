"""From transformers' padded tensors and masks to the engine's tokens."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import TransformersKwargs

from lsaccel.engine.batch.host_copies import on_host
from lsaccel.engine.batch.packing import Packing, count_runs
from lsaccel.engine.batch.tokens import Features, Kept, PackedBatch, Tokens
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.snapshot import snapshot
from lsaccel.hf_ext.families.family import Family, Source

IGNORED = -100  # the label of a position that the loss leaves out
_TARGET_KEYS = ("decoder_input_ids", "decoder_attention_mask", "labels")


def refuse_other_arguments(arguments: Mapping[str, object], known: Collection[str]) -> None:
    for name, value in arguments.items():
        if name not in known and value is not None and value is not False:
            raise Obstacle(f"it is given {name}")


def read_ids(ids: object) -> np.ndarray:
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
        raise Obstacle("it is not given a [batch, length] tensor of token ids")
    return on_host(ids)


def read_mask(mask: object, shape: tuple[int, ...]) -> np.ndarray:
    """True at real tokens. Each sentence's must be one unbroken run, since the engine attends to spans."""
    if mask is None:
        return np.ones(shape, dtype=bool)
    if not isinstance(mask, torch.Tensor) or mask.shape != shape:
        raise Obstacle("an attention mask does not have the shape of its token ids")
    real = on_host(mask if mask.dtype != torch.bfloat16 else mask.float()) != 0
    if (count_runs(real) != 1).any():
        raise Obstacle("an attention mask has a gap inside a sentence, or a sentence with no token")
    return real


def tokens_for(
    family: Family, stack: PreTrainedModel, packing: Packing, ids: np.ndarray, labels: np.ndarray | None = None
) -> Tokens:
    family.make_room(stack, ids.shape[1])
    scored = None if labels is None else labels != IGNORED
    return Tokens.pack(packing, ids, family.positions(stack, ids), labels, scored)


def read_source(model: PreTrainedModel, family: Family, inputs: Mapping[str, object]) -> Source:
    """This may run modules and draw random numbers, so it comes after every check."""
    if "input_ids" not in family.source_names:
        return family.front(model, inputs)
    ids = read_ids(inputs.get("input_ids"))
    return Source(ids, read_mask(inputs.get("attention_mask"), ids.shape))


def pack_source(source: Source) -> Packing:
    """Features without padding are rows already, and need no copy."""
    is_whole = isinstance(source.values, torch.Tensor) and source.real.all()
    return (Packing.padded(source.real) if is_whole else None) or Packing.packed(source.real)


def rows_for(family: Family, stack: PreTrainedModel, packing: Packing, values: Any) -> Tokens | torch.Tensor:
    return packing.pack(values) if isinstance(values, torch.Tensor) else tokens_for(family, stack, packing, values)


class HostBatch(NamedTuple):
    """A training batch's target, as `[batch, length]` arrays."""

    previous: np.ndarray  # the decoder's input
    labels: np.ndarray
    target_real: np.ndarray  # by the decoder's mask, which most batches lack
    target_needed: np.ndarray  # the positions that the loss depends on

    def packing(self, every_position: bool = False) -> Packing:
        """A label under the mask's padding needs a row that nothing attends to, which only a padded packing has."""
        padded = every_position or (self.target_needed > self.target_real).any()
        return (Packing.padded(self.target_real) if padded else None) or Packing.packed(self.target_needed)


def read_batch(model: PreTrainedModel, family: Family, inputs: Mapping[str, object]) -> HostBatch:
    """Also lengthens the position tables, which must come before the model is examined."""
    known = (*family.source_names, *_TARGET_KEYS)
    refuse_other_arguments(inputs, (*known, *(name for name in inputs if name not in known and _is_spare(model, name))))
    labels, given = read_ids(inputs.get("labels")), inputs.get("decoder_input_ids")
    previous = read_ids(family.shift_labels(model, torch.from_numpy(labels)) if given is None else given)
    sources = [each for each in map(inputs.get, family.source_names) if isinstance(each, torch.Tensor)]
    if previous.shape != labels.shape or any(each.shape[:1] != labels.shape[:1] for each in sources):
        raise Obstacle("its inputs and labels differ in shape")
    real, scored = read_mask(inputs.get("decoder_attention_mask"), labels.shape), labels != IGNORED
    if (scored > np.logical_or.accumulate(real, axis=1)).any():
        raise Obstacle("a label comes before the first position that decoder_attention_mask shows")
    # A label sees nothing that comes after it, so a sentence ends with its last label, or else with its first token.
    needed = scored | (real & np.logical_or.accumulate(scored[:, ::-1], axis=1)[:, ::-1])
    needed[np.arange(len(real)), real.argmax(axis=1)] = True
    family.make_room(family.decoder(model), labels.shape[1])
    if isinstance(ids := inputs.get("input_ids"), torch.Tensor):
        family.make_room(family.stacks(model)[0], ids.shape[-1])
    return HostBatch(previous, labels, real, needed)


def _is_spare(model: PreTrainedModel, column: str) -> bool:
    """Whether stock's `forward` takes the column among its `**kwargs`, and nothing below it reads it."""
    names = snapshot(model).cached(_argument_names)
    return names is not None and column not in names and column.removeprefix("decoder_") not in names


def _argument_names(model: PreTrainedModel) -> set[str] | None:
    if inspect.getfullargspec(inspect.unwrap(type(model).forward)).varkw is None:
        return None
    forwards = {type(module).forward for module in model.modules()}
    readers = (*forwards, *ALL_ATTENTION_FUNCTIONS.values(), ForCausalLMLoss)
    names = {name for reader in readers for name in inspect.signature(reader).parameters}
    return names | TransformersKwargs.__annotations__.keys()


def pack_batch(model: PreTrainedModel, family: Family, source: Source, batch: HostBatch) -> PackedBatch:
    packing = pack_source(source)
    rows = rows_for(family, family.stacks(model)[0], packing, source.values)
    return PackedBatch(
        rows if isinstance(rows, Tokens) else Features(packing, rows),
        tokens_for(family, family.decoder(model), batch.packing(), batch.previous, batch.labels),
    )


def draw_kept_layers(family: Family, stack: PreTrainedModel | None) -> Kept:
    """LayerDrop's choice, from the same random numbers as stock's."""
    rate = getattr(stack, "layerdrop", 0.0) if stack is not None and stack.training else 0.0
    return [bool(torch.rand([]) >= rate) for _ in family.layers(stack)] if rate > 0 else None
