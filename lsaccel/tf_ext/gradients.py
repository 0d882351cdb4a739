"""Hands a block's own backward pass to TensorFlow."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from lsaccel.ops.contract import Parameter


@contextlib.contextmanager
def outside_xla() -> Iterator[None]:
    """Keeps XLA's automatic clusters away from the ops between our kernels.

    A cluster leaves its results on the GPU, so a launch would have to wait for any size that came from one.
    """
    with contextlib.nullcontext() if tf.executing_eagerly() else tf.xla.experimental.jit_scope(compile_ops=False):
        yield


def parameter(weight: Any, dtype: Any) -> Parameter:
    """A variable or tensor in the type of the computation. TensorFlow differentiates the cast."""
    return Parameter(tf.cast(tf.convert_to_tensor(weight), dtype))


def parameters_of(block: Any) -> list[Parameter]:
    """The distinct trainable parameters in a block, or in any nest of blocks."""

    def walk(node: Any) -> Iterator[Parameter]:
        if isinstance(node, Parameter):
            yield node
        elif isinstance(node, tuple | list):
            for child in node:
                yield from walk(child)
        elif dataclasses.is_dataclass(node):
            yield from walk(list(vars(node).values()))

    return [found for found in dict.fromkeys(walk(block)) if found.trainable]


def differentiable(
    forward: Callable[[], tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]],
    inputs: list[tf.Tensor],
    block: Any = (),
) -> tf.Tensor:
    """The output of `forward`, as a function of `inputs` and of the parameters in `block`.

    `forward` also returns its backward pass, which gives the gradients of `inputs` and fills in the parameters'.
    """
    parameters = parameters_of(block)

    @tf.custom_gradient
    def function(*_: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        output, backward = forward()

        def gradient(d_output: tf.Tensor) -> list[tf.Tensor]:
            # Start from no gradient: a persistent tape may run this twice, and other calls may share a parameter.
            for each in parameters:
                each.gradient, each.filled = None, False
            d_output = tf.convert_to_tensor(d_output)
            d_output.set_shape(output.shape)
            with outside_xla():
                d_inputs = backward(d_output)
            return [*d_inputs, *(each.gradient for each in parameters)]

        return output, gradient

    return function(*inputs, *(each.value for each in parameters))


def draw_seed() -> tf.Tensor:
    """A dropout seed from TensorFlow's generator. It is drawn as a float, since an integer draw waits for the GPU."""
    return tf.bitcast(tf.random.uniform([1], dtype=tf.float64), tf.int64)
