"""Which passes, and which of their products, run in FP8.

Scales are chosen afresh for every tensor, so FP8 has no state: it only changes the description that a pass runs.
"""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import torch

from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.model import Model, Side
from lsaccel.errors import UserError
from lsaccel.ops.contract import Parameter
from lsaccel.ops.fp8.cast import FIRST_ARCH, MULTIPLE

NEVER = sys.maxsize
# Microseconds on an H200, forward and backward together. The choice is fixed, not timed, so that a seed repeats a run.
_SAVED = 4.0e-9  # for each row and weight
_CAST_ROW = 1.1e-6  # for each element of a row's input and gradient
_CAST_WEIGHT = 2.2e-6
_FUSED_SHARE = 0.3
_LAUNCHES = 11.0
_FEWEST_ROWS = 1536  # below this a product waits for its weight, not for the tensor cores
_LEAST_WORK = _FEWEST_ROWS * 4096 * 1024  # multiplications. A model with less waits on the host, and FP8 adds launches


@dataclass
class Usage:
    passes: int = 0  # that took up the request, whether or not a product was large enough


_usage = ContextVar[Usage | None]("fp8", default=None)


@contextlib.contextmanager
def enabled(wanted: bool = True) -> Iterator[Usage]:
    """Forward passes that start inside and record gradients use FP8, as do their backward passes."""
    usage = Usage()
    token = _usage.set(usage if wanted else None)
    try:
        yield usage
    finally:
        _usage.reset(token)


def take_request() -> bool:
    """Whether the pass that starts now is to use FP8."""
    usage = _usage.get()
    if usage is None or not torch.is_grad_enabled():
        return False
    usage.passes += 1
    return True


def check_support(device: torch.device, dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise UserError(f"FP8 needs a model that computes in fp16 or bf16, but this one computes in {dtype}.")
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < divmod(FIRST_ARCH, 10):
        raise UserError(
            f"FP8 needs a GPU of compute capability 8.9 or later, such as an L4, an RTX 4090 or an H100, but the "
            f"{torch.cuda.get_device_name(device)} has {capability[0]}.{capability[1]}. Train in 16 bits on this card."
        )


def check_products(model: Model) -> None:
    sides = filter(None, (model.encoder, model.decoder))
    sublayers = [sublayer for side in sides for layer in side.stack.layers for sublayer in layer]
    if sublayers and not any(part and part.allows_fp8 for each in sublayers for part in (each.input, each.output)):
        raise UserError(
            "FP8 would change nothing here: a product with an adapter or a 4-bit weight stays in 16 bits, and every "
            "layer's products are such. Train without FP8."
        )


def least_rows(outputs: int, inputs: int, fused: bool = False) -> int:
    """From how many rows a product and its gradients save more time in FP8 than their casts take, or `NEVER`.

    With `fused`, the kernel that makes the wider of its input and its gradient writes FP8 itself.
    """
    columns = min(outputs, inputs) + max(outputs, inputs) * (_FUSED_SHARE if fused else 1)
    saved = outputs * inputs * _SAVED - columns * _CAST_ROW
    if saved <= 0 or outputs % MULTIPLE or inputs % MULTIPLE:
        return NEVER
    break_even = (_LAUNCHES + outputs * inputs * _CAST_WEIGHT) / saved
    return math.ceil(max(break_even, _LEAST_WORK / (outputs * inputs), _FEWEST_ROWS))


def with_fp8(part: Any, rows: int, fused: bool = False) -> Any:
    """A part of a description, on the same handles, with FP8 in each product that gains by it over `rows` rows."""
    if isinstance(part, Linear):
        if not part.allows_fp8:
            return part
        weight = cast(Parameter, part.weight).value
        check_support(weight.device, weight.dtype)
        return part._replace(fp8=rows >= least_rows(part.outputs, part.inputs, fused))
    if not isinstance(part, (tuple, list)):
        return part
    # A gated activation writes FP8 too, but in small batches that costs as much as a cast.
    members = [with_fp8(member, rows, isinstance(part, FeedForward) and not part.gated) for member in part]
    return type(part)(*members) if hasattr(part, "_fields") else type(part)(members)


def layers_use_fp8(side: Side, rows: int) -> bool:
    """The product that reads a side's output waits for this. Alone it gains little, and would take more memory."""
    sublayers = (with_fp8(sublayer, rows) for layer in side.stack.layers for sublayer in reversed(layer))
    return any(isinstance(part, Linear) and part.fp8 for sublayer in sublayers for part in sublayer)


def side_with_fp8(side: Side, rows: int, output_is_cast: bool = False) -> Side:
    """Leaves out the product for the source's keys and values, which has the other side's rows."""
    layers, output_is_cast = with_fp8(side.stack.layers, rows), output_is_cast and not side.output_dropout
    return side._replace(stack=side.stack._replace(layers=layers, output_is_cast=output_is_cast))
