"""How every family describes the modules that hold its matrices, so that each gets adapters and 4-bit weights."""

from __future__ import annotations

from typing import Any

from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.linear import Linear
from lsaccel.engine.params import weights
from lsaccel.engine.params.weights import Bind


def linear(bind: Bind, *modules: Any) -> Linear:
    """Linear modules over one input, as one product."""
    return weights.linear(bind, *modules)


def embedding(bind: Bind, words: Any) -> Embedding:
    """The look-up that the module `words` does. A family adds its positions, norm and dropout with `_replace`."""
    padding_index = -1 if words.padding_idx is None else words.padding_idx
    return Embedding(bind(words.weight), scale=getattr(words, "embed_scale", 1.0), padding_index=padding_index)
