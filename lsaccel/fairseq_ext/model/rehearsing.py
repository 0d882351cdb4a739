"""The rehearsal of a fairseq model: what its stock and its fused code each make of a few sentences."""

from __future__ import annotations

import functools
from typing import Any

import torch
from fairseq.data import data_utils
from fairseq.modules import SinusoidalPositionalEmbedding

from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.checks import rehearsal
from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.engine.checks.rehearsal import Sentences, Subject
from lsaccel.engine.torch_private import children
from lsaccel.fairseq_ext.model.convert import fused_layers, unfuse_model
from lsaccel.fairseq_ext.model.layers import OWNER, FusedDecoderLayer, hook_obstacle
from lsaccel.fairseq_ext.model.obstacles import layer_obstacle
from lsaccel.fairseq_ext.model.whole_step import WholeStep

_SMOOTHING = 0.1


def rehearse_model(model: Any, device: torch.device) -> Obstacle | None:
    """The whole step where the model allows one, and otherwise each fused layer."""
    if WholeStep(model).obstacle() is None:
        sides = [side for name, side in children(model).items() if name in ("encoder", "decoder")]
        others = [part for part in model.children() if part not in sides]
        subject = Subject(model, [side.layers for side in sides], _stock_loss, _fused_loss, others)
        return rehearsal.rehearse(subject, device, "fairseq's")
    fused = {layer for layer in fused_layers(model) if not (layer_obstacle(layer) or hook_obstacle(layer))}
    layers = torch.nn.ModuleList()
    children(layers).update((name, each) for name, each in model.named_modules() if each in fused)  # type: ignore[attr-defined]
    subject = Subject(layers, [layers], functools.partial(_score, False), functools.partial(_score, True))
    return rehearsal.rehearse(subject, device, "fairseq's") if fused else None


def _stock_loss(model: Any, sentences: Sentences) -> torch.Tensor:
    source, previous, target = (None if ids is None else ids.to(_device(model)) for ids in _batch(model, sentences))
    unfuse_model(model)
    padding: Any = model.decoder.padding_idx
    assert target is not None
    logits = (model(previous) if source is None else model(source, source.ne(padding).sum(dim=1), previous))[0]
    # PyTorch spreads the smoothing over all tokens, and fairseq over all but the right one.
    smoothing = _SMOOTHING * logits.shape[-1] / (logits.shape[-1] - 1)
    return torch.nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), target.flatten(), ignore_index=padding, reduction="sum", label_smoothing=smoothing
    )


def _fused_loss(model: Any, sentences: Sentences) -> torch.Tensor:
    model.parameter_groups = whole = WholeStep(model)
    batch = pack_batch(*_batch(model, sentences), model.decoder.padding_idx)
    assert batch is not None
    return whole.run(whole.step(_SMOOTHING, None), batch)[0]


def _batch(model: Any, sentences: Sentences) -> tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """The source, padded on the left as is usual, the decoder's input, and the target."""
    encoder, decoder = children(model).get("encoder"), model.decoder
    for module in model.modules():
        if isinstance(module, SinusoidalPositionalEmbedding):
            # A table that was once in 16 bits keeps their rounding, which a table that has grown since would not.
            table = module.get_embedding(len(module.weights), module.embedding_dim, module.padding_idx)
            module.weights = table.to(decoder.embed_tokens.weight)
    words = min(len(decoder.embed_tokens.weight), len(decoder.output_projection.weight))
    previous, target = (
        each.ids(sentences.target_lengths, words, decoder.padding_idx, decoder.max_positions())
        for each in (sentences, sentences._replace(seed=sentences.seed + 1))
    )
    if encoder is None:
        return None, previous, target
    words = len(encoder.embed_tokens.weight)
    source = sentences.ids(sentences.source_lengths, words, encoder.padding_idx, encoder.max_positions())
    return source.flip(1), previous, target


def _score(fused: bool, layers: Any, sentences: Sentences) -> torch.Tensor:
    """Each layer runs alone, on made-up features. Its class is the fused one or stock's, without any of the user's."""
    total = torch.zeros((), device=_device(layers))
    source, target = (
        data_utils.lengths_to_padding_mask(torch.tensor(lengths, device=total.device))
        for lengths in (sentences.source_lengths, sentences.target_lengths)
    )
    for layer in layers:
        layer.__class__ = next(kind for kind in type(layer).__mro__ if kind.__module__ == FusedDecoderLayer.__module__)
        vars(layer)[OWNER] = None  # this call says nothing of how training will run the layer, so it warns of nothing
        decodes, like = isinstance(layer, FusedDecoderLayer), layer.final_layer_norm.weight
        if not fused:
            unfuse_model(layer)
        padding = target if decodes else source
        # Through this factor, the gradient of the layer's input is compared too.
        x = like * sentences.features(*padding.T.shape, layer.embed_dim, like=like)
        if decodes:
            cross, future = layer.encoder_attn, torch.full((len(x), len(x)), -torch.inf).triu(1).to(x)
            memory = None if cross is None else sentences.features(*source.T.shape, cross.kdim, like=like)
            x = layer(x, memory, source, self_attn_mask=future, self_attn_padding_mask=padding)[0]
        else:
            x = layer(x, padding)
        total = total + sentences.score(x[~padding.T])
    return total


def _device(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device
