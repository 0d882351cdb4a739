"""From transformers' padded tensors and masks to the engine's tokens."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from lsaccel.engine.batch.host_copies import on_host
from lsaccel.engine.batch.packing import Packing, count_runs
from lsaccel.engine.batch.tokens import Kept, PackedBatch, Tokens
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.hf_ext.families.family import Family

IGNORED = -100  # the label of a position that the loss leaves out
_BATCH_KEYS = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask", "labels")
NotFusedError = Obstacle


def refuse_other_arguments(arguments: Mapping[str, object], known: Collection[str]) -> None:
    for name, value in arguments.items():
        if name not in known and value is not None and value is not False:
            raise NotFusedError(f"it is given {name}")


def read_ids(ids: object) -> np.ndarray:
    if not isinstance(ids, torch.Tensor) or ids.dim() != 2 or ids.is_floating_point() or not ids.numel():
        raise NotFusedError("it is not given a [batch, length] tensor of token ids")
    return on_host(ids)


def read_mask(mask: object, shape: tuple[int, ...]) -> np.ndarray:
    """True at real tokens. Each sentence's must be one unbroken run, since the engine attends to spans."""
    if mask is None:
        return np.ones(shape, dtype=bool)
    if not isinstance(mask, torch.Tensor) or mask.shape != shape:
        raise NotFusedError("an attention mask does not have the shape of its token ids")
    real = on_host(mask if mask.dtype != torch.bfloat16 else mask.float()) != 0
    if (count_runs(real) != 1).any():
        raise NotFusedError("an attention mask has a gap inside a sentence, or a sentence with no token")
    return real


def tokens_for(
    family: Family, stack: PreTrainedModel, packing: Packing, ids: np.ndarray, labels: np.ndarray | None = None
) -> Tokens:
    family.make_room(stack, ids.shape[1])
    scored = None if labels is None else labels != IGNORED
    return Tokens.pack(packing, ids, family.positions(stack, ids), labels, scored)


class HostBatch(NamedTuple):
    """A training batch as `[batch, length]` arrays."""

    source: np.ndarray
    source_real: np.ndarray
    previous: np.ndarray  # the decoder's input
    labels: np.ndarray
    target_real: np.ndarray  # by the decoder's mask, which most batches lack
    target_needed: np.ndarray  # the positions that the loss depends on


def read_batch(model: PreTrainedModel, family: Family, inputs: Mapping[str, object]) -> HostBatch:
    refuse_other_arguments(inputs, _BATCH_KEYS)
    source, labels = read_ids(inputs.get("input_ids")), read_ids(inputs.get("labels"))
    given = inputs.get("decoder_input_ids")
    previous = read_ids(family.shift_labels(model, torch.from_numpy(labels)) if given is None else given)
    if previous.shape != labels.shape or len(source) != len(labels):
        raise NotFusedError("its token ids and labels differ in shape")
    real, scored = read_mask(inputs.get("decoder_attention_mask"), labels.shape), labels != IGNORED
    if (scored > real).any():
        raise NotFusedError("decoder_attention_mask hides a position that has a label")
    # A label sees nothing that comes after it, so a sentence ends with its last label, or else with its first token.
    needed = real & np.logical_or.accumulate(scored[:, ::-1], axis=1)[:, ::-1]
    needed[np.arange(len(real)), real.argmax(axis=1)] = True
    return HostBatch(source, read_mask(inputs.get("attention_mask"), source.shape), previous, labels, real, needed)


def pack_batch(model: PreTrainedModel, family: Family, batch: HostBatch) -> PackedBatch:
    encoder, decoder = family.stacks(model)
    return PackedBatch(
        tokens_for(family, encoder, Packing.packed(batch.source_real), batch.source),
        tokens_for(family, decoder, Packing.packed(batch.target_needed), batch.previous, batch.labels),
    )


def draw_kept_layers(family: Family, stack: PreTrainedModel) -> Kept:
    """LayerDrop's choice, from the same random numbers as stock's."""
    rate = getattr(stack, "layerdrop", 0.0) if stack.training else 0.0
    return [bool(torch.rand([]) >= rate) for _ in family.layers(stack)] if rate > 0 else None
