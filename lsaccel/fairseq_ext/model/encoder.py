"""Stock's text and speech encoders, with their layers run as stages."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from fairseq.data.data_utils import lengths_to_padding_mask
from fairseq.models.speech_to_text.s2t_transformer import S2TTransformerEncoder
from fairseq.models.transformer import TransformerEncoderBase

from lsaccel.engine.batch.host_copies import on_host, remember
from lsaccel.engine.batch.packing import Packing, token_positions
from lsaccel.engine.batch.tokens import FILLER, Tokens
from lsaccel.fairseq_ext import paths
from lsaccel.fairseq_ext.classes import altered, changed
from lsaccel.fairseq_ext.model.checks import check_sentences, check_tokens
from lsaccel.fairseq_ext.model.masks import packing_of
from lsaccel.fairseq_ext.model.stages import Layers

EncoderOutput = dict[str, list[Any]]


class FusedEncoder(TransformerEncoderBase):
    def forward_embedding(self, src_tokens: torch.Tensor, token_embedding: torch.Tensor | None = None) -> Any:
        if src_tokens.dim() == 2 and not src_tokens.is_floating_point():
            self._check(on_host(src_tokens), looks_up=token_embedding is None)
        return super().forward_embedding(src_tokens, token_embedding)

    def forward_scriptable(
        self,
        src_tokens: torch.Tensor,
        src_lengths: torch.Tensor | None = None,
        return_all_hiddens: bool = False,
        token_embeddings: torch.Tensor | None = None,
    ) -> EncoderOutput:
        if reason := changed(self, TransformerEncoderBase, ["forward_scriptable"], kept=["forward_embedding"]):
            paths.outside_graphs(type(self).__name__, reason)
            return super().forward_scriptable(src_tokens, src_lengths, return_all_hiddens, token_embeddings)
        layers, packing = Layers(self, "source"), None
        if layers.any_fused and src_tokens.dim() == 2 and not src_tokens.is_floating_point():
            ids = on_host(src_tokens)
            packing = Packing.padded(ids != self.padding_idx)
        if packing is None:
            if layers.any_fused:
                paths.outside_graphs(type(self).__name__, "its input is not ids with padding at the ends of sentences")
            return super().forward_scriptable(src_tokens, src_lengths, return_all_hiddens, token_embeddings)

        padding = remember(src_tokens.eq(self.padding_idx), ids == self.padding_idx)
        x: torch.Tensor | Tokens
        # Stock zeroes the padded positions after the embedding's norm, and a filler row is zeros before it.
        plain = layers.embeds and token_embeddings is None and self.layernorm_embedding is None
        if plain and not altered(self, ["forward_embedding"], FusedEncoder):
            self._check(ids, looks_up=True)
            x, embedding = self._tokens(packing, ids), self.embed_scale * self.embed_tokens(src_tokens)
        else:
            features, embedding = self.forward_embedding(src_tokens, token_embeddings)
            x = features.masked_fill(padding[..., None], 0).transpose(0, 1)
        feed_forward_results = {}

        def call_layer(layer: Any, x: torch.Tensor, aligns: bool) -> torch.Tensor:
            output = layer(x, encoder_padding_mask=padding if (ids == self.padding_idx).any() else None)
            if isinstance(output, tuple):
                output, result = output
                feed_forward_results[id(output)] = result
            return output

        output, states, _ = layers.run(x, packing, call_layer, states=return_all_hiddens)
        return {
            "encoder_out": [output],
            "encoder_padding_mask": [padding],
            "encoder_embedding": [embedding],
            "encoder_states": states,
            "fc_results": [feed_forward_results.get(id(state)) for state in states[1:]],
            "src_tokens": [],
            "src_lengths": [padding.logical_not().sum(dim=1, keepdim=True, dtype=torch.int32)],
        }

    def _check(self, ids: np.ndarray, looks_up: bool) -> None:
        if looks_up:
            check_tokens("source", ids, self.embed_tokens)
        check_sentences("source", ids, self.padding_idx, self.max_positions())

    def _tokens(self, packing: Packing, ids: np.ndarray) -> Tokens:
        real = ids != self.padding_idx
        tokens = Tokens.pack(packing, ids, token_positions(real))
        tokens.ids = packing.select(np.where(real, ids, FILLER))
        return tokens


class FusedSpeechEncoder(S2TTransformerEncoder):
    """The convolutions and the positions are stock's own modules. Their output is the first stage's input."""

    def _forward(
        self, src_tokens: torch.Tensor, src_lengths: torch.Tensor, return_all_hiddens: bool = False
    ) -> EncoderOutput:
        if reason := changed(self, S2TTransformerEncoder, ["_forward"], kept=["lengths_to_padding_mask"]):
            paths.outside_graphs(type(self).__name__, reason)
        if reason or not (layers := Layers(self, "source")).any_fused:
            return super()._forward(src_tokens, src_lengths, return_all_hiddens)
        frames, lengths = self.subsample(src_tokens, src_lengths)
        padding = lengths_to_padding_mask(lengths)
        packing = packing_of(padding, *padding.shape)
        assert packing is not None, "padding that comes from lengths lies at the ends"
        x = self.dropout_module(self.embed_scale * frames + self.embed_positions(padding).transpose(0, 1))
        output, states, _ = layers.run(x, packing, lambda layer, x, _: layer(x, padding), states=return_all_hiddens)
        return {
            "encoder_out": [output],
            "encoder_padding_mask": [padding] if (packing.bounds[:, 3] < packing.bounds[:, 1]).any() else [],
            "encoder_embedding": [],
            "encoder_states": states[1:],
            "src_tokens": [],
            "src_lengths": [],
        }
