"""What an op asks of a framework.

An op describes each kernel launch as a `Call` and hands it to a `Backend`, which owns memory and
streams and runs either the kernel or its reference. Row counts may be symbolic (TensorFlow), so ops
apply only `+ - * //` and `Backend.minimum` to them. Widths are always Python integers.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from lsaccel.cuda.kernel import Device, Kernel

Tensor = Any
Size = Any  # an int, or a framework's symbolic scalar

CHUNK = 8  # elements that a thread moves at a time; `Chunk` in common/common.cuh
_C_TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16", "float64": "double"}


class Int(NamedTuple):
    """An `i64` kernel argument."""

    value: Size


class Out(NamedTuple):
    """A tensor that the kernel writes in full. A backend may reuse the dead tensor `into` for it."""

    shape: tuple[Size, ...]
    dtype: str
    into: Tensor | None = None


class InOut(NamedTuple):
    """A tensor that the kernel updates. Only the returned tensor is valid afterwards."""

    tensor: Tensor


class Call(NamedTuple):
    """One launch.

    `args` are in the kernel's order: a tensor (read only), `None` (a null pointer), `Out`, `InOut`,
    `Int`, or a Python float (`float` in the kernel). Tensors reach the kernel dense and aligned to
    16 bytes. `reference` takes the same arguments, with NumPy arrays for tensors (16-bit floats
    widened to float32) and ints for `Int`, and writes its outputs in place. An empty grid runs nothing.

    `boxes` names the matrices that the kernel takes as tensor maps: for each one's place in `args`, a box's rows.
    """

    kernel: Kernel
    grid: tuple[Size, ...]
    block: int
    args: Sequence[Any]
    reference: Callable[..., None]
    shared_memory: int = 0
    boxes: Mapping[int, int] = {}


class Backend(Protocol):
    """A framework, on one device."""

    device: Device

    def run(self, call: Call) -> list[Tensor]:
        """Runs the call and returns its `Out` and `InOut` tensors, in argument order."""

    def shape(self, tensor: Tensor) -> tuple[Size, ...]: ...

    def dtype(self, tensor: Tensor) -> str:
        """The NumPy-style name, such as `float16`, `bfloat16` or `int32`."""

    def minimum(self, a: Size, b: Size) -> Size: ...

    def aside(self, *inputs: Tensor) -> AbstractContextManager[None]:
        """Marks work that only writes parameters' gradients, and that may overlap with what follows it."""

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        bias: Tensor | None = None,
        into: Tensor | None = None,
        accumulate: bool = False,
    ) -> Tensor:
        """`a @ b + bias`, or `into + a @ b` with `accumulate`. The result may reuse `into`."""


@dataclass(eq=False)
class Parameter:
    """A weight and its gradient so far, for one forward and backward pass.

    With `gradient` given, the backward pass writes there: adding if `filled`, else overwriting.
    """

    value: Tensor
    trainable: bool = True
    gradient: Tensor | None = None
    filled: bool = False

    def part(self, rows: slice) -> Parameter:
        """Some rows, with their place in a gradient that is given."""
        gradient = None if self.gradient is None else self.gradient[rows]
        return Parameter(self.value[rows], self.trainable, gradient, self.filled)


def value_of(parameter: Parameter | None) -> Tensor | None:
    return None if parameter is None else parameter.value


class Dropout(NamedTuple):
    """Names one mask: the same seed and site regenerate it, and any other pair is independent."""

    rate: float = 0.0
    seed: Tensor | None = None  # int64 [1], on the device
    site: int = 0

    def args(self) -> tuple[Tensor | None, Int, float]:
        """The `seed, site, rate` arguments of a kernel. A null seed turns dropout off."""
        if not 0.0 <= self.rate <= 1.0:
            raise ValueError(f"dropout probability must be between 0 and 1, but got {self.rate}")
        if self.rate > 0.0 and self.seed is None:
            raise ValueError("dropout needs a seed")
        return (self.seed if self.rate > 0.0 else None, Int(self.site), float(self.rate))

    def moved(self, sites: int) -> Dropout:
        """Another mask from the same seed."""
        return Dropout(self.rate, self.seed, self.site + sites)


NO_DROPOUT = Dropout()


def kernel(file: str, entry: str, dtype: str, **defines: int | str) -> Kernel:
    """The variant of a kernel whose element type `T` is `dtype`."""
    return Kernel(file, entry, (("T", c_type(dtype)), *defines.items()))


def c_type(dtype: str) -> str:
    if dtype not in _C_TYPES:
        raise TypeError(f"expected a float32, float16 or bfloat16 tensor, but got {dtype}")
    return _C_TYPES[dtype]


def wide(dtype: str) -> str:
    """The type of sums and statistics. float64 exists on the CPU path only."""
    return "float64" if dtype == "float64" else "float32"


def ceil_div(size: Size, step: int) -> Size:
    return (size + (step - 1)) // step


def lanes_for(size: int) -> int:
    """The lanes of a warp that share a row of `size` elements: a power of two, with a chunk each if they can."""
    return min(32, 1 << (ceil_div(size, CHUNK) - 1).bit_length())


def expect(backend: Backend, name: str, tensor: Tensor | None, shape: Sequence[Size], dtype: str) -> None:
    """Refuses a tensor that a kernel would misread. Symbolic and `None` sizes are not compared."""
    if tensor is None:
        return
    if backend.dtype(tensor) != dtype:
        raise TypeError(f"{name} must be {dtype}, but is {backend.dtype(tensor)}")
    actual = backend.shape(tensor)
    if len(actual) != len(shape) or any(
        isinstance(have, int) and isinstance(want, int) and have != want
        for have, want in zip(actual, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape {tuple(shape)}, but has {tuple(actual)}")
