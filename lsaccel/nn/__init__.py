"""Fused Transformer modules for PyTorch. The names in `__all__` are public; the other submodules are not."""

from lsaccel.nn import functional
from lsaccel.nn.decoding import DecodingCache
from lsaccel.nn.embedding import Embedding
from lsaccel.nn.linear_attention import GatedLinearAttention
from lsaccel.nn.loss import CrossEntropyLoss
from lsaccel.nn.replay import graphed
from lsaccel.nn.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
    convert,
)

__all__ = [
    "CrossEntropyLoss",
    "DecodingCache",
    "Embedding",
    "GatedLinearAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "convert",
    "functional",
    "graphed",
]
