"""An update under FSDP2, in a plain loop. A worker's task.

Under torchrun the ranks are real. Otherwise one card plays the first of eight in torch's fake process group, which
sends nothing. The weights that it gathers mean nothing then, and only the time and the memory count.
"""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from lsaccel import hf_ext
from lsaccel.bench.harness import timing
from lsaccel.bench.hf.batches import Collator, Example, count_tokens
from lsaccel.bench.hf.jobs import FAKE_RANKS, HfCell
from lsaccel.bench.hf.models import layers_of
from lsaccel.bench.training.workload import DTYPES
from lsaccel.optim import FusedAdam

_RATE, _MAX_NORM = 1e-5, 1.0


def train(cell: HfCell, model: Any, largest: list[Example], batches: list[list[Example]]) -> dict[str, Any]:
    fused, collate, device = cell.system == "lsaccel", Collator(cell), timing.device()
    if cell.world_size == 1:
        os.environ["LSACCEL_NO_REHEARSAL"] = "1"
        torch.distributed.init_process_group("fake", rank=0, world_size=FAKE_RANKS, store=FakeStore())
    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    policy = MixedPrecisionPolicy(getattr(torch, DTYPES[cell.precision]), reduce_dtype=torch.float32)
    # Users shard a model from the host. Shards cut on the card would keep the whole model's memory reserved.
    model.cpu()
    timing.release_memory()
    if fused:
        hf_ext.convert(model, loss_only=True)
    for module in (*layers_of(model), model.train()):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    weights = list(model.parameters())
    optimizer = (
        FusedAdam(weights, _RATE, max_grad_norm=_MAX_NORM) if fused else torch.optim.AdamW(weights, _RATE, fused=True)
    )

    def update(batch: list[Example]) -> None:
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in collate(batch).items()}
        model(**inputs).loss.backward()
        if not fused:
            torch.nn.utils.clip_grad_norm_(weights, _MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    windows = timing.Windows(cell.timing, fused)
    update(largest)
    while not windows.done:
        for batch in batches:
            update(batch)
        windows.end_pass()
    return windows.summary(cell.world_size * sum(count_tokens(batch)[1] for batch in batches), len(batches))
