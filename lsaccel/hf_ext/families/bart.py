"""BART and the many models that name their modules as it does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from transformers import PreTrainedModel
from transformers.models.m2m_100.modeling_m2m_100 import shift_tokens_right

from lsaccel.blocks.attention import CrossAttention, SelfAttention, with_kv_starts
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Side
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Sublayer
from lsaccel.engine.batch.packing import token_positions
from lsaccel.engine.params.weights import Bind, norm
from lsaccel.hf_ext.families.family import ACTIVATIONS, WHOLE, AttentionSettings, Family, Part
from lsaccel.hf_ext.families.modules import embedding, in_one_type, linear
from lsaccel.ops.attention import Heads


class BartFamily(Family):
    torch_modules = (torch.nn.LayerNorm,)

    def __init__(self, class_name: str, pre_norm: bool) -> None:
        super().__init__(class_name)
        self._pre_norm = pre_norm

    def stacks(self, model: PreTrainedModel) -> Sequence[PreTrainedModel]:
        return model.model.encoder, model.model.decoder

    def layers(self, stack: PreTrainedModel) -> Sequence[torch.nn.Module]:
        return stack.layers

    def describe_projection(self, model: PreTrainedModel, bind: Bind) -> Linear:
        bind = in_one_type(bind, self.decoder(model))
        head, bias = linear(bind, self.head(model)), getattr(model, "final_logits_bias", None)
        return head if bias is None else head._replace(bias=bind(bias[0]))

    def final_norm(self, stack: PreTrainedModel) -> torch.nn.Module | None:
        return getattr(stack, "layer_norm", None)

    def describe_stack(self, stack: PreTrainedModel, bind: Bind, part: Part = WHOLE) -> Side:
        bind = in_one_type(bind, stack)
        look_up, first_position = self._describe_embedding(stack, bind) if part.embedding else (None, 0)
        layers = []
        keys_and_values: list[torch.nn.Linear] = []
        for layer in list(stack.layers)[part.layers]:
            layers.append(_describe_layer(layer, bind))
            if hasattr(layer, "encoder_attn"):
                keys_and_values += [layer.encoder_attn.k_proj, layer.encoder_attn.v_proj]
        final_norm = norm(bind, self.final_norm(stack) if part.output else None)
        memory = linear(bind, *keys_and_values) if keys_and_values else None
        return Side(
            look_up,
            Stack(with_kv_starts(layers), self._pre_norm, final_norm, memory, self._recomputes(stack)),
            first_position,
        )

    def _describe_embedding(self, stack: PreTrainedModel, bind: Bind) -> tuple[Embedding | None, int]:
        """With the position table's row for a sentence's first token. An encoder of speech has neither."""
        if (words := getattr(stack, "embed_tokens", None)) is None:
            return None, 0
        positions, first_position = self._position_table(stack)
        look_up = embedding(bind, words)
        look_up = look_up._replace(
            positions=bind(positions),
            scale=look_up.scale * self.embedding_scale(stack),
            norm=norm(bind, getattr(stack, "layernorm_embedding", None)),
            dropout=stack.dropout,
        )
        return look_up, first_position

    def embedding_scale(self, stack: PreTrainedModel) -> float:
        """What the stack multiplies its look-up by. In some models the embedding module does that itself."""
        return getattr(stack, "embed_scale", 1.0)

    def shift_labels(self, model: PreTrainedModel, labels: torch.Tensor) -> torch.Tensor:
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            return model.prepare_decoder_input_ids_from_labels(labels)
        return shift_tokens_right(labels, model.config.pad_token_id, model.config.decoder_start_token_id)

    def positionless_token(self, stack: PreTrainedModel) -> int | None:
        """Sinusoids that come from fairseq, as M2M100's do, skip padding, and are lengthened as needed."""
        return stack.embed_positions.padding_idx if hasattr(stack.embed_positions, "get_embedding") else None

    def positions(self, stack: PreTrainedModel, ids: np.ndarray) -> np.ndarray:
        padding = self.positionless_token(stack)
        return super().positions(stack, ids) if padding is None else token_positions(ids != padding)

    def most_positions(self, stack: PreTrainedModel) -> float:
        table, first_position = self._position_table(stack)
        return len(table) - first_position

    def make_room(self, stack: PreTrainedModel, length: int) -> None:
        if (padding := self.positionless_token(stack)) is None:
            return
        sinusoids, rows = stack.embed_positions, padding + 1 + length
        # TrOCR's table is no buffer, so it has not followed the model to its device.
        if rows > len(sinusoids.weights) or "weights" in vars(sinusoids):
            table = sinusoids.get_embedding(max(2 * rows, len(sinusoids.weights)), sinusoids.embedding_dim, padding)
            del sinusoids.weights
            sinusoids.register_buffer("weights", table.to(stack.embed_tokens.weight), persistent=False)

    def _position_table(self, stack: PreTrainedModel) -> tuple[torch.Tensor, int]:
        """With the row of a sentence's first token."""
        if (padding := self.positionless_token(stack)) is not None:
            return stack.embed_positions.weights, padding + 1  # padding takes the row of zeros before it
        return stack.embed_positions.weight, getattr(stack.embed_positions, "offset", 0)


def _describe_layer(layer: PreTrainedModel, bind: Bind) -> list[Sublayer]:
    def settings(attention: PreTrainedModel, layer_norm: torch.nn.Module) -> AttentionSettings:
        heads = Heads(attention.num_heads, attention.head_dim, attention.scaling)
        return linear(bind, attention.out_proj), heads, norm(bind, layer_norm), layer.dropout, attention.dropout

    own = layer.self_attn
    qkv = linear(bind, own.q_proj, own.k_proj, own.v_proj)
    sublayers: list[Sublayer] = [SelfAttention(qkv, *settings(own, layer.self_attn_layer_norm))]
    if (cross := getattr(layer, "encoder_attn", None)) is not None:
        query = linear(bind, cross.q_proj)
        sublayers.append(CrossAttention(query, *settings(cross, layer.encoder_attn_layer_norm)))
    feed_forward = FeedForward(
        linear(bind, layer.fc1),
        linear(bind, layer.fc2),
        ACTIVATIONS[type(layer.activation_fn)],
        norm(bind, layer.final_layer_norm),
        layer.dropout,
        layer.activation_dropout,
    )
    return [*sublayers, feed_forward]
