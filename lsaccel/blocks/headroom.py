"""Keeps a residual stream in fp16 although its values pass 65,504, as T5's do.

Under pre-norm only norms read the stream, and a norm gives the same output for any multiple of its input. So the stream
is stored divided by a power of two, which changes no rounding. Whatever adds to it divides its result before it rounds
that to 16 bits. Gradients are those of the stream's true values, so a loss scale means what it did.
"""

from __future__ import annotations

from typing import Any

from lsaccel.blocks.model import Side

# Room for 128 branches that are each as large as fp16 allows. Values from 2**-7 up keep all their bits.
_BITS = 7


def with_headroom(side: Side) -> Side:
    """For a side that is run in pieces, the features that pass between them are divided too."""
    embedding, stack = side.embedding, side.stack
    if not stack.pre_norm or (embedding and (embedding.positions or embedding.norm)):
        raise ValueError("headroom needs a pre-norm side that starts from a plain look-up")
    layers = [[_joining(sublayer) for sublayer in layer] for layer in stack.layers]
    stack = stack._replace(layers=layers, final_norm=stack.final_norm and stack.final_norm._replace(headroom=_BITS))
    return side._replace(embedding=embedding and embedding._replace(headroom=_BITS), stack=stack)


def _joining(sublayer: Any) -> Any:
    return sublayer._replace(
        output=sublayer.output._replace(headroom=_BITS), norm=sublayer.norm._replace(headroom=_BITS)
    )
