"""Converting a built fairseq model in place. Its parameters, their names and its outputs stay stock's."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

import torch
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase
from fairseq.modules.checkpoint_activations import checkpoint_wrapper
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase, TransformerEncoderLayerBase

from lsaccel.engine.backend import backend_for
from lsaccel.fairseq_ext import options
from lsaccel.fairseq_ext.classes import insert_class
from lsaccel.fairseq_ext.model.changes import verdict
from lsaccel.fairseq_ext.model.describing import layer_obstacle
from lsaccel.fairseq_ext.model.layers import FusedDecoderLayer, FusedEncoderLayer
from lsaccel.fairseq_ext.model.stacks import FusedDecoder, FusedEncoder, forward_obstacle
from lsaccel.fairseq_ext.model.whole_step import WholeStep, offloads
from lsaccel_startup.fairseq_repairs import strip_weight_copies

logger = logging.getLogger("lsaccel")

_FUSED = {
    TransformerEncoderLayerBase: FusedEncoderLayer,
    TransformerDecoderLayerBase: FusedDecoderLayer,
    TransformerEncoderBase: FusedEncoder,
    TransformerDecoderBase: FusedDecoder,
}


def fuse_model(model: Any) -> Any:
    """Converts every stock Transformer layer, encoder and decoder in `model`, and returns it. Idempotent."""
    strip_weight_copies(model)
    for module in model.modules():
        for stock, fused in _FUSED.items():
            if isinstance(module, stock) and not isinstance(module, fused):
                _convert(module, fused)
        if isinstance(vars(module).get("parameter_groups"), WholeStep) and module is not model:
            del module.parameter_groups  # only the outermost model may own flat buffers
    if fused_layers(model) and not hasattr(model, "parameter_groups"):
        model.parameter_groups = WholeStep(model)
    return model


def _convert(module: Any, fused: type) -> None:
    insert_class(module, fused)
    # Stock's checkpointing holds on to the bound method of the class before.
    if hasattr(module, "precheckpoint_forward") and hasattr(module.precheckpoint_forward, "__self__"):
        offload = offloads(module)
        del module.forward, module.precheckpoint_forward
        checkpoint_wrapper(module, offload_to_cpu=offload)


def fused_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, (FusedEncoderLayer, FusedDecoderLayer))]


def report_model(model: torch.nn.Module) -> bool:
    """Logs which layers are fused and why the others are not. Returns whether any is."""
    layers = fused_layers(model)
    reasons = Counter(forward_obstacle(layer) or verdict(layer, layer_obstacle).reason for layer in layers)
    fused = reasons.pop(None, 0)
    notes = [f"{count} left as stock: {reason}" for reason, count in reasons.items()]
    if not layers:
        notes = [f"{type(model).__name__} has none of stock's Transformer layers"]
    options.report("model", bool(fused), "; ".join([f"{fused} of {len(layers)} layers", *notes] if fused else notes))
    return bool(fused)


def report_path(device: torch.device) -> None:
    """Logs whether kernels or references will run. On a GPU it fails now if CuPy is missing or wrong."""
    backend_for(torch.empty(0, device=device))
    if device.type == "cuda":
        logger.info("running fused CUDA kernels on %s", torch.cuda.get_device_name(device))
    else:
        logger.info("running the CPU path: the same layers on reference ops")
