"""Sizes that are unknown while a graph is traced.

Arithmetic on them is recorded as a postfix program, which the op runs on the host in 64 bits. As TensorFlow ops the
same arithmetic would overflow in int32, and in int64 it would run on the GPU and stall every launch.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from lsaccel.ops.contract import Size

_LITERAL_LIMIT = 2**30


class Step(enum.IntEnum):
    """An instruction of the program. It must match `Step` in launcher.h."""

    LITERAL = 0
    DIMENSION = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    FLOOR_DIVIDE = 5
    MINIMUM = 6


_ARITHMETIC: dict[int, Callable[[Any, Any], Any]] = {
    Step.ADD: operator.add,
    Step.SUBTRACT: operator.sub,
    Step.MULTIPLY: operator.mul,
    Step.FLOOR_DIVIDE: operator.floordiv,
    Step.MINIMUM: lambda a, b: tf.minimum(a, b) if tf.is_tensor(a) or tf.is_tensor(b) else min(a, b),
}


def _operator(step: Step, reflected: bool = False) -> Callable[[Symbol, Size], Symbol]:
    return lambda self, other: Symbol(step, other, self) if reflected else Symbol(step, self, other)


class Symbol:
    """`step` applied to two sizes, or for `DIMENSION` element `right` of the shape vector `left`."""

    def __init__(self, step: Step, left: Any, right: Any) -> None:
        self.step, self.left, self.right = step, left, right

    __add__, __radd__ = _operator(Step.ADD), _operator(Step.ADD, reflected=True)
    __sub__, __rsub__ = _operator(Step.SUBTRACT), _operator(Step.SUBTRACT, reflected=True)
    __mul__, __rmul__ = _operator(Step.MULTIPLY), _operator(Step.MULTIPLY, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(Step.FLOOR_DIVIDE), _operator(Step.FLOOR_DIVIDE, reflected=True)

    def __bool__(self) -> bool:
        raise TypeError("this size is known only when the graph runs, so Python cannot branch on it")

    def __repr__(self) -> str:
        return "None"  # as TensorFlow prints an unknown dimension


def minimum(a: Size, b: Size) -> Size:
    return Symbol(Step.MINIMUM, a, b) if isinstance(a, Symbol) or isinstance(b, Symbol) else min(a, b)


def remember_shape(tensor: tf.Tensor, shape: tuple[Size, ...]) -> None:
    """Keeps the shape for `shape_of`. Asked for an int32 tensor's shape, TensorFlow copies it all from the GPU."""
    tensor.set_shape(static(shape))
    if not tensor.shape.is_fully_defined():
        tensor._lsaccel_shape = shape


def shape_of(tensor: tf.Tensor) -> tuple[Size, ...]:
    if tensor.shape.rank is None:
        raise ValueError("the fused ops need tensors of known rank: give one with tf.ensure_shape")
    if tensor.shape.is_fully_defined():
        return tuple(tensor.shape)
    if hasattr(tensor, "_lsaccel_shape"):
        return tensor._lsaccel_shape
    vector = tf.shape(tensor, out_type=tf.int32)
    return tuple(
        Symbol(Step.DIMENSION, vector, axis) if size is None else size for axis, size in enumerate(tensor.shape)
    )


def static(shape: Iterable[Size]) -> list[int | None]:
    return [None if isinstance(size, Symbol) else int(size) for size in shape]


def as_operand(size: Size) -> Any:
    """The size as an int or an int32 scalar, for TensorFlow's own ops."""
    if not isinstance(size, Symbol):
        return size
    if size.step is Step.DIMENSION:
        return size.left[size.right]
    return _ARITHMETIC[size.step](as_operand(size.left), as_operand(size.right))


class Program(NamedTuple):
    """(step, operand) pairs, and the shape vectors whose concatenation `DIMENSION` indexes."""

    code: list[int]
    shapes: list[tf.Tensor]


def compile_sizes(sizes: Iterable[Size]) -> Program:
    """A program that leaves `sizes` on its stack."""
    program = Program([], [])
    offsets: dict[int, int] = {}

    def emit(size: Size) -> None:
        if not isinstance(size, Symbol):
            if abs(size) <= _LITERAL_LIMIT:
                program.code.extend((Step.LITERAL, int(size)))
            else:
                high, low = divmod(int(size), _LITERAL_LIMIT)
                emit(Symbol(Step.MULTIPLY, high, _LITERAL_LIMIT) + low)
        elif size.step is Step.DIMENSION:
            if id(size.left) not in offsets:
                offsets[id(size.left)] = sum(shape.shape[0] for shape in program.shapes)
                program.shapes.append(size.left)
            program.code.extend((Step.DIMENSION, offsets[id(size.left)] + size.right))
        else:
            emit(size.left)
            emit(size.right)
            program.code.extend((size.step, 0))

    for size in sizes:
        emit(size)
    return program


def evaluate(code: Sequence[int], dimensions: Sequence[int]) -> list[int]:
    """What `evaluate` in launcher.h computes, for the CPU path."""
    stack: list[int] = []
    for step, operand in zip(code[::2], code[1::2], strict=True):
        if step in (Step.LITERAL, Step.DIMENSION):
            stack.append(operand if step == Step.LITERAL else int(dimensions[operand]))
        else:
            right = stack.pop()
            stack.append(_ARITHMETIC[step](stack.pop(), right))
    return stack
