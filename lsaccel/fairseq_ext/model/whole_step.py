"""Running a fairseq model and its loss as one `TrainingStep`, where nothing of the user's would be bypassed."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from fairseq.models import BaseFairseqModel, FairseqEncoderDecoderModel, FairseqLanguageModel
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModelBase
from fairseq.modules import LearnedPositionalEmbedding

from lsaccel.blocks.model import Model
from lsaccel.engine.batch.tokens import PackedBatch, Tokens
from lsaccel.engine.checks.snapshot import CALL, Snapshot, has_own_hooks, snapshot, transient
from lsaccel.engine.params.layout import parameter_groups
from lsaccel.engine.params.weights import Bind, linear
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.engine.torch_private import children, global_module_hooks
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.classes import altered
from lsaccel.fairseq_ext.model.checks import check_length
from lsaccel.fairseq_ext.model.decoder import FusedDecoder, has_causal_mask
from lsaccel.fairseq_ext.model.describing import choose_layers, describe_side, layers_of, offloads, training_rate
from lsaccel.fairseq_ext.model.encoder import FusedEncoder
from lsaccel.fairseq_ext.model.layers import (
    FusedDecoderLayer,
    FusedEncoderLayer,
    dropouts_in,
    hook_obstacle,
    stack_obstacle,
)
from lsaccel.fairseq_ext.model.linear_attention import LinearAttention
from lsaccel.fairseq_ext.model.obstacles import PROBABILITY_METHODS, layer_obstacle, projection_obstacle
from lsaccel.ops.cross_entropy import Smoothing

_MODELS = (TransformerModelBase, BARTModel, FairseqLanguageModel, BaseFairseqModel)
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
        return [group for layer in self._model.modules() for group in _projections_of(layer)]

    def find(self, epsilon: float, max_tokens: int | None) -> TrainingStep | str:
        """The step for the model as it is now, or the reason why there is none."""
        state = self._examine()
        return state if isinstance(state, str) else self.step(epsilon, max_tokens, state)

    def obstacle(self) -> str | None:
        state = self._examine()
        return state if isinstance(state, str) else None

    def _examine(self) -> Snapshot | str:
        model = self._model
        if reason := _override_obstacle(model):  # the commonest reason, and far quicker to find than a snapshot
            return reason
        state = snapshot(model)
        if reason := state.cached(_step_obstacle):
            return reason
        if state.has_inner_hooks() or has_own_hooks(model):
            return str(hook_obstacle(model))
        if set(map(_TRAINING, state.cached(dropouts_in))) != {model.training}:
            return "only a part of the model is in training mode"
        return state

    def step(self, epsilon: float, max_tokens: int | None, state: Snapshot | None = None) -> TrainingStep:
        model, holder = self._model, transient(self._model, "_lsaccel_step")
        state = state or snapshot(model)
        if holder.value is None or holder.value[0] != epsilon:
            smoothing = Smoothing.over_others(epsilon, len(model.decoder.output_projection.weight))
            holder.value = epsilon, TrainingStep(model, self._describe, smoothing, max_tokens=max_tokens)
        step: TrainingStep = holder.value[1]
        step.follow(state)
        if model.training and state.cached(_offloads):
            paths.outside_graphs("the model", "--offload-activations moves each layer's input to the host")
        return step

    def run(self, step: TrainingStep, batch: PackedBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """Refuses over-long sentences, and lengthens the target's sinusoids if need be, as stock does."""
        encoder, decoder = _encoder_of(self._model), self._model.decoder
        if isinstance(batch.source, Tokens):
            check_length("source", batch.source.longest, encoder.max_positions())
        if isinstance(decoder.embed_positions, LearnedPositionalEmbedding):
            check_length("target", batch.target.longest, decoder.embed_positions.max_positions)
        elif batch.target.longest > self._target_positions:
            self._target_positions = max(batch.target.longest, decoder.max_positions()) + _SPARE_POSITIONS
            step.reset()
        kept = None if encoder is None else choose_layers(encoder), choose_layers(decoder)
        if kept == (None, None):
            return step(batch, kept)
        # The next batch's LayerDrop must get stock's numbers. Its draws alone make each batch's seed a new one.
        with torch.random.fork_rng(devices=[]):
            return step(batch, kept)

    def _describe(self, bind: Bind) -> Model:
        def side(owner: Any, length: int) -> Any:
            return describe_side(bind, owner, layers_of(owner), training_rate, length, owner.layer_norm)

        encoder, decoder = _encoder_of(self._model), self._model.decoder
        return Model(
            None if encoder is None else side(encoder, encoder.max_positions()),
            side(decoder, self._target_positions),
            linear(bind, decoder.output_projection),
        )


def _projections_of(layer: Any) -> list[list[torch.nn.Parameter]]:
    """The weights that a layer multiplies as one, and that therefore lie side by side."""
    if not isinstance(layer, (FusedEncoderLayer, FusedDecoderLayer)) or layer_obstacle(layer) is not None:
        return []
    own, cross = layer.self_attn, getattr(layer, "encoder_attn", None)
    inputs = (own.q_proj, own.k_proj, own.v_proj, *([own.g_proj] if isinstance(own, LinearAttention) else []))
    products = [inputs, *([(cross.k_proj, cross.v_proj)] if cross else [])]
    groups = ([getattr(part, name) for part in product] for product in products for name in ("weight", "bias"))
    return [group for group in groups if all(isinstance(member, torch.nn.Parameter) for member in group)]


def _encoder_of(model: Any) -> Any:
    return children(model).get("encoder")


def _sides(model: Any) -> list[Any]:
    return [side for side in (_encoder_of(model), model.decoder) if side is not None]


def _offloads(model: Any) -> bool:
    return any(offloads(layer) for side in _sides(model) for layer in layers_of(side))


def _description_obstacle(model: Any) -> str | None:
    encoder, decoder = getattr(model, "encoder", None), getattr(model, "decoder", None)
    if not isinstance(decoder, FusedDecoder) or (hasattr(model, "encoder") and not isinstance(encoder, FusedEncoder)):
        return f"{type(model).__name__} is not one of fairseq's text encoders with one of its decoders"
    if reason := next(filter(None, map(stack_obstacle, _sides(model))), None):
        return reason
    if (encoder is None) != (decoder.layers[0].encoder_attn is None):
        return "the decoder's cross-attention and the encoder do not come together"
    weights = [id(p) for side in _sides(model) for _, p in side.layers.named_parameters(remove_duplicate=False)]
    if len(set(weights)) < len(weights):
        return "layers share parameters"
    return projection_obstacle(decoder)


def _override_obstacle(model: Any) -> str | None:
    encoder, decoder = _encoder_of(model), children(model).get("decoder")
    if not isinstance(decoder, FusedDecoder) or not isinstance(encoder, FusedEncoder | None):
        return None
    return (
        altered(model, (*CALL, "get_targets", *PROBABILITY_METHODS), *_MODELS)
        or altered(encoder, CALL, FusedEncoder)
        or altered(decoder, (*CALL, *PROBABILITY_METHODS), FusedDecoder)
    )


def hands_on_only_logits(model: Any) -> bool:
    """Whether no code of the user's sees what the decoder returns, on its way from there to a fused criterion."""
    decoder = children(model).get("decoder")
    return (
        isinstance(decoder, FusedDecoder)
        and not altered(model, (*CALL, "get_targets"), FairseqEncoderDecoderModel, *_MODELS)
        and not altered(decoder, CALL, FusedDecoder)
        and not (has_own_hooks(model) or has_own_hooks(decoder) or any(global_module_hooks()))
    )


def _step_obstacle(model: Any) -> str | None:
    if reason := _description_obstacle(model):
        return reason
    if not has_causal_mask(model.decoder):
        return "the decoder has an attention mask of its own"
    if any(dropout.apply_during_inference for dropout in dropouts_in(model)):
        return "--retain-dropout is on"
    if len({(parameter.dtype, parameter.device) for parameter in model.parameters()}) > 1:
        return "the parameters differ in type or device"
    return None
