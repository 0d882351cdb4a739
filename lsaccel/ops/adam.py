"""Adam over flat buffers, with unscaling, clipping and the 16-bit copy of the weights in one pass.

`adam_coefficients` decides on the device what each parameter's update is, and `adam_update` applies
it. Neither takes a changing value from the host, so both can be replayed from a CUDA graph.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from lsaccel.ops.contract import Backend, Call, InOut, Int, Out, Tensor, ceil_div, expect, kernel, wide
from lsaccel.ops.flat_tiles import TILE, count_tiles, list_tiles
from lsaccel.ops.rounding import rounded

_THREADS = 256
_QUADS = 1  # runs of four elements that a thread has in flight


class Settings(NamedTuple):
    """One parameter group's row of the `settings` tensor."""

    learning_rate: Any
    beta1: Any
    beta2: Any
    epsilon: Any = 0.0  # added to sqrt(v) before the bias correction, as in fairseq and Keras
    corrected_epsilon: Any = 0.0  # added after it, as in torch
    l2: Any = 0.0  # this multiple of the weight joins the gradient, as in torch's Adam
    weight_decay: Any = 0.0  # decoupled, and scaled by the learning rate, as in AdamW
    gradient_scale: Any = 1.0  # multiplies the gradients, and their norm, before clipping
    max_norm: Any = 0.0  # 0 turns clipping off
    clip_epsilon: Any = 0.0  # clipping multiplies by min(1, max_norm / (norm + clip_epsilon))


class Coefficients(NamedTuple):
    """One parameter's row of what `adam_coefficients` returns. The other update rules read the first two."""

    active: float
    scale: float
    l2: float
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    epsilon: float
    step_size: float
    decay: float


class Moments(NamedTuple):
    """The fp32 vectors that Adam updates. `largest` is AMSGrad's running maximum of `second`."""

    weights: Tensor
    first: Tensor
    second: Tensor
    largest: Tensor | None = None


def adam_coefficients(
    backend: Backend,
    settings: Tensor,
    steps: Tensor,
    *,
    groups: Tensor | None = None,
    norm: Tensor | None = None,
    loss_scale: Tensor | None = None,
    skip: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the coefficients of this update, and `steps` with it counted.

    `settings` is float64 `[groups, len(Settings)]` and `steps` int64 `[slots]`. `groups` (int32 `[slots]`,
    all zero by default) gives each slot's row of `settings`; a negative entry leaves the slot out.
    `norm` comes from `gradient_norm`, and clipping needs it. `loss_scale` (float32 `[1]`) divides the gradients.
    If `skip` (float32 `[1]`) is not zero, or the unscaled norm is not finite, every slot is left out.
    """
    expect(backend, "settings", settings, (None, len(Settings._fields)), "float64")
    expect(backend, "steps", steps, (None,), "int64")
    (slots,) = backend.shape(steps)
    expect(backend, "groups", groups, (slots,), "int32")
    expect(backend, "norm", norm, (1,), "float64")
    expect(backend, "loss_scale", loss_scale, (1,), "float32")
    expect(backend, "skip", skip, (1,), "float32")
    entry = kernel("optim/adam.cu", "adam_coefficients", "float32", **_defines(amsgrad=False, follow_copy=False))
    result = Out((slots, len(Coefficients._fields)), "float64")
    args = (settings, groups, norm, loss_scale, skip, Int(slots), InOut(steps), result)
    steps, coefficients = backend.run(Call(entry, (ceil_div(slots, _THREADS),), _THREADS, args, _adam_coefficients))
    return coefficients, steps


def adam_update(
    backend: Backend,
    coefficients: Tensor,
    gradients: Tensor,
    moments: Moments,
    copy: Tensor | None = None,
    *,
    tiles: Tensor | None = None,
    follow_copy: bool = False,
) -> tuple[Moments, Tensor | None]:
    """Updates `moments` and `copy`, the model's weights when they and the `gradients` have 16 bits.

    Without `tiles`, all the vectors are one parameter, in slot 0. With them, the gradients and the model's
    own weights are indexed by the tiles' ranges, and the rest is packed as `cut_into_tiles` says.
    With `follow_copy`, an element of `copy` that someone has changed replaces its fp32 weight.
    """
    dtype = backend.dtype(gradients)
    expect(backend, "gradients", gradients, (None,), dtype)
    expect(backend, "coefficients", coefficients, (None, len(Coefficients._fields)), "float64")
    if (copy is None) != (dtype == wide(dtype)):
        raise ValueError(f"16-bit gradients, and no others, need a copy of the weights; these are {dtype}")
    (size,) = backend.shape(gradients)
    state_shape = (size,) if tiles is None else backend.shape(moments.first)
    expect(backend, "copy", copy, (size,), dtype)
    expect(backend, "weights", moments.weights, (size,) if copy is None else state_shape, wide(dtype))
    for name in ("first", "second", "largest"):
        expect(backend, name, getattr(moments, name), state_shape, wide(dtype))

    follow_copy = follow_copy and copy is not None
    entry = kernel("optim/adam.cu", "adam_update", dtype, **_defines(moments.largest is not None, follow_copy))
    blocks = count_tiles(backend, tiles, size) * (TILE // (_THREADS * 4 * _QUADS))
    updated = [None if tensor is None else InOut(tensor) for tensor in (*moments, copy)]
    reference = functools.partial(_adam_update, followed_dtype=dtype if follow_copy else None)
    args = (coefficients, gradients, tiles, Int(size), *updated)
    results = iter(backend.run(Call(entry, (blocks,), _THREADS, args, reference)))
    *vectors, copy = (None if tensor is None else next(results) for tensor in updated)
    return Moments(*vectors), copy


def _defines(amsgrad: bool, follow_copy: bool) -> dict[str, int]:
    return {"TILE": TILE, "THREADS": _THREADS, "QUADS": _QUADS, "AMSGRAD": +amsgrad, "FOLLOW_COPY": +follow_copy}


def _adam_coefficients(
    settings: np.ndarray,
    groups: np.ndarray | None,
    norm: np.ndarray | None,
    loss_scale: np.ndarray | None,
    skip: np.ndarray | None,
    slots: int,
    steps: np.ndarray,
    coefficients: np.ndarray,
) -> None:
    coefficients[:] = 0.0
    if skip is not None and skip[0] != 0:
        return
    for group, row in enumerate(settings):
        s = Settings(*row)
        with np.errstate(all="ignore"):
            scale = s.gradient_scale if loss_scale is None else s.gradient_scale / float(loss_scale[0])
            if norm is not None:
                unscaled = norm[0] * abs(scale)
                if not math.isfinite(np.float32(unscaled)):
                    continue
                if 0.0 < s.max_norm < unscaled + s.clip_epsilon:
                    scale *= s.max_norm / (unscaled + s.clip_epsilon)
        members = (np.zeros(slots) if groups is None else groups) == group
        steps[members] += 1
        correction1, correction2 = 1.0 - s.beta1 ** steps[members], np.sqrt(1.0 - s.beta2 ** steps[members])
        columns = np.broadcast_arrays(
            *(1.0, scale, s.l2, s.beta1, 1.0 - s.beta1, s.beta2, 1.0 - s.beta2),
            s.epsilon + s.corrected_epsilon * correction2,
            s.learning_rate * correction2 / correction1,
            s.learning_rate * s.weight_decay,
        )
        coefficients[members] = np.stack(columns, axis=1)


def _adam_update(
    coefficients: np.ndarray,
    gradients: np.ndarray,
    tiles: np.ndarray | None,
    size: int,
    weights: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    largest: np.ndarray | None,
    copy: np.ndarray | None,
    followed_dtype: str | None = None,
) -> None:
    rows = [Coefficients(*row) for row in coefficients.tolist()]
    with np.errstate(all="ignore"):
        for start, end, slot, shift in list_tiles(tiles, size):  # a tile at a time stays in the cache
            c = rows[slot]
            if not c.active:
                continue
            own, state = slice(start, end), slice(start + shift, end + shift)
            w, m, v = weights[own if copy is None else state], first[state], second[state]
            if copy is not None and followed_dtype is not None:
                np.copyto(w, copy[own], where=rounded(w, followed_dtype) != copy[own])
            g = c.scale * gradients[own]
            if c.l2:
                g += c.l2 * w
            m *= c.beta1
            m += c.gain1 * g
            v *= c.beta2
            v += c.gain2 * g * g
            if largest is not None:
                v = np.maximum(largest[state], v, out=largest[state])
            if c.decay:
                w -= c.decay * w
            w -= c.step_size * (m / (np.sqrt(v) + c.epsilon))
            if copy is not None:
                copy[own] = w
