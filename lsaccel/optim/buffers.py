"""Finds, or makes, the flat buffers behind any list of parameters and their gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from lsaccel.optim.state import LEFT_OUT, AdamState

_ALIGNMENT = 128  # elements; keeps each parameter on the boundary that cuBLAS likes best


class Buffer:
    """Parameters that share one storage, with their optimizer state and their groups."""

    def __init__(self, members: Sequence[tuple[torch.Tensor, int]], amsgrad: bool) -> None:
        self.parameters = [parameter for parameter, _ in members]
        self.state = AdamState(_whole_storage(self.parameters[0]), self.parameters, amsgrad)
        self._groups = [group for _, group in members]
        self._byte_offsets = [offset * self.state.values.element_size() for offset in self.state.offsets]
        self._gathered: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def gradients(self) -> torch.Tensor | None:
        """The gradients, laid out like the parameters, or None if there are none. Leaves `.grad` as it is."""
        present = [(slot, p.grad) for slot, p in enumerate(self.parameters) if p.grad is not None]
        if not present:
            return None
        if any(gradient.is_sparse for _, gradient in present):
            raise RuntimeError("FusedAdam does not support sparse gradients; torch.optim.SparseAdam does")
        groups = [LEFT_OUT] * len(self.parameters)
        for slot, _ in present:
            groups[slot] = self._groups[slot]
        self.state.assign_groups(groups)

        # lsaccel's own models write their gradients into a twin of the parameters' buffer.
        twin, values = _whole_storage(present[0][1]), self.state.values
        start = twin.data_ptr()
        if (twin.shape, twin.dtype) == (values.shape, values.dtype) and all(
            gradient.data_ptr() - start == self._byte_offsets[slot]
            and gradient.stride() == self.parameters[slot].stride()
            for slot, gradient in present
        ):
            return twin
        if self._gathered is None:
            twin = torch.zeros_like(values)
            self._gathered = twin, [twin.as_strided(p.shape, p.stride(), p.storage_offset()) for p in self.parameters]
        twin, views = self._gathered
        torch._foreach_copy_([views[slot] for slot, _ in present], [gradient for _, gradient in present])
        return twin


def share_storage(parameters: Sequence[torch.Tensor]) -> None:
    """Moves parameters that own their memory into one buffer for each type and device.

    Those that are already views of a larger buffer stay: a fused model or cuDNN relies on where they are.
    """
    loose = defaultdict(list)
    for parameter in parameters:
        if not _is_dense(parameter):
            raise ValueError(f"FusedAdam needs dense parameters, but one has strides {parameter.stride()}")
        if parameter.untyped_storage().nbytes() == parameter.nbytes:
            loose[parameter.dtype, parameter.device].append(parameter)
    for members in loose.values():
        addresses = [parameter.data_ptr() for parameter in members if parameter.numel()]
        if len(set(addresses)) < len(addresses):
            raise ValueError("two parameters share their memory; tie weights by using one Parameter in both places")
        if len(members) == 1 and members[0].data_ptr() % 16 == 0:
            continue
        sizes = [parameter.numel() + -parameter.numel() % _ALIGNMENT for parameter in members]
        buffer, start = members[0].new_zeros(sum(sizes)), 0
        for parameter, size in zip(members, sizes, strict=True):
            parameter.data = buffer.as_strided(parameter.shape, parameter.stride(), start).copy_(parameter.detach())
            start += size


def find_buffers(members: Sequence[tuple[torch.Tensor, int, bool]]) -> list[Buffer]:
    """Sorts `(parameter, group, amsgrad)` by storage."""
    share_storage([parameter for parameter, _, _ in members])
    sorted_members = defaultdict(list)
    for parameter, group, amsgrad in members:
        storage = parameter.device, parameter.untyped_storage().data_ptr(), parameter.dtype
        sorted_members[storage, amsgrad].append((parameter, group))
    for sharing in sorted_members.values():
        ranges = sorted((p.storage_offset(), p.storage_offset() + p.numel()) for p, _ in sharing if p.numel())
        if any(end > start for (_, end), (start, _) in zip(ranges, ranges[1:], strict=False)):
            raise ValueError("two parameters share their memory; tie weights by using one Parameter in both places")
    return [Buffer(sharing, amsgrad) for (_, amsgrad), sharing in sorted_members.items()]


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one range of memory, in any order of dimensions."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()
