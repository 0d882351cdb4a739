"""Turns checkpoints into one that stock fairseq opens: to resume from, or as weights alone."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq.models.transformer import TransformerConfig
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.checkpoint.format import (
    State,
    is_positional,
    read_record,
    rearrange,
    with_copies,
    without_copies,
)
from lsaccel.fairseq_ext.checkpoint.vocabulary import read_vocabulary, same_vocabulary
from lsaccel.fairseq_ext.model import linear_attention
from lsaccel.fairseq_ext.options import OTHER_VOCABULARY_FLAG
from lsaccel_startup.fairseq_repairs import WEIGHT_COPIES
from lsaccel_startup.fairseq_repairs.checkpoints import load_safely

_NAMING_KEYS = ("_name", "arch", "criterion", "optimizer")
_OUR_NAMES = ("ls_transformer", "ls_bart", "ls_mbart", "ls_label_smoothed_cross_entropy", "ls_adam")


def read_checkpoint(path: Path) -> State:
    """The checkpoint, with stock's names for its architecture, criterion and optimizer."""
    checkpoint = load_safely(path)
    if not isinstance(checkpoint, dict) or "model" not in checkpoint or not {"cfg", "args"} & checkpoint.keys():
        raise UserError(f"{path} is not a fairseq checkpoint: it has no model or no configuration.")
    if any(name.endswith(".self_attn.gk_proj.0.weight") for name in checkpoint["model"]):
        raise UserError(
            f"{path} cannot be exported: it has gated linear attention, and fairseq itself has no such layer. "
            "Use the checkpoint as it is, with `lsaccel translate` or with --user-dir lsaccel."
        )
    _rename(checkpoint.get("cfg"))
    _rename(checkpoint.get("args"))
    return checkpoint


def convert_optimizer_state(checkpoint: State, weight_copies: bool | None = None) -> None:
    """Puts the optimizer's state in the order and the form that stock resumes from.

    `weight_copies` says whether the fairseq that will resume has unused copies in its encoder layers;
    by default, as the installed one does.
    """
    state = checkpoint.get("last_optimizer_state")
    if is_positional(state) and {"momentum", "betas"} <= state["param_groups"][0].keys():
        del checkpoint["last_optimizer_state"]  # Muon's, which stock does not have
    elif is_positional(state) and (record := read_record(state)) is not None:
        layout, layers = record["parameters"], record["encoder_layers"]
        if _installed_fairseq_has_copies() if weight_copies is None else weight_copies:
            target = with_copies(layout, layers)
        else:
            target = without_copies(layout, layers)
            checkpoint["model"] = _used_weights(checkpoint["model"])
        checkpoint["last_optimizer_state"] = rearrange(state, layout, target, _stock_flattens(checkpoint))


def keep_only_weights(checkpoint: State) -> None:
    checkpoint.pop("last_optimizer_state", None)
    for key in ("ema", "ema_fp32_params"):
        checkpoint.get("extra_state", {}).pop(key, None)
    checkpoint["model"] = _used_weights(checkpoint["model"])


def average(paths: Sequence[Path], allow_other_vocabulary: bool = False) -> State:
    """The checkpoint with the most updates, with the mean of all the weights. The files are read one at a time."""
    sums: dict[str, torch.Tensor] = {}
    newest: State = {}
    recorded = None  # the first file that names its vocabulary, and that vocabulary
    for path in paths:
        checkpoint = read_checkpoint(path)
        keep_only_weights(checkpoint)
        if (vocabulary := read_vocabulary(checkpoint)) is not None:
            recorded = recorded or (path, vocabulary)
            if not (allow_other_vocabulary or same_vocabulary(recorded[1], vocabulary)):
                raise UserError(
                    f"{recorded[0]} and {path} were trained with different vocabularies or languages. "
                    f"Average checkpoints of one run, or add {OTHER_VOCABULARY_FLAG} if you mean it."
                )
        if newest:
            _check_shapes(newest["model"], checkpoint["model"], f"{paths[0]} and {path}")
        for name, weight in checkpoint["model"].items():
            if isinstance(weight, torch.Tensor) and weight.is_floating_point():
                sums[name] = sums[name].add_(weight) if name in sums else weight.to(torch.float64, copy=True)
        if not newest or _updates(checkpoint) >= _updates(newest):
            newest = checkpoint
    for name, total in sums.items():
        newest["model"][name] = (total / len(paths)).to(newest["model"][name].dtype)
    return newest


def _updates(checkpoint: State) -> int:
    return (checkpoint.get("optimizer_history") or [{}])[-1].get("num_updates", 0)


def _check_shapes(first: State, second: State, files: str) -> None:
    for name in (*first, *second):
        shapes = [list(getattr(each[name], "shape", ())) if name in each else "absent" for each in (first, second)]
        if shapes[0] != shapes[1]:
            raise UserError(f"{files} are not the same model: {name} is {shapes[0]} and {shapes[1]}.")


def _used_weights(weights: State) -> State:
    """Without 0.12.2's unused copies, which an encoder layer fills from the real weights as it loads."""
    used = copy.copy(weights)  # keeps the modules' version numbers, which are an attribute
    for name in weights:
        layer, _, last = name.rpartition(".")
        if last in WEIGHT_COPIES and f"{layer}.fc1.weight" in weights:
            del used[name]
    return used


def _rename(node: Any) -> None:
    """A configuration repeats its names: older models and tasks each keep the whole command line."""
    fields = vars(node) if isinstance(node, argparse.Namespace) else node
    if not isinstance(fields, dict):
        return
    for option in linear_attention.OPTIONS:
        fields.pop(option, None)
    for key, value in fields.items():
        if key in _NAMING_KEYS and isinstance(value, str) and value.startswith(_OUR_NAMES):
            fields[key] = value.removeprefix("ls_")
        elif key == "user_dir" and isinstance(value, str) and Path(value).name == "lsaccel":
            fields[key] = None
        else:
            _rename(value)


def _installed_fairseq_has_copies() -> bool:
    with torch.device("meta"):
        return hasattr(TransformerEncoderLayerBase(TransformerConfig()), WEIGHT_COPIES[0])


def _stock_flattens(checkpoint: State) -> bool:
    common = checkpoint["cfg"]["common"]
    wrapped = checkpoint["optimizer_history"][-1]["optimizer_name"] == "FP16Optimizer"
    return wrapped and not common["bf16"] and not common["fp16_no_flatten_grads"]
