"""The fused ops as differentiable TensorFlow functions."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lsaccel.ops.contract import Dropout
from lsaccel.ops.cross_entropy import LOSS, Smoothing, cross_entropy_backward, cross_entropy_forward
from lsaccel.ops.dropout import apply_dropout
from lsaccel.ops.layer_norm import Norm, layer_norm_backward, layer_norm_forward
from lsaccel.ops.softmax import softmax_backward, softmax_forward
from lsaccel.tf_ext import checks
from lsaccel.tf_ext.backend import current_backend
from lsaccel.tf_ext.gradients import differentiable, draw_seed, outside_xla, parameter
from lsaccel.tf_ext.padded import as_rows, flat_ids, from_rows

SMOOTHING_RULES = {"all": Smoothing.over_all, "others": Smoothing.over_others}

_NO_TARGET = -(2**40)  # no int32 equals it


@outside_xla()
def layer_norm(x: Any, gamma: Any = None, beta: Any = None, epsilon: float = 1e-6) -> tf.Tensor:
    """Normalises the last dimension, then multiplies by `gamma` and adds `beta`. Both are cast to the type of `x`."""
    backend, x = current_backend(), checks.floats("x", x)
    width, rows = checks.last_dimension("x", x), as_rows(x)
    gamma, beta = (
        None if vector is None else parameter(checks.shaped(name, checks.floats(name, vector), width=width), x.dtype)
        for name, vector in (("gamma", gamma), ("beta", beta))
    )
    norm = Norm(gamma, beta, epsilon)

    def forward() -> Any:
        y, _, statistics = layer_norm_forward(backend, rows, norm)
        return y, lambda d_y: [layer_norm_backward(backend, d_y, rows, statistics, norm)[0]]

    return from_rows(differentiable(forward, [rows], norm), backend.shape(x)[:-1])


@outside_xla()
def dropout(x: Any, rate: float) -> tf.Tensor:
    """Like `tf.nn.dropout`. The backward pass draws the mask again instead of storing it."""
    backend, x = current_backend(), checks.floats("x", x)
    if not checks.rate("rate", rate):
        return x
    mask = Dropout(float(rate), draw_seed())
    return differentiable(
        lambda: (apply_dropout(backend, x, mask), lambda d_y: [apply_dropout(backend, d_y, mask)]), [x]
    )


@outside_xla()
def softmax(x: Any, padding: Any = None, causal: bool = False) -> tf.Tensor:
    """Softmax over the keys of `[batch, ..., queries, keys]`. A row with no key left gives zeros.

    `padding`, `[batch, keys]`, is true or non-zero at keys to leave out. With `causal`, query i sees keys 0 to i.
    """
    backend, x = current_backend(), checks.floats("x", x)
    if padding is not None:
        shape = backend.shape(x) or (None,)
        padding = tf.cast(tf.convert_to_tensor(padding), tf.bool)
        padding = tf.cast(checks.shaped("padding", padding, batch=shape[0], keys=shape[-1]), tf.uint8)

    def forward() -> Any:
        y = softmax_forward(backend, x, padding, causal)
        return y, lambda d_y: [softmax_backward(backend, d_y, y)]

    return differentiable(forward, [x])


@outside_xla()
def cross_entropy(
    labels: Any, logits: Any, label_smoothing: float = 0.0, ignore_class: int | None = None, smooth_over: str = "all"
) -> tf.Tensor:
    """The float32 loss of each integer label under `logits`, `[..., classes]`; zero where it is `ignore_class`.

    `label_smoothing` is shared by `"all"` classes, as in Keras, or by the `"others"`, as in NeurST and fairseq.
    """
    backend, logits = current_backend(), checks.floats("logits", logits)
    classes, rows = checks.last_dimension("logits", logits), as_rows(logits)
    smoothing = smoothing_rule(smooth_over, label_smoothing)(label_smoothing, classes)
    leading = backend.shape(logits)[:-1]
    dimensions = {f"logits.shape[{axis}]": size for axis, size in enumerate(leading)}
    labels = checks.shaped("labels", checks.integers("labels", labels), **dimensions)
    targets = flat_ids("labels", labels, classes, ignore_class)
    ignored = _NO_TARGET if ignore_class is None else int(ignore_class)

    def forward() -> Any:
        results = cross_entropy_forward(backend, rows, targets, smoothing, ignored)
        return results[LOSS], lambda d_loss: [
            cross_entropy_backward(backend, d_loss, rows, targets, results, smoothing, ignored)
        ]

    return from_rows(differentiable(forward, [rows]), leading)


def smoothing_rule(smooth_over: str, label_smoothing: float) -> Any:
    if smooth_over not in SMOOTHING_RULES:
        raise ValueError(f"smooth_over must be 'all' or 'others', but is {smooth_over!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, but is {label_smoothing}")
    return SMOOTHING_RULES[smooth_over]
