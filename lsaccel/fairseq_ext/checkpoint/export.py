"""Turns a checkpoint into one that stock fairseq loads and resumes from."""

from __future__ import annotations

import argparse
import os
import tempfile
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
from lsaccel_startup.fairseq_repairs import WEIGHT_COPIES
from lsaccel_startup.fairseq_repairs.checkpoints import load_safely

_NAMING_KEYS = ("_name", "arch", "criterion", "optimizer")
_OUR_NAMES = ("ls_transformer", "ls_bart", "ls_mbart", "ls_label_smoothed_cross_entropy", "ls_adam")


def export_checkpoint(source: Path, destination: Path, weight_copies: bool | None = None) -> State:
    """Writes the stock form of `source`, and returns it.

    `weight_copies` says whether the fairseq that will resume has unused copies in its encoder layers;
    by default, as the installed one does.
    """
    if destination.exists() and destination.samefile(source):
        raise UserError(f"{destination} is the input. Export to a new file: only the original resumes exactly.")
    if destination.is_dir():
        raise UserError(f"{destination} is a folder. Name the file to write.")
    checkpoint = load_safely(source)
    if not isinstance(checkpoint, dict) or "model" not in checkpoint or not {"cfg", "args"} & checkpoint.keys():
        raise UserError(f"{source} is not a fairseq checkpoint: it has no model or no configuration.")
    _rename(checkpoint.get("cfg"))
    _rename(checkpoint.get("args"))
    state = checkpoint.get("last_optimizer_state")
    if is_positional(state) and (record := read_record(state)) is not None:
        layout, layers = record["parameters"], record["encoder_layers"]
        if _installed_fairseq_has_copies() if weight_copies is None else weight_copies:
            target = with_copies(layout, layers)
        else:
            target = without_copies(layout, layers)
            for name in (f"{layer}.{copy}" for layer in layers for copy in WEIGHT_COPIES):
                checkpoint["model"].pop(name, None)
        checkpoint["last_optimizer_state"] = rearrange(state, layout, target, _stock_flattens(checkpoint))
    _save(checkpoint, destination)
    return checkpoint


def _rename(node: Any) -> None:
    """A configuration repeats its names: older models and tasks each keep the whole command line."""
    fields = vars(node) if isinstance(node, argparse.Namespace) else node
    if not isinstance(fields, dict):
        return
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


def _save(checkpoint: State, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent, prefix=f".{destination.name}.") as folder:
        partial = Path(folder, "checkpoint")
        with partial.open("wb") as file:
            torch.save(checkpoint, file)
        os.replace(partial, destination)
