"""Counts the updates whose gradients were not finite, and stops a run in which they go on."""

from __future__ import annotations

import logging

import torch

logger = logging.getLogger("lsaccel")

_WINDOW = (
    100  # updates. Reading their norms makes the host wait for the GPU, so between two logs it is done this rarely
)
_MOST_IN_A_ROW = 30  # an fp16 loss scale needs 16 to come down from its start to 1


class SkippedUpdates:
    """`expected` is for fp16, whose loss scale finds its level by overflowing now and then."""

    def __init__(self, expected: bool, count: int = 0) -> None:
        self.count, self._expected, self._warned = count, expected, False
        self._unread: list[torch.Tensor] = []
        self._latest: list[bool] = []

    def note(self, gradient_norm: torch.Tensor) -> None:
        """The optimizer's step may yet have to fill the tensor."""
        if len(self._unread) == _WINDOW:
            self.read()
        self._unread.append(gradient_norm)

    def read(self) -> int:
        """The count so far."""
        if self._unread:
            skipped = (~torch.stack(self._unread).isfinite()).flatten().tolist()
            self.count += sum(skipped)
            self._unread, self._latest = [], (self._latest + skipped)[-_WINDOW:]
            self._judge()
        return self.count

    def _judge(self) -> None:
        latest, causes = self._latest, "Look for NaN in the weights and the data, or lower the learning rate."
        if sum(latest[-_MOST_IN_A_ROW:]) == _MOST_IN_A_ROW or sum(latest) > _WINDOW // 2:
            raise FloatingPointError(
                f"The gradients of {sum(latest)} of the last {len(latest)} updates were not finite, so the model has "
                f"stopped learning. {causes}"
            )
        if any(latest) and not self._expected and not self._warned:
            self._warned = True
            logger.warning(
                "An update was skipped, because its gradients were not finite. The log counts such updates as "
                "skipped_updates. %s",
                causes,
            )
