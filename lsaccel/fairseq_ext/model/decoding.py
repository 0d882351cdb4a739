"""A fairseq decoder as the engine's decoding sees it, and its cache for the searches that fairseq's own loop runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from fairseq.modules import SinusoidalPositionalEmbedding

from lsaccel.blocks.model import INPUT, Model, Side
from lsaccel.engine.checks.snapshot import snapshot, transient
from lsaccel.engine.decoding import IncrementalDecoder, Search
from lsaccel.engine.params.weights import Bind, compute_dtype, linear
from lsaccel.fairseq_ext.model.describing import describe_side, layers_of, position_table, present_rate

_HOLDER = "_lsaccel_decoding"


class Decoding:
    """What one decoder keeps from search to search: memory and graphs."""

    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder
        self.incremental = IncrementalDecoder(self.describe_side)
        self._search: tuple[list[Any], Search] | None = None
        self._described: tuple[object, Model] | None = None

    @staticmethod
    def of(decoder: Any) -> Decoding:
        holder = transient(decoder, _HOLDER)
        if holder.value is None or holder.value.decoder is not decoder:
            holder.value = Decoding(decoder)
        return holder.value

    @staticmethod
    def make_way_for_training(decoder: Any) -> None:
        if (decoding := transient(decoder, _HOLDER).value) is not None:
            decoding.incremental.make_way()
            if decoding._search is not None:
                decoding._search[1].make_way()
            decoding._described = None

    def search(self, decoders: Sequence[Any]) -> Search:
        """That of an ensemble which starts with this decoder."""
        if self._search is None or self._search[0] != list(decoders):
            self._search = list(decoders), Search([Decoding.of(decoder).describe for decoder in decoders])
        return self._search[1]

    def like(self) -> torch.Tensor:
        """Has the device and the dtype to compute in."""
        table = self.decoder.embed_tokens.weight
        return torch.empty(0, dtype=compute_dtype(table), device=table.device)

    def describe_side(self, bind: Bind) -> Side:
        decoder = self.decoder
        return describe_side(bind, decoder, layers_of(decoder), present_rate, self._sinusoids(), decoder.layer_norm)

    def describe(self, bind: Bind) -> Model:
        key = (bind, snapshot(self.decoder), self._sinusoids())  # describing costs as much as four steps
        if self._described is None or self._described[0] != key:
            self._described = key, Model(None, self.describe_side(bind), linear(bind, self.decoder.output_projection))
        return self._described[1]

    def cover(self, length: int) -> None:
        """Lengthens the table of sinusoids, if there is one and it is too short."""
        if isinstance(self.decoder.embed_positions, SinusoidalPositionalEmbedding) and length > self._sinusoids():
            position_table(self.decoder, 2 * length)

    def _sinusoids(self) -> int:
        table = getattr(self.decoder.embed_positions, "weights", None)
        return 0 if table is None else len(table) - self.decoder.padding_idx - 1


class DecodingCache:
    """What an `incremental_state` holds in place of stock's keys and values."""

    @classmethod
    def start(cls, decoder: Any, hypotheses: int, encoder_out: Any) -> DecodingCache | None:
        """None if the decoder needs a source for each hypothesis, and lacks it."""
        if layers_of(decoder)[0].encoder_attn is None:
            return cls(decoder, hypotheses)
        if (
            encoder_out is None
            or not encoder_out["encoder_out"]
            or encoder_out["encoder_out"][0].shape[1] != hypotheses
        ):
            return None
        memory = encoder_out["encoder_out"][0].transpose(0, 1)
        padding = next(iter(encoder_out["encoder_padding_mask"]), None)
        real = torch.ones_like(memory[:, :, 0], dtype=torch.bool) if padding is None else padding.logical_not()
        # Beam search hands over each sentence once for each of its hypotheses.
        first = torch.ones_like(real[:, 0])
        first[1:] = (memory[1:] != memory[:-1]).any(dim=2).any(dim=1) | (real[1:] != real[:-1]).any(dim=1)
        kept = first.nonzero()[:, 0]
        cache = cls(decoder, len(kept), memory[kept], real[kept])
        cache.reorder(first.cumsum(dim=0) - 1)
        return cache

    def __init__(
        self, decoder: Any, rows: int, memory: torch.Tensor | None = None, real: torch.Tensor | None = None
    ) -> None:
        decoding = Decoding.of(decoder)
        self._cache = decoding.incremental.start(rows, decoding.like(), memory, real)
        self._taps = [INPUT, *((index, 1 if memory is None else 2) for index in range(len(decoder.layers)))]

    def reorder(self, order: torch.Tensor) -> None:
        self._cache.reorder(order)

    def step(
        self, decoder: Any, tokens: torch.Tensor, alignment_layer: int | None, alignment_heads: int | None
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        """What stock's `extract_features` returns for the last column of `tokens`."""
        ids, layers = tokens[:, -1], len(self._taps) - 1
        Decoding.of(decoder).cover(tokens.shape[1])
        layer = layers - 1 if alignment_layer is None else alignment_layer
        aligned = (layer, alignment_heads) if 0 <= layer < layers else None
        features, attention, states = self._cache.step(
            ids, ids != decoder.padding_idx, tokens.shape[1] - 1, aligned, self._taps
        )
        attention = None if attention is None else attention[:, None]
        return features[:, None], {"attn": [attention], "inner_states": [state[None] for state in states]}
