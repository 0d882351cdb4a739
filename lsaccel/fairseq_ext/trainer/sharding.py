"""`--zero-sharding os`. torch's sharded optimizer deals out the parameters, and moves weights and state between ranks.

Every rank has all the averaged gradients, so the norm and the decision to skip need no further communication.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from fairseq.distributed import utils as distributed_utils

from lsaccel.errors import UserError
from lsaccel.optim.rules.state import Entry


class _Share(torch.optim.Optimizer):
    """One rank's optimizer, as torch's sharded one sees it. The fused update is its closure."""

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> Any:
        return closure()


class Shards:
    def __init__(self, parameters: Sequence[torch.Tensor], group: Any) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # only here, since importing it is slow

        self._parameters, self._group = parameters, group
        self._sharded = ZeroRedundancyOptimizer(parameters, _Share, group)
        self.own = set(self._sharded.optim.param_groups[0]["params"])
        self.gathered: dict[torch.Tensor, Entry] | None = None  # on the first rank, from `gather` until the next update

    def step(self, update: Callable[[], Any]) -> None:
        """Updates this rank's parameters, and receives the others."""
        self.gathered = None
        self._sharded.step(update)

    def gather(self, entries: Mapping[torch.Tensor, Entry]) -> None:
        """Every rank must call this before the first one saves."""
        self._sharded.optim.state.update((parameter, entries[parameter]) for parameter in self.own)
        self._sharded.consolidate_state_dict(to=0)
        if self._parameters[0].is_cuda:
            torch.cuda.synchronize()  # torch does not wait for its copies to the host
        if self._sharded.rank == 0:
            state = self._sharded.state_dict()["state"]
            self.gathered = {self._parameters[position]: entry for position, entry in state.items()}

    def whole_state(self) -> dict[torch.Tensor, Entry]:
        if self.gathered is None:
            raise UserError(
                "Under --zero-sharding os, call trainer.consolidate_optimizer() on every rank, then save on the first."
            )
        return self.gathered

    def broadcast(self, state: dict[str, Any]) -> dict[str, Any]:
        """The first rank's saved state. It arrives on the host, a tensor at a time."""
        return distributed_utils.broadcast_object(state, 0, self._group, self._parameters[0].device)
