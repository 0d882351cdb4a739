"""Runs a fused decoder one token at a time."""

from __future__ import annotations

from torch import Tensor

from lsaccel.engine.params.weights import compute_dtype
from lsaccel.nn.describing import runs_as
from lsaccel.nn.masks import require_indices
from lsaccel.nn.running import Sentences, runner_for
from lsaccel.nn.tracing import untraced
from lsaccel.nn.transformer import TransformerDecoder, TransformerDecoderLayer


class DecodingCache:
    """The keys and values of the tokens that `decoder` has seen so far, for a batch of hypotheses.

    `memory` and its mask are as in the decoder's `forward`. There is no dropout, and there are no gradients.
    """

    @untraced
    def __init__(
        self, decoder: TransformerDecoder, memory: Tensor, memory_key_padding_mask: Tensor | None = None
    ) -> None:
        if not isinstance(decoder, TransformerDecoder):
            raise TypeError(f"expected an lsaccel.nn.TransformerDecoder, but got {type(decoder).__name__}")
        runner = runner_for(decoder, list(decoder.layers), decoder.norm)
        if not runs_as(decoder, TransformerDecoder) or not runner.can_join(TransformerDecoderLayer):
            raise ValueError(
                "a decoding cache never calls the decoder, its layers or its norm, so they may have no hooks and no "
                "forward of their own, and the layers must be fused and of one kind"
            )
        attention = decoder.layers[0].self_attn
        source, padding = Sentences("memory", memory.detach(), memory_key_padding_mask).batch_first(attention)
        if padding is not None and padding.shape != source.shape[:2]:
            raise ValueError(
                f"memory_key_padding_mask must have the shape {tuple(source.shape[:2])}, not {tuple(padding.shape)}"
            )
        source = source.to(compute_dtype(attention.out_proj.weight))
        self._width = attention.embed_dim
        self._cache = runner.decoder().start(len(source), source, source, None if padding is None else ~padding)

    @untraced
    def step(self, tgt: Tensor) -> Tensor:
        """The decoder's output for each hypothesis's next token. Both are `[hypotheses, width]`."""
        if tgt.shape != (self._cache.rows, self._width):
            raise ValueError(f"tgt must have the shape {(self._cache.rows, self._width)}, not {tuple(tgt.shape)}")
        return self._cache.step(tgt.detach()).features

    @untraced
    def reorder(self, order: Tensor) -> None:
        """Hypothesis i now continues hypothesis `order[i]`, with its source. Any may be repeated or left out."""
        if order.dim() != 1:
            raise ValueError(f"order must have one dimension, but has the shape {tuple(order.shape)}")
        count = self._cache.rows
        require_indices(order, (order >= 0) & (order < count), f"order must lie in [0, {count})")
        self._cache.reorder(order)
