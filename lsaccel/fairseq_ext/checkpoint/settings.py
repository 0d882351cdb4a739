"""What a checkpoint says about its model: the architecture, the task and the languages."""

from __future__ import annotations

import argparse
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import multilingual
from lsaccel.fairseq_ext.checkpoint.format import State
from lsaccel.fairseq_ext.checkpoint.vocabulary import read_vocabulary
from lsaccel.fairseq_ext.model.linear_attention import OPTIONS
from lsaccel.languages import Multilingual
from lsaccel_startup.fairseq_repairs.checkpoints import load_safely

_OF_EACH_SIDE = ("embed_dim", "ffn_embed_dim", "layers", "attention_heads", "normalize_before", "learned_pos")
_TIES = ("share_all_embeddings", "share_decoder_input_output_embed")
# The settings that decide what a model computes from its weights. With several, wrong values load without complaint.
_ARCHITECTURE = (
    *(f"{side}_{name}" for side in ("encoder", "decoder") for name in _OF_EACH_SIDE),
    *("activation_fn", "layernorm_embedding", "no_scale_embedding", "no_token_positional_embeddings"),
    *("no_decoder_final_norm", "no_cross_attention", "cross_self_attention", *_TIES),
)
# These follow from the others unless they are set, or may change: sinusoidal positions go on for ever.
_ALSO_INHERITED = (
    *("decoder_input_dim", "decoder_output_dim", "max_source_positions", "max_target_positions"),
    *("adaptive_softmax_cutoff", "adaptive_input", "tie_adaptive_weights"),
)


def peek(path: str | Path) -> State | None:
    """A checkpoint whose tensors stay on the disk. None for a name that fairseq itself will look for or refuse."""
    if not Path(path).is_file():
        return None
    checkpoint = load_safely(path, mmap=zipfile.is_zipfile(path))
    return checkpoint if isinstance(checkpoint, dict) and (checkpoint.get("cfg") or checkpoint.get("args")) else None


def section(checkpoint: State, name: str) -> Any:
    """The settings of a part such as "model" or "task", as a mapping through which they can be changed."""
    return _as_mapping(checkpoint.get("args") or checkpoint["cfg"].get(name) or {})


def languages_of(checkpoint: State) -> Multilingual | None:
    record = read_vocabulary(checkpoint)
    added = record["dictionaries"][0]["added"] if record and record["dictionaries"] else []
    return multilingual.describe(section(checkpoint, "task"), added)


def architecture_name(checkpoint: State) -> str | None:
    model = section(checkpoint, "model")
    return model.get("arch") or model.get("_name")


def architecture(checkpoint: State) -> dict[str, Any]:
    """The values of the model's flags that another run needs to build the same model."""
    saved = _flat(section(checkpoint, "model"))
    return {name: saved[name] for name in (*_ARCHITECTURE, *_ALSO_INHERITED, *OPTIONS) if saved.get(name) is not None}


def refuse_other_architecture(path: str | Path, checkpoint: State, settings: Any) -> None:
    """`settings` are those of the model that is to take the checkpoint's weights."""
    saved, wanted = architecture(checkpoint), _flat(_as_mapping(settings or {}))
    for name in _ARCHITECTURE:
        old, new = saved.get(name), wanted.get(name)
        pruned = name.endswith("_layers") and wanted.get(f"{name}_to_keep")
        untied = name in _TIES and not new  # each table then starts as a copy of the shared one
        if old is None or new is None or str(old) == str(new) or pruned or untied:
            continue
        flag = f"--{name.replace('_', '-')}"
        if isinstance(old, bool):
            difference = f"{'with' if old else 'without'} {flag}, but this run is {'with' if new else 'without'} it"
        else:
            difference = f"with {flag} {old}, but this run has {new}"
        raise UserError(
            f"{path} was trained {difference}. Use the checkpoint's value: with --finetune-from-model, leave out "
            "--arch and the sizes. To start afresh, use another --save-dir"
        )


def _as_mapping(settings: Any) -> Any:
    return vars(settings) if isinstance(settings, argparse.Namespace) else settings


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Hydra's `encoder.layers` under its flag's name, `encoder_layers`."""
    flat = {name: settings.get(name) for name in settings}
    for side in ("encoder", "decoder"):
        if isinstance(nested := flat.get(side), Mapping):
            flat = {**{f"{side}_{name}": nested.get(name) for name in nested}, **flat}
    if flat.get(_TIES[0]):
        flat[_TIES[1]] = True  # fairseq sets this itself as it builds the model
    return flat
