"""Token embeddings with scale, positions and dropout in one kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from lsaccel.blocks import embedding as block
from lsaccel.engine.params.weights import Bind
from lsaccel.engine.run.parts import run_embedding
from lsaccel.nn.masks import require_indices
from lsaccel.nn.tracing import untraced
from lsaccel.nn.unpickling import SeparatesStorage


class Embedding(SeparatesStorage):
    """`dropout(scale * weight[ids] + positions)`, for ids of shape `[..., length]`.

    With the defaults it is `torch.nn.Embedding`. `positions` is `"sinusoidal"` (sines, then cosines) or
    `"learned"`. They count only tokens that are not `padding_idx`, so either side may be padded.
    """

    position_table: torch.Tensor | None
    _lacks_sinusoids = False  # the table was last seen on the meta device, and no state_dict holds it

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        scale: float = 1.0,
        positions: str | None = None,
        max_length: int = 1024,
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if positions not in (None, "sinusoidal", "learned"):
            raise ValueError(f"positions must be None, 'sinusoidal' or 'learned', but is {positions!r}")
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, but is {dropout}")
        table = nn.Embedding(num_embeddings, embedding_dim, padding_idx, device=device, dtype=dtype)
        self.weight, self.padding_idx = table.weight, table.padding_idx
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.scale, self.dropout = scale, dropout
        if positions == "learned":
            self.position_table = nn.Embedding(max_length, embedding_dim, device=device, dtype=dtype).weight
        else:
            empty = None if positions is None else self.weight.detach().new_empty(max_length, embedding_dim)
            self.register_buffer("position_table", empty, persistent=False)
            self._fill_sinusoids()

    @untraced
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self._lacks_sinusoids:
            self._fill_sinusoids()
        count = self.num_embeddings
        require_indices(input, (input >= 0) & (input < count), f"token ids must lie in [0, {count})")
        positions = None
        if self.position_table is not None:
            if input.shape[-1] > len(self.position_table):
                raise ValueError(
                    f"the input has length {input.shape[-1]}, but max_length is {len(self.position_table)}"
                )
            real = input != (-1 if self.padding_idx is None else self.padding_idx)
            positions = (real.cumsum(-1) - 1).clamp_(min=0).flatten()
        rows = run_embedding(self._describe, input.flatten(), positions, training=self.training)
        return rows.view(*input.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, padding_idx={self.padding_idx}, dropout={self.dropout}"

    def _apply(self, *args: Any, **kwargs: Any) -> Embedding:
        table = self.position_table
        super()._apply(*args, **kwargs)
        if self.position_table is not table:  # `to_empty` leaves junk in it, and `.half()` rounds it for good
            self._fill_sinusoids()
        return self

    @torch.inference_mode(False)
    def _fill_sinusoids(self) -> None:
        if self.position_table is not None and "position_table" in dict(self.named_buffers(recurse=False)):
            self.position_table = _sinusoids(*self.position_table.shape).to(self.weight.device, self.weight.dtype)
            self._lacks_sinusoids = self.weight.is_meta

    def _describe(self, bind: Bind) -> block.Embedding:
        padding_index = -1 if self.padding_idx is None else self.padding_idx
        return block.Embedding(
            bind(self.weight), bind(self.position_table), self.scale, padding_index, None, self.dropout
        )


def _sinusoids(length: int, width: int) -> torch.Tensor:
    frequencies = 10000.0 ** (-torch.arange(0, width, 2, dtype=torch.float64, device="cpu") / width)
    angles = torch.arange(length, dtype=torch.float64, device="cpu")[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)[:, :width].contiguous()
