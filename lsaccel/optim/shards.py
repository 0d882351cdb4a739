"""Adam on the local shards of DTensor parameters, such as FSDP2's.

FSDP2 owns the shards' memory and makes new gradients at each step, so flat buffers would be a second copy of both.
torch's multi-tensor kernel takes them where they lie, and the state stays what torch's checkpoints expect.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
from torch.optim.adam import adam

from lsaccel.engine.torch_private import local_shard


def is_sharded(parameter: torch.Tensor | type) -> bool:
    return hasattr(parameter, "device_mesh")


def _local(tensor: Any) -> torch.Tensor:
    return local_shard(tensor) if is_sharded(tensor) else tensor


def global_norm(parameters: Iterable[Any]) -> torch.Tensor:
    """The norm of the whole gradients, the same on all ranks. Each must call this, even one without a gradient."""
    by_layout: dict[Any, list[torch.Tensor]] = defaultdict(list)
    device = None
    for parameter in parameters:
        layout = (parameter.device_mesh, parameter.placements) if is_sharded(parameter) else (None, ())
        by_layout[layout] += [] if parameter.grad is None else [_local(parameter.grad)]
        device = parameter.device
    total = torch.zeros((), dtype=torch.float64, device=device)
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
    for parameter in parameters:
        entry = state[parameter]
        entry.update({name: torch.zeros_like(parameter) for name in names if name not in entry})
        entry["step"] = torch.as_tensor(entry.get("step", 0), dtype=torch.float32, device=parameter.device)
    first, second, *largest = ([_local(state[p][name]) for p in parameters] for name in names)
    adam(
        [_local(parameter) for parameter in parameters],
        [_local(parameter.grad) for parameter in parameters],
        first,
        second,
        largest[0] if largest else [],
        [state[parameter]["step"] for parameter in parameters],
        fused=True,
        grad_scale=divisor,
        found_inf=skip,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{
            name: group[name] for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
        },
    )
