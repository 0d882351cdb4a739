"""Incremental decoding: one token for each hypothesis, through the whole decoder as one stack."""

from __future__ import annotations

from typing import Any

import torch

from lsaccel.blocks.stack import Tape
from lsaccel.blocks.sublayer import Context
from lsaccel.engine.backend import backend_for, draw_seed
from lsaccel.engine.weights import compute_dtype, constants
from lsaccel.fairseq_ext.model import masks
from lsaccel.fairseq_ext.model.describing import describe_embedding, describe_layers, position_table, present_rate
from lsaccel.ops.attention import Spans

_GROWTH = 8  # steps; the cache is copied at each reordering, so it keeps little room to spare
_FIRST_POSITIONS = 256


class DecodingCache:
    """The described decoder and its keys and values, for one search.

    The source's keys and values are made once for each sentence and never move: a hypothesis only holds
    the number of its sentence.
    """

    @classmethod
    def start(cls, decoder: Any, hypotheses: int, encoder_out: Any) -> DecodingCache | None:
        """None if the source is missing, or has padding between its tokens."""
        layers = list(decoder.layers.children())
        if layers[0].encoder_attn is None:
            return cls(decoder, layers, hypotheses, None, None)
        if encoder_out is None or not encoder_out["encoder_out"]:
            return None
        memory = encoder_out["encoder_out"][0].transpose(0, 1)
        padding = next(iter(encoder_out["encoder_padding_mask"]), None)
        real = torch.ones_like(memory[:, :, 0], dtype=torch.bool) if padding is None else padding.logical_not()
        if len(memory) != hypotheses or not masks.is_one_run(real):
            return None
        return cls(decoder, layers, hypotheses, memory, real)

    def __init__(
        self, decoder: Any, layers: list[Any], hypotheses: int, memory: torch.Tensor | None, real: torch.Tensor | None
    ) -> None:
        table = decoder.embed_tokens.weight
        self._dtype = compute_dtype(table)
        self._stack = describe_layers(constants(self._dtype), layers, present_rate, decoder.layer_norm)
        self._drops = any(present_rate(part) for part in decoder.modules() if hasattr(part, "apply_during_inference"))
        self._describe_embedding(decoder, _FIRST_POSITIONS)
        self._width = layers[0].self_attn.q_proj.out_features
        self._steps = 0
        self._keys_values = table.new_zeros(len(layers), hypotheses, 0, 2 * self._width, dtype=self._dtype)
        # For each hypothesis: how many keys it has, its sentence, and that sentence's first and last row.
        self._hypotheses = table.new_zeros(hypotheses, 4, dtype=torch.int32)
        self._memory_kv: torch.Tensor | None = None
        self._alignment_keys: dict[int, torch.Tensor] = {}
        if memory is not None and real is not None:
            self._project_source(memory, real)

    def _describe_embedding(self, decoder: Any, length: int) -> None:
        positions = position_table(decoder, length)
        self._embedding = describe_embedding(
            constants(decoder.embed_tokens.weight.dtype), decoder, present_rate, positions
        )

    def _project_source(self, memory: torch.Tensor, real: torch.Tensor) -> None:
        # Beam search hands over each sentence once for each of its hypotheses.
        first = torch.ones_like(real[:, 0])
        first[1:] = (memory[1:] != memory[:-1]).any(dim=2).any(dim=1) | (real[1:] != real[:-1]).any(dim=1)
        kept, sentences = first.nonzero()[:, 0], first.cumsum(dim=0) - 1
        memory, real = memory[kept].to(self._dtype), real[kept]
        assert self._stack.memory is not None
        self._memory_kv = self._stack.memory.forward(backend_for(memory), memory.flatten(0, 1))
        self._source_padding = real.logical_not()[:, None]
        self._hypotheses[:, 1] = sentences
        self._hypotheses[:, 2:] = torch.cat(masks.key_rows(real), dim=1)[sentences]

    def reorder(self, order: torch.Tensor) -> None:
        self._hypotheses = self._hypotheses.index_select(0, order)
        cache = self._keys_values
        if cache.numel() and cache.shape[3] * cache.element_size() % 8 == 0:
            cache = cache.view(torch.int64)  # index_select moves one element a thread
        self._keys_values = cache.index_select(1, order).view(self._dtype)

    def step(
        self, decoder: Any, tokens: torch.Tensor, alignment_layer: int | None, alignment_heads: int | None
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """What stock's `extract_features` returns for the last column of `tokens`."""
        if len(tokens) != len(self._hypotheses):
            raise ValueError(f"the decoding cache holds {len(self._hypotheses)} hypotheses, but got {len(tokens)}")
        position, ids = decoder.padding_idx + tokens.shape[1], tokens[:, -1].int()
        if self._embedding.positions is not None and position >= len(self._embedding.positions.value):
            self._describe_embedding(decoder, 2 * position)
        backend, context = backend_for(ids), self._context(ids != decoder.padding_idx)
        x, _ = self._embedding.forward(backend, ids, torch.full_like(ids, position), context)
        x = x.to(self._dtype)
        features, tape = self._stack.forward(backend, x, context)
        layer = len(tape.layers) - 1 if alignment_layer is None else alignment_layer
        attention = None
        if self._memory_kv is not None and 0 <= layer < len(tape.layers):
            attention = self._attention(layer, tape.layers[layer][1].branch[1], alignment_heads)
        states = [state[None] for state in (x, *self._layer_outputs(features, tape))]
        return features[:, None], {"attn": [attention], "inner_states": states}

    def _context(self, real: torch.Tensor) -> Context:
        if self._steps == self._keys_values.shape[2]:
            self._keys_values = torch.nn.functional.pad(self._keys_values, (0, 0, 0, _GROWTH))
        self._steps += 1
        room, counts = self._keys_values.shape[2], self._hypotheses[:, 0]
        begin = torch.arange(0, len(real) * room, room, dtype=torch.int32, device=real.device)
        rows = (begin + counts).long()
        counts += real  # a padding token's row is never attended to, and the next token overwrites it
        caches, width = self._keys_values.flatten(1, 2).unbind(), self._width
        return Context(
            Spans(torch.stack([begin, begin + counts], dim=1), None, decoding=True),
            draw_seed(real.device) if self._drops else None,
            cross_spans=Spans(self._hypotheses[:, 2:].contiguous(), None, decoding=True),
            memory_kv=self._memory_kv,
            extend_cache=lambda layer, qkv: caches[layer].index_copy_(0, rows, qkv[:, width:]),
        )

    def _layer_outputs(self, features: torch.Tensor, tape: Tape) -> list[torch.Tensor]:
        if self._stack.pre_norm:
            return [features if records[-1].total is None else records[-1].total for records in tape.layers]
        return [*(records[0].branch[0] for records in tape.layers[1:]), next(iter(tape.lone_norm), features)]

    def _attention(self, layer: int, queries: torch.Tensor, most_heads: int | None) -> torch.Tensor:
        """The mean over heads of one layer's attention to the source, `[hypotheses, 1, source]`."""
        cross: Any = self._stack.layers[layer][1]
        heads, sentences = cross.heads, self._hypotheses[:, 1]
        if layer not in self._alignment_keys:
            assert self._memory_kv is not None
            keys = self._memory_kv[:, cross.kv_start : cross.kv_start + heads.width] * heads.size**-0.5
            self._alignment_keys[layer] = (
                keys.view(len(self._source_padding), -1, *heads[:2]).transpose(1, 2).contiguous()
            )
        keys = self._alignment_keys[layer].index_select(0, sentences)
        scores = (keys @ queries.view(-1, *heads[:2], 1)).squeeze(3)
        scores.masked_fill_(self._source_padding.index_select(0, sentences), -torch.inf)
        return scores.softmax(dim=2, dtype=torch.float32)[:, :most_heads].mean(dim=1, keepdim=True).to(queries.dtype)
