"""A matrix product with a bias, and its gradients. Only this block knows a product's precision, storage and adapters.

A product in FP8 may be given its input, or its output's gradient, as a `Source` or as the `Factors` that a kernel has
written. The methods that take a neighbouring product choose the kernel between the two.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol, cast

from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.adapters.four_bit import Quantised
from lsaccel.ops.contract import NO_DROPOUT, Backend, Dropout, Parameter, Tensor, value_of
from lsaccel.ops.fp8.activation import cast_activation, cast_activation_gradient
from lsaccel.ops.fp8.cast import Factors, Scaled, Source, cast_gradient, cast_input, cast_weight, cast_with_next_weight
from lsaccel.ops.fp8.gated_activation import cast_gated, cast_gated_gradient
from lsaccel.ops.fp8.matmul import add_fp8_weight_gradient, fp8_input_gradient, fp8_matmul_forward
from lsaccel.ops.fp8.relu_product import fp8_product_with_relu, fp8_product_with_relu_gradient
from lsaccel.ops.matmul import add_bias_gradient, add_weight_gradient
from lsaccel.ops.product.relu import gains_by_fusing, product_with_relu, product_with_relu_gradient

_SITES_PER_ADAPTER = 1 << 48  # far above those of layers and sides, and of the adapters that one `LowRank` stacks


class Adapter(Protocol):
    """A term that is added to a product's output. Each kind is a `NamedTuple`, so that its parameters can be found."""

    def forward(self, backend: Backend, x: Tensor, y: Tensor, masks: Dropout, scale: float) -> tuple[Tensor, Tensor]:
        """Returns `y` plus `scale` times the term, and what `backward` needs. `masks` has a seed and a site to use."""

    def backward(
        self, backend: Backend, x: Tensor, saved: Tensor, d_y: Tensor, d_x: Tensor | None, masks: Dropout
    ) -> Tensor | None:
        """Returns `d_x`, if there is one, with the term's share, and adds to the gradients of its parameters."""

    def part(self, columns: slice) -> Adapter:
        """The adapter of some of the product's outputs."""


class _ScalingBackend(Backend, Protocol):
    def scaled_product(self, x: Tensor, weight: Tensor, scale: float) -> Tensor:
        """`scale * x @ weight.T`, scaled before it is rounded."""


class Activation(NamedTuple):
    """What lies between two products, after the first one's bias."""

    name: str
    dropout: Dropout
    gated: bool  # the second half of the first product's outputs multiplies the activated first half


class Linear(NamedTuple):
    weight: Parameter | Quantised  # [outputs, inputs], or [inputs, outputs] with `inputs_first`
    bias: Parameter | None = None
    inputs_first: bool = False
    fp8: bool = False
    adapters: tuple[Adapter, ...] = ()
    headroom: int = 0  # the output is stored divided by two to this power; see `blocks.headroom`

    @property
    def outputs(self) -> int:
        return self._shape[self.inputs_first]

    @property
    def inputs(self) -> int:
        return self._shape[not self.inputs_first]

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.weight.shape if isinstance(self.weight, Quantised) else self.weight.value.shape

    @property
    def allows_fp8(self) -> bool:
        """Adapters read the input in 16 bits, which in FP8 is never written."""
        return isinstance(self.weight, Parameter) and not (self.inputs_first or self.adapters or self.headroom)

    def dtype(self, backend: Backend) -> str:
        return self.weight.dtype if isinstance(self.weight, Quantised) else backend.dtype(self.weight.value)

    def matrix(self, backend: Backend) -> Parameter:
        """The weight in the pass's type. One in 4 bits is unpacked into scratch memory at each call."""
        if isinstance(self.weight, Quantised):
            return Parameter(self.weight.unpack(backend), trainable=False)
        return self.weight

    def without_bias(self) -> Linear:
        """For a product whose bias, and its gradient, the next kernel takes over."""
        return self if self.bias is None else self._replace(bias=None)

    def part(self, columns: slice) -> Linear:
        """The product that makes some of the outputs. It writes its part of the gradients that are given."""
        assert isinstance(self.weight, Parameter) and not self.inputs_first
        adapters = tuple(adapter.part(columns) for adapter in self.adapters)
        bias = self.bias and self.bias.part(columns)
        return self._replace(weight=self.weight.part(columns), bias=bias, adapters=adapters)

    def forward(self, backend: Backend, x: Tensor, into: Tensor | None = None) -> Tensor:
        return self.forward_saving(backend, x, into)[0]

    def forward_saving(
        self, backend: Backend, x: Tensor, into: Tensor | None = None, masks: Dropout = NO_DROPOUT
    ) -> tuple[Tensor, Tensor]:
        """Also returns what `backward` needs of `x`. Adapters draw their dropout from the seed and site of `masks`."""
        weight, bias = self.matrix(backend).value, value_of(self.bias)
        if self.fp8:
            factors = x if isinstance(x, Factors) else cast_input(backend, x, weight)
            return fp8_matmul_forward(backend, factors, self.dtype(backend), bias, into), self._kept(factors.by_columns)
        scale = 2.0**-self.headroom
        if self.headroom:
            assert bias is None and into is None and not self.inputs_first, "only a branch's last product has headroom"
            y = cast(_ScalingBackend, backend).scaled_product(x, weight, scale)
        else:
            y = backend.matmul(x, weight, transpose_b=not self.inputs_first, bias=bias, into=into)
        if not self.adapters:
            return y, self._kept(x)
        saved = [x]
        for number, adapter in enumerate(self.adapters, 1):
            y, own = adapter.forward(backend, x, y, masks.moved(number * _SITES_PER_ADAPTER), scale)
            saved.append(own)
        return y, saved

    def backward(
        self,
        backend: Backend,
        saved: Tensor,
        d_y: Tensor,
        into: Tensor | None = None,
        accumulate: bool = False,
        masks: Dropout = NO_DROPOUT,
        to_input: bool = True,
    ) -> Tensor:
        """Adds to the parameters' gradients. With `to_input` it returns that of `x`, plus `into` with `accumulate`.

        Without adapters, `x` itself will do for `saved`.
        """
        if self.fp8:
            return self._backward_in_fp8(backend, saved, d_y, into, accumulate, to_input)
        x, *kept = saved if self.adapters else [saved]
        add_bias_gradient(backend, x, d_y, self.bias)
        if isinstance(self.weight, Parameter):
            add_weight_gradient(backend, *((d_y, x) if self.inputs_first else (x, d_y)), self.weight)
        d_x = None
        if to_input:
            weight = self.matrix(backend).value
            d_x = backend.matmul(d_y, weight, transpose_b=self.inputs_first, into=into, accumulate=accumulate)
        for number, (adapter, own) in enumerate(zip(self.adapters, kept, strict=True), 1):
            d_x = adapter.backward(backend, x, own, d_y, d_x, masks.moved(number * _SITES_PER_ADAPTER))
        return d_x

    def _backward_in_fp8(
        self, backend: Backend, x: Tensor, d_y: Tensor, into: Tensor | None, accumulate: bool, to_input: bool
    ) -> Tensor:
        weight = self.matrix(backend)
        if weight.trainable and not isinstance(x, Scaled):
            x = cast_input(backend, x, weight.value).by_columns
        if not isinstance(d_y, Factors):
            d_y = cast_gradient(backend, d_y, weight.value, self.bias)
        add_fp8_weight_gradient(backend, x, d_y, weight)
        return fp8_input_gradient(backend, d_y, self.dtype(backend), into, accumulate) if to_input else None

    def _kept(self, x: Tensor) -> Tensor | None:
        """Only the weight's gradient needs the input."""
        return x if isinstance(self.weight, Parameter) and self.weight.trainable else None

    # With an activation and a second product after this one

    def forward_activated(
        self, backend: Backend, x: Tensor, activation: Activation, following: Linear
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the input of `following`, what `backward` needs, and what the activation's gradient needs."""
        name, dropout, gated = activation
        if not self._fuses(backend, x, activation, following):
            y, saved = self.without_bias().forward_saving(backend, x, masks=dropout)
            if self.fp8 and following.fp8:
                write, weight = cast_gated if gated else cast_activation, following.matrix(backend).value
                hidden, kept = write(backend, y, self.bias, name, dropout, weight)
            else:
                hidden, kept = activation_forward(backend, y, self.bias, name, dropout, gated)
        elif self.fp8:
            factors, weight = self.cast_ahead(backend, x, following, gradient=False)
            hidden, kept = fp8_product_with_relu(backend, factors, self.dtype(backend), self.bias, dropout, weight)
            saved = self._kept(factors.by_columns)
        else:
            hidden, kept = product_with_relu(backend, x, self.matrix(backend).value, self.bias, dropout)
            saved = self._kept(x)
        return hidden, saved, kept

    def backward_activated(
        self, backend: Backend, saved: Tensor, kept: Tensor, d_y: Tensor, activation: Activation, preceding: Linear
    ) -> Tensor:
        """The second product's `backward`, and on through the activation and the bias of `preceding`."""
        name, dropout, gated = activation
        if not preceding._fuses(backend, d_y, activation, self):
            d_hidden = self.without_bias().backward(backend, saved, d_y, masks=dropout.moved(1))
            options = kept, preceding.bias, name, dropout
            if self.fp8 and preceding.fp8:
                write = cast_gated_gradient if gated else cast_activation_gradient
                return write(backend, d_hidden, *options, preceding.matrix(backend).value)
            return activation_backward(backend, d_hidden, *options, gated)
        weight, mask = self.matrix(backend), (kept, preceding.bias, dropout)
        if not self.fp8:
            add_weight_gradient(backend, saved, d_y, weight)
            return product_with_relu_gradient(backend, d_y, weight.value, *mask)
        factors, next_weight = self.cast_ahead(backend, d_y, preceding, gradient=True)
        add_fp8_weight_gradient(backend, saved, factors, weight)
        return fp8_product_with_relu_gradient(backend, factors, self.dtype(backend), *mask, next_weight)

    def _fuses(self, backend: Backend, x: Tensor, activation: Activation, following: Linear) -> bool:
        """On Hopper a plain ReLU runs inside this product, and its gradient inside that of `following`."""
        plain = not (self.inputs_first or following.inputs_first or self.adapters or following.adapters)
        relu = activation.name == "relu" and not activation.gated
        x = x.x if isinstance(x, Source) else x
        return plain and relu and self.fp8 == following.fp8 and gains_by_fusing(backend, x, self.outputs)

    def cast_ahead(self, backend: Backend, x: Tensor, other: Linear, gradient: bool) -> tuple[Tensor, Scaled]:
        """`x` as this product takes it, and the weight of `other` in FP8, for a kernel between that cannot cast it."""
        weight = other.matrix(backend).value
        if self.fp8:
            return cast_with_next_weight(backend, x, self.matrix(backend).value, weight, gradient=gradient)
        return x, cast_weight(backend, weight, gradient=gradient)
