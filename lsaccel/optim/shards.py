"""Adam on the local shards of DTensor parameters, such as FSDP2's.

FSDP2 owns the shards' memory and makes new gradients at each step, so flat buffers would be a second copy of both.
torch's multi-tensor kernel takes them where they lie, and the state stays what torch's checkpoints expect.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch.optim.adam import adam

from lsaccel.engine.torch_private import local_shards


def is_sharded(parameter: torch.Tensor | type) -> bool:
    return hasattr(parameter, "device_mesh")


def _layout(parameter: torch.Tensor) -> tuple[Any, tuple[Any, ...]]:
    return getattr(parameter, "device_mesh", None), getattr(parameter, "placements", ())


def global_norm(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """The norm of the whole gradients, the same on all ranks. Each must call this, even one without a gradient."""
    by_layout: dict[Any, list[torch.Tensor]] = defaultdict(list)
    for layout, alike in itertools.groupby(parameters, _layout):
        by_layout[layout] += local_shards([gradient for each in alike if (gradient := each.grad) is not None])
    total = torch.zeros((), dtype=torch.float64, device=parameters[0].device)
    for (mesh, placements), gradients in by_layout.items():
        squares = torch.nn.utils.get_total_norm(gradients).to(total).square()
        for dimension, placement in enumerate(placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(squares, group=mesh.get_group(dimension))
        total += squares
    return total.sqrt().float()


def update_shards(
    group: dict[str, Any],
    state: MutableMapping[torch.Tensor, Any],
    divisor: torch.Tensor | None,
    skip: torch.Tensor | None,
) -> None:
    """One step for a group, with its gradients divided in place by `divisor`, unless `skip` is 1."""
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + bool(group["amsgrad"])]
    entries, weights = [state[parameter] for parameter in parameters], local_shards(parameters)
    for parameter, weight, entry in zip(parameters, weights, entries, strict=True):
        if names[-1] not in entry:
            entry.update({name: torch.zeros_like(parameter) for name in names if name not in entry})
        step = entry.get("step", 0)  # a checkpoint may have it as a number, or on the host
        if not isinstance(step, torch.Tensor) or (step.dtype, step.is_cpu) != (torch.float32, weight.is_cpu):
            entry["step"] = torch.as_tensor(step, dtype=torch.float32, device=weight.device)
    first, second, *largest = (local_shards([entry[name] for entry in entries]) for name in names)
    adam(
        weights,
        local_shards([parameter.grad for parameter in parameters]),
        first,
        second,
        largest[0] if largest else [],
        [entry["step"] for entry in entries],
        fused=True,
        grad_scale=divisor,
        found_inf=skip,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{
            name: group[name] for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
        },
    )
