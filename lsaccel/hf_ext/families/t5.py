"""T5 and its kin: RMSNorm, no biases, unscaled scores, and relative positions, which UMT5 has for each layer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel

from lsaccel.blocks.attention import CrossAttention, SelfAttention, with_kv_starts
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.headroom import with_headroom
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Side
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.engine.params.weights import Bind
from lsaccel.hf_ext.families.family import ACTIVATIONS, WHOLE, AttentionSettings, Family, Part
from lsaccel.hf_ext.families.modules import embedding, in_one_type, linear, pass_dtype
from lsaccel.ops.attention import Heads, RelativeBias
from lsaccel.ops.layer_norm import Norm


class T5Family(Family):
    torch_modules = (torch.nn.Dropout,)

    def stacks(self, model: PreTrainedModel) -> tuple[PreTrainedModel, PreTrainedModel]:
        return model.encoder, model.decoder

    def layers(self, stack: PreTrainedModel) -> Sequence[torch.nn.Module]:
        return stack.block

    def describe_projection(self, model: PreTrainedModel, bind: Bind) -> Linear:
        return linear(in_one_type(bind, model.decoder), model.lm_head)

    def feature_scale(self, model: PreTrainedModel) -> float:
        config = model.config
        scaled = config.model_type != "mt5" and getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        return model.model_dim**-0.5 if scaled else 1.0

    def final_norm(self, stack: PreTrainedModel) -> torch.nn.Module:
        return stack.final_layer_norm

    def shared_weights(self, stack: PreTrainedModel) -> Sequence[torch.Tensor]:
        return () if stack.config.model_type == "umt5" else (_position_table(stack.block[0]),)

    def describe_stack(self, stack: PreTrainedModel, bind: Bind, part: Part = WHOLE) -> Side:
        bind = in_one_type(bind, stack)
        layers: list[list[Sublayer]] = []
        keys_and_values: list[torch.nn.Linear] = []
        shared = self.shared_weights(stack)
        for block in list(stack.block)[part.layers]:
            own = block.layer[0].SelfAttention
            if not (layers and shared):
                table = bind(shared[0] if shared else _position_table(block))
                position_bias = RelativeBias(table, not stack.is_decoder, own.relative_attention_max_distance)
            qkv = linear(bind, own.q, own.k, own.v)
            settings = _attention_settings(block.layer[0], own, bind)
            sublayers: list[Sublayer] = [SelfAttention(qkv, *settings, position_bias=position_bias)]
            if stack.is_decoder:
                cross = block.layer[1].EncDecAttention
                settings = _attention_settings(block.layer[1], cross, bind)
                sublayers.append(CrossAttention(linear(bind, cross.q), *settings))
                keys_and_values += [cross.k, cross.v]
            layers.append([*sublayers, _feed_forward(block.layer[-1], bind)])
        rate = stack.dropout.p
        memory = linear(bind, *keys_and_values) if keys_and_values else None
        final_norm = _norm(stack.final_layer_norm, bind) if part.output else None
        layer_stack = Stack(with_kv_starts(layers), True, final_norm, memory, self._recomputes(stack))
        look_up = embedding(bind, stack.embed_tokens)._replace(dropout=rate) if part.embedding else None
        side = Side(look_up, layer_stack, output_dropout=rate if part.output else 0.0)
        # The residual stream passes 100,000 even in flan-t5-small.
        return with_headroom(side) if pass_dtype(bind) == torch.float16 else side

    def shift_labels(self, model: PreTrainedModel, labels: torch.Tensor) -> torch.Tensor:
        return model.prepare_decoder_input_ids_from_labels(labels)

    def obstacle(self, stack: PreTrainedModel) -> str | None:
        first = stack.block[0].layer[0].SelfAttention
        if not first.has_relative_attention_bias:
            return "its first block has no relative position bias"
        try:
            RelativeBias.check(
                first.relative_attention_num_buckets, not stack.is_decoder, first.relative_attention_max_distance
            )
        except ValueError as error:
            return str(error)
        return None


def _position_table(block: PreTrainedModel) -> torch.Tensor:
    return block.layer[0].SelfAttention.relative_attention_bias.weight


def _norm(module: PreTrainedModel, bind: Bind) -> Norm:
    return Norm(bind(module.weight), None, module.variance_epsilon, rms=True)


def _attention_settings(sublayer: PreTrainedModel, attention: PreTrainedModel, bind: Bind) -> AttentionSettings:
    heads = Heads(attention.n_heads, attention.key_value_proj_dim, scale=1.0)
    return linear(bind, attention.o), heads, _norm(sublayer.layer_norm, bind), sublayer.dropout.p, attention.dropout


def _feed_forward(sublayer: PreTrainedModel, bind: Bind) -> FeedForward:
    dense = sublayer.DenseReluDense
    gated = hasattr(dense, "wi_0")
    return FeedForward(
        linear(bind, dense.wi_0, dense.wi_1) if gated else linear(bind, dense.wi),
        linear(bind, dense.wo),
        ACTIVATIONS[type(dense.act)],
        _norm(sublayer.layer_norm, bind),
        sublayer.dropout.p,
        dense.dropout.p,
        gated=gated,
    )
