"""Running a fairseq model and its loss as one `TrainingStep`, where nothing of the user's would be bypassed."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, FairseqLanguageModel
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModelBase
from fairseq.modules import LearnedPositionalEmbedding

from lsaccel.engine.batch import PackedBatch
from lsaccel.engine.flat import flatten
from lsaccel.engine.step import Model, Side, TrainingStep, parameter_groups
from lsaccel.engine.weights import Bind, linear
from lsaccel.fairseq_ext.classes import overridden
from lsaccel.fairseq_ext.model import describing
from lsaccel.fairseq_ext.model.changes import Verdict, gradient_hooks, transient, verdict
from lsaccel.fairseq_ext.model.checks import check_length
from lsaccel.fairseq_ext.model.layers import FusedDecoderLayer, FusedEncoderLayer
from lsaccel.fairseq_ext.model.stacks import FusedDecoder, FusedEncoder, has_causal_mask, layers_of, stack_obstacle
from lsaccel.nn.describing import has_own_hooks
from lsaccel.ops.cross_entropy import Smoothing

PROBABILITY_METHODS = ("get_normalized_probs", "get_normalized_probs_scriptable")
_MODELS = (TransformerModelBase, BARTModel, FairseqLanguageModel, BaseFairseqModel)
_ENCODER_METHODS = ("forward", "forward_scriptable", "forward_embedding")
_DECODER_METHODS = (
    "forward",
    "extract_features",
    "extract_features_scriptable",
    "output_layer",
    "buffered_future_mask",
)
_TRAINING = attrgetter("training")
_SPARE_POSITIONS = 8


class WholeStep:
    """Belongs to one model, and is also its `parameter_groups`. A copy of the model gets its own."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._target_positions = 0

    def __call__(self) -> list[Any]:
        if _description_obstacle(self._model) is None:
            return parameter_groups(self._describe)
        groups = []
        for layer in self._model.modules():
            if isinstance(layer, (FusedEncoderLayer, FusedDecoderLayer)) and describing.layer_obstacle(layer) is None:
                own, cross = layer.self_attn, getattr(layer, "encoder_attn", None)
                for stacked in [
                    (own.q_proj, own.k_proj, own.v_proj),
                    *([(cross.k_proj, cross.v_proj)] if cross else []),
                ]:
                    groups += [
                        [part.weight for part in stacked],
                        [part.bias for part in stacked if part.bias is not None],
                    ]
        return groups

    def find(self, epsilon: float, max_tokens: int | None) -> TrainingStep | str:
        """The step for the model as it is now, or the reason why there is none."""
        model = self._model
        holder = transient(model, "_lsaccel_step")
        found = verdict(model, _step_obstacle)
        if reason := found.reason or ("the model has a hook" if has_own_hooks(model) else None):
            return reason
        kept: _Kept | None = holder.value
        if kept is None or kept.epsilon != epsilon:
            smoothing = Smoothing.over_others(epsilon, len(model.decoder.output_projection.weight))
            kept = holder.value = _Kept(TrainingStep(model, self._describe, smoothing, max_tokens=max_tokens), epsilon)
        kept.follow(found, model)
        if not kept.laid_out:
            return "parameters were replaced after they had been laid out in flat buffers"
        if model.training and any(coder.layers.p for coder in kept.layer_drops):
            return "LayerDrop chooses layers on the host"
        if set(map(_TRAINING, found.dropouts)) != {model.training}:
            return "only a part of the model is in training mode"
        if any(kept.gradient_hooks):
            return "a parameter has a gradient hook"
        return kept.step

    def admit(self, batch: PackedBatch, step: TrainingStep) -> None:
        """Refuses an over-long source, and lengthens the target's sinusoids if need be, as stock does."""
        if batch.source is not None:
            check_length("source", batch.source.longest, self._model.encoder.max_positions())
        if batch.target.longest > self._target_positions:
            decoder = self._model.decoder
            self._target_positions = max(batch.target.longest, decoder.max_positions()) + _SPARE_POSITIONS
            if not isinstance(decoder.embed_positions, LearnedPositionalEmbedding):
                step.reset()

    def _describe(self, bind: Bind) -> Model:
        encoder, decoder = getattr(self._model, "encoder", None), self._model.decoder
        return Model(
            None if encoder is None else _side(bind, encoder, encoder.max_positions()),
            _side(bind, decoder, self._target_positions),
            linear(bind, decoder.output_projection),
        )


class _Kept:
    """A step, and what it was described from."""

    def __init__(self, step: TrainingStep, epsilon: float) -> None:
        self.step, self.epsilon = step, epsilon
        self._verdict: Verdict | None = None

    def follow(self, found: Verdict, model: Any) -> None:
        if found is self._verdict:
            return
        if self._verdict is not None and not found.describes_same(self._verdict):
            self.step.reset()
        self._verdict = found
        self.gradient_hooks = [hooks for parameter in model.parameters() for hooks in gradient_hooks(parameter)]
        self.laid_out = _is_laid_out(model)
        self.layer_drops = [coder for coder in _coders(model) if hasattr(coder.layers, "p")]


def _is_laid_out(model: Any) -> bool:
    """Laying the parameters out anew would take them from under the optimizer."""
    flat = flatten(model)
    try:
        for group in model.parameter_groups():
            flat.joined(flat.values, group)
    except (KeyError, ValueError):
        return False
    return True


def _side(bind: Bind, coder: Any, length: int) -> Side:
    layers, rate = layers_of(coder), describing.training_rate
    embedding = describing.describe_embedding(bind, coder, rate, describing.position_table(coder, length))
    stack = describing.describe_layers(bind, layers, rate, coder.layer_norm)
    recompute = any(hasattr(layer, "precheckpoint_forward") for layer in layers)
    return Side(embedding, stack._replace(recompute=recompute), coder.padding_idx + 1)


def _coders(model: Any) -> list[Any]:
    return [model.encoder, model.decoder] if hasattr(model, "encoder") else [model.decoder]


def _description_obstacle(model: Any) -> str | None:
    encoder, decoder = getattr(model, "encoder", None), getattr(model, "decoder", None)
    if not isinstance(decoder, FusedDecoder) or (hasattr(model, "encoder") and not isinstance(encoder, FusedEncoder)):
        return f"{type(model).__name__} is not one stock encoder and decoder"
    for coder in _coders(model):
        if reason := stack_obstacle(coder):
            return reason
    if (encoder is None) != (decoder.layers[0].encoder_attn is None):
        return "the decoder's cross-attention and the encoder do not come together"
    weights = [id(p) for coder in _coders(model) for _, p in coder.layers.named_parameters(remove_duplicate=False)]
    if len(set(weights)) < len(weights):
        return "layers share parameters"
    return describing.projection_obstacle(decoder)


def _step_obstacle(model: Any) -> str | None:
    reason = (
        _description_obstacle(model)
        or overridden(model, ("forward", "get_targets", *PROBABILITY_METHODS), *_MODELS)
        or overridden(getattr(model, "encoder", None), _ENCODER_METHODS, FusedEncoder)
        or overridden(model.decoder, (*_DECODER_METHODS, *PROBABILITY_METHODS), FusedDecoder)
    )
    if reason is not None:
        return reason
    if not has_causal_mask(model.decoder):
        return "the decoder has an attention mask of its own"
    if any(offloads(layer) for coder in _coders(model) for layer in layers_of(coder)):
        return "--offload-activations needs autograd"
    if any(getattr(module, "apply_during_inference", False) for module in model.modules()):
        return "--retain-dropout is on"
    if len({(parameter.dtype, parameter.device) for parameter in model.parameters()}) > 1:
        return "the parameters differ in type or device"
    return None


def offloads(layer: torch.nn.Module) -> bool:
    """Whether stock's `checkpoint_wrapper` has this layer move its inputs to the host."""
    return hasattr(layer, "precheckpoint_forward") and bool(layer.forward.args[1])  # type: ignore[attr-defined]
