"""Refuses arguments that a kernel would misread."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from lsaccel.ops.contract import Size
from lsaccel.tf_ext import sizes


def floats(name: str, values: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(values)
    if tensor.dtype not in (tf.float32, tf.float16, tf.bfloat16, tf.float64):
        raise TypeError(f"{name} must be float32, float16 or bfloat16, but is {tensor.dtype.name}: use tf.cast")
    return tensor


def integers(name: str, values: Any) -> tf.Tensor:
    tensor = tf.convert_to_tensor(values)
    if not tensor.dtype.is_integer:
        raise TypeError(f"{name} must be int32 or int64, but is {tensor.dtype.name}: use tf.cast")
    return tensor


def shaped(name: str, tensor: tf.Tensor, **dimensions: Size | None) -> tf.Tensor:
    """The tensor, which must have these dimensions, in order; `None` admits any size.

    Sizes that a graph learns only when it runs are compared then, on the host.
    """
    wanted = [None if size is None else sizes.static([size])[0] for size in dimensions.values()]
    labels = [label if size is None else f"{label}={size}" for label, size in zip(dimensions, wanted, strict=True)]
    rule = f"{name} must have shape [{', '.join(labels)}]"
    if not tensor.shape.is_compatible_with(wanted):
        raise ValueError(f"{rule}, but has {tensor.shape.as_list()}")
    if tensor.shape.rank is None:
        tensor = tf.ensure_shape(tensor, [None] * len(wanted))
    assertions = []
    for have, (label, want) in zip(sizes.shape_of(tensor), dimensions.items(), strict=True):
        if want is not None and None in sizes.static([have, want]):
            have, want = sizes.as_operand(have), sizes.as_operand(want)
            assertions.append(
                tf.debugging.Assert(tf.equal(have, want), [f"{rule}: {label} should be", want, "not", have])
            )
    if not assertions:
        return tensor
    with tf.control_dependencies(assertions):
        tensor = tf.identity(tensor)
    tensor.set_shape(wanted)
    return tensor


def last_dimension(name: str, tensor: tf.Tensor) -> int:
    """Kernels are compiled for a width, so it cannot wait until the graph runs."""
    if not tensor.shape.rank or not tensor.shape[-1]:
        raise ValueError(
            f"the last dimension of {name} must be known and not empty, but its shape is {tensor.shape}: "
            "give it with tf.ensure_shape"
        )
    return tensor.shape[-1]


def rate(name: str, value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and less than 1, but is {value}")
    return float(value)


def positive(name: str, value: int) -> int:
    if int(value) != value or value < 1:
        raise ValueError(f"{name} must be a positive integer, but is {value}")
    return int(value)


def in_vocabulary(name: str, ids: tf.Tensor, count: int, ignored: int | None = None) -> tf.Tensor:
    allowed = (ids >= 0) & (ids < count)
    if ignored is not None:
        allowed |= tf.equal(ids, ignored)
    message = [f"{name} must be between 0 and {count - 1}, but include", tf.boolean_mask(ids, ~allowed)]
    with tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(allowed), message)]):
        return tf.identity(ids)
