"""Parameters and gradients as named views of two flat buffers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

_ALIGNMENT = 128  # elements; keeps every group on the boundary that cuBLAS likes best
_ATTRIBUTE = "_lsaccel_flat"

Group = Sequence[torch.nn.Parameter]


class FlatParameters:
    """Moves parameters into one buffer, `values`, and keeps a twin, `gradients`.

    The members of a group lie side by side, so `joined` can view them as one matrix. The gaps
    between groups are zero in both buffers. `p.grad is None` means that p's part of `gradients`
    holds nothing, whatever bytes are there.
    """

    def __init__(self, groups: Iterable[Group]) -> None:
        self.parameters: list[torch.nn.Parameter] = []
        self._offsets: dict[int, int] = {}
        size = 0
        for group in groups:
            for parameter in group:
                if id(parameter) not in self._offsets:
                    self.parameters.append(parameter)
                    self._offsets[id(parameter)] = size
                    size += parameter.numel()
            size += -size % _ALIGNMENT
        kinds = {(parameter.dtype, parameter.device) for parameter in self.parameters}
        if len(kinds) != 1:
            raise ValueError(f"flat buffers need parameters of one dtype on one device, but got {kinds or 'none'}")
        self.values = self.parameters[0].new_zeros(size, requires_grad=False)
        self.gradients = torch.zeros_like(self.values)
        self.gradient_views = [self.view(self.gradients, parameter) for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.data = self.view(self.values, parameter).copy_(parameter.detach())
        self._addresses = [parameter.data_ptr() for parameter in self.parameters]

    def __contains__(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._offsets

    def offset(self, parameter: torch.Tensor) -> int:
        return self._offsets[id(parameter)]

    def view(self, buffer: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """The part of `buffer`, any tensor laid out like `values`, that belongs to `parameter`."""
        start = self.offset(parameter)
        return buffer[start : start + parameter.numel()].view(parameter.shape)

    def joined(self, buffer: torch.Tensor, group: Group) -> torch.Tensor:
        """A group's part of `buffer`, stacked along the first dimension."""
        start = end = self.offset(group[0])
        for parameter in group:
            if self.offset(parameter) != end:
                raise ValueError("these parameters were not flattened as one group")
            end += parameter.numel()
        return buffer[start:end].view(-1, *group[0].shape[1:])

    def intact(self) -> bool:
        """False once `.to()`, `.half()` or an assignment to `.data` has moved a parameter out."""
        return list(map(torch.Tensor.data_ptr, self.parameters)) == self._addresses

    def gather_gradients(self) -> list[torch.nn.Parameter]:
        """Makes `gradients` whole: copies in what autograd left elsewhere, and zeroes the rest.

        Returns the parameters that have no gradient; their `.grad` stays None.
        """
        missing, stale, targets, sources = [], [], [], []
        for parameter, view in zip(self.parameters, self.gradient_views, strict=True):
            gradient = parameter.grad
            if gradient is None:
                missing.append(parameter)
                stale.append(view)
            elif gradient is not view:
                targets.append(view)
                sources.append(gradient.to_dense() if gradient.is_sparse else gradient)
                parameter.grad = view
        with torch.no_grad():
            if len(stale) == len(self.parameters):
                self.gradients.zero_()
            elif stale:
                torch._foreach_zero_(stale)
            if targets:
                torch._foreach_copy_(targets, sources)
        return missing


class Transient:
    """Holds device state on a module. A deep copy or a pickle of the module gets an empty holder."""

    def __init__(self) -> None:
        self.value: Any = None

    def __reduce__(self) -> tuple[type[Transient], tuple[()]]:
        return Transient, ()


def flatten(model: torch.nn.Module) -> FlatParameters:
    """The model's flat buffers, built at first use and again after its parameters have moved.

    They hold every parameter, frozen ones too. A model that defines `parameter_groups()` sets the
    order and the grouping; parameters that it leaves out come last.
    """
    holder = model.__dict__.setdefault(_ATTRIBUTE, Transient())
    if holder.value is None or not holder.value.intact():
        groups = model.parameter_groups() if hasattr(model, "parameter_groups") else []  # type: ignore[operator]
        holder.value = FlatParameters([*groups, *([parameter] for parameter in model.parameters())])
    return holder.value
