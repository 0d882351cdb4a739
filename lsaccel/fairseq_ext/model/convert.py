"""Converting a built fairseq model in place. Its parameters, their names and its outputs stay stock's."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from fairseq.models.speech_to_text.s2t_transformer import S2TTransformerEncoder
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase, TransformerEncoderLayerBase

from lsaccel.fairseq_ext import options
from lsaccel.fairseq_ext.classes import insert_class
from lsaccel.fairseq_ext.model.decoder import FusedDecoder
from lsaccel.fairseq_ext.model.describing import offloads
from lsaccel.fairseq_ext.model.encoder import FusedEncoder, FusedSpeechEncoder
from lsaccel.fairseq_ext.model.layers import OWNER, FusedDecoderLayer, FusedEncoderLayer, forward_obstacle
from lsaccel.fairseq_ext.model.stages import STAGE_OPTIONS
from lsaccel.fairseq_ext.model.whole_step import WholeStep
from lsaccel_startup.fairseq_repairs import strip_weight_copies

_LAYERS = (FusedEncoderLayer, FusedDecoderLayer)
_FUSED = {
    TransformerEncoderLayerBase: FusedEncoderLayer,
    TransformerDecoderLayerBase: FusedDecoderLayer,
    TransformerEncoderBase: FusedEncoder,
    S2TTransformerEncoder: FusedSpeechEncoder,
    TransformerDecoderBase: FusedDecoder,
}


def fuse_model(model: Any) -> Any:
    """Converts `model` for training or generation, and returns it. Idempotent."""
    strip_weight_copies(model)
    fuse_modules(model)
    for module in model.modules():
        if isinstance(vars(module).get("parameter_groups"), WholeStep) and module is not model:
            del module.parameter_groups  # only the outermost model may own flat buffers
    if fused_layers(model) and not hasattr(model, "parameter_groups"):
        model.parameter_groups = WholeStep(model)
    return model


def fuse_modules(root: torch.nn.Module) -> None:
    """Converts every stock Transformer layer, encoder and decoder in `root`. Its `state_dict` stays as it is."""
    for module in root.modules():
        for stock, fused in _FUSED.items():
            if isinstance(module, stock) and not isinstance(module, fused):
                insert_class(module, fused)
                _checkpoint_again(module)
    for owner in (module for module in root.modules() if not isinstance(module, torch.nn.ModuleList)):
        lists = (child for child in owner.children() if isinstance(child, torch.nn.ModuleList))
        for layer in (layer for each in lists for layer in each.children() if isinstance(layer, _LAYERS)):
            setattr(layer, OWNER, type(owner).__name__)


def unfuse_model(model: torch.nn.Module) -> None:
    """Gives every converted module its own class back."""
    for module in model.modules():
        if isinstance(module, tuple(_FUSED.values())):
            module.__class__ = type(module).__bases__[0]
            _checkpoint_again(module)
        if isinstance(vars(module).get("parameter_groups"), WholeStep):
            del module.parameter_groups


def prepare_for_trainer(root: torch.nn.Module, max_tokens: int | None, alone: bool) -> None:
    """Tells the stages what a trainer knows. Several ranks want each stage's gradients as soon as they are done."""
    for module in root.modules():
        if isinstance(module, (FusedEncoder, FusedSpeechEncoder, FusedDecoder)):
            counts_rows = not isinstance(module, FusedSpeechEncoder)  # there, `max_tokens` counts frames
            module.__dict__[STAGE_OPTIONS] = {"max_tokens": max_tokens if counts_rows else None, "linked": alone}


def _checkpoint_again(module: Any) -> None:
    """Stock's checkpointing holds on to the bound method of the class that the module had before."""
    if hasattr(module, "precheckpoint_forward") and hasattr(module.precheckpoint_forward, "__self__"):
        offload = offloads(module)
        del module.forward, module.precheckpoint_forward
        checkpoint_wrapper(module, offload_to_cpu=offload)


def fused_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _LAYERS)]


def report_model(model: torch.nn.Module, part: str = "model") -> bool:
    """Logs which layers are fused and why the others are not. Returns whether any is."""
    layers = fused_layers(model)
    reasons = Counter(map(forward_obstacle, layers))
    fused = reasons.pop(None, 0)
    notes = [f"{count} left as stock: {reason}" for reason, count in reasons.items()]
    if not layers:
        notes = [f"{type(model).__name__} has none of stock's Transformer layers"]
    options.report(part, bool(fused), "; ".join([f"{fused} of {len(layers)} layers", *notes] if fused else notes))
    return bool(fused)
