"""The three products of `y = x @ weight.T + bias`, with factors in FP8. Results are in the weight's 16-bit type."""

from __future__ import annotations

from typing import Protocol, cast

from lsaccel.ops.contract import Backend, Parameter, Tensor
from lsaccel.ops.fp8.cast import Factors, Scaled


class Fp8Backend(Backend, Protocol):
    def fp8_matmul(
        self,
        a: Scaled,
        b: Scaled,
        dtype: str,
        *,
        gradient: bool,
        bias: Tensor | None = None,
        into: Tensor | None = None,
        accumulate: bool = False,
    ) -> Tensor:
        """As `matmul` of `a` and the transpose of `b`. Both are E4M3, except that a `gradient` `a` is E5M2."""


def fp8_matmul_forward(backend: Backend, x: Factors, dtype: str, bias: Tensor | None, into: Tensor | None) -> Tensor:
    return cast(Fp8Backend, backend).fp8_matmul(x.by_rows, x.weight, dtype, gradient=False, bias=bias, into=into)


def fp8_input_gradient(backend: Backend, d_y: Factors, dtype: str, into: Tensor | None, accumulate: bool) -> Tensor:
    """The gradient of `x`, plus `into` with `accumulate`."""
    multiply = cast(Fp8Backend, backend).fp8_matmul
    return multiply(d_y.by_rows, d_y.weight, dtype, gradient=True, into=into, accumulate=accumulate)


def add_fp8_weight_gradient(backend: Backend, x_by_columns: Scaled, d_y: Factors, weight: Parameter) -> None:
    multiply, dtype = cast(Fp8Backend, backend).fp8_matmul, backend.dtype(weight.value)
    if weight.trainable:
        # Not aside: a product this large fills the card, and would only keep its factors alive for longer.
        weight.gradient = multiply(
            d_y.by_columns, x_by_columns, dtype, gradient=True, into=weight.gradient, accumulate=weight.filled
        )
        weight.filled = True
