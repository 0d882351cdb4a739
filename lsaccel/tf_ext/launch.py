"""A `Call` in the form that the custom op takes."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import tensorflow as tf

from lsaccel.ops.contract import Call, InOut, Int, Out, Size
from lsaccel.tf_ext import sizes

GRID_AXES = 3


class Role(str, enum.Enum):
    """The kind of a kernel argument. It must match `Role` in launcher.h."""

    READ = "r"
    NULL = "n"
    OUT = "o"
    IN_OUT = "u"
    VARIABLE = "v"
    INTEGER = "i"
    FLOAT = "f"


class VariableVector:
    """A variable seen as a vector, for a kernel to update in place."""

    def __init__(self, variable: tf.Variable) -> None:
        self.variable = variable
        self.shape = tf.TensorShape([variable.shape.num_elements()])
        self.dtype = variable.dtype

    def read(self) -> tf.Tensor:
        return tf.reshape(self.variable, self.shape)

    def write(self, values: tf.Tensor) -> None:
        self.variable.assign(tf.reshape(values, self.variable.shape), read_value=False)


def _role(arg: Any) -> Role:
    if isinstance(arg, InOut):
        return Role.VARIABLE if isinstance(arg.tensor, VariableVector) else Role.IN_OUT
    return {type(None): Role.NULL, Out: Role.OUT, Int: Role.INTEGER, float: Role.FLOAT}.get(type(arg), Role.READ)


class Output(NamedTuple):
    shape: tuple[Size, ...]
    dtype: tf.DType


class Launch:
    """A call's arguments, sorted by kind. Each list keeps the order of the arguments."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.signature = "".join(_role(arg).value for arg in call.args)
        self.floats: list[float] = self._args(Role.FLOAT)
        self.variables: list[VariableVector] = [arg.tensor for arg in self._args(Role.VARIABLE)]
        self.inputs: list[tf.Tensor] = [
            tf.convert_to_tensor(arg.tensor if isinstance(arg, InOut) else arg)
            for arg in self._args(Role.READ, Role.IN_OUT)
        ]
        self.outputs = [
            Output(tuple(arg.shape), tf.as_dtype(arg.dtype))
            if isinstance(arg, Out)
            else Output(sizes.shape_of(arg.tensor), arg.tensor.dtype)
            for arg in self._args(Role.OUT, Role.IN_OUT)
        ]
        numbers: list[Size] = [*call.grid, *[1] * (GRID_AXES - len(call.grid))]
        numbers += [arg.value for arg in self._args(Role.INTEGER)]
        for arg in self._args(Role.OUT):
            numbers += [len(arg.shape), *arg.shape]
        self.program = sizes.compile_sizes(numbers)

    def _args(self, *roles: Role) -> list[Any]:
        return [arg for arg, role in zip(self.call.args, self.signature, strict=True) if role in roles]
