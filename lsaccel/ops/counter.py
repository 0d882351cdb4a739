"""The counter by which a kernel's blocks share out their tiles."""

from __future__ import annotations

from typing import Any

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import Backend, Call, Out, Tensor

CLEAR_COUNTER = Kernel("common/counter.cu", "clear_counter")


def new_counter(backend: Backend) -> Tensor:
    return backend.run(Call(CLEAR_COUNTER, (1,), 1, [Out((1,), "int32")], _reference))[0]


def _reference(counter: Any) -> None:
    counter[...] = 0
