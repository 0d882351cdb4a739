"""Label-smoothed cross-entropy as a module."""

from __future__ import annotations

import torch

from lsaccel.nn.functional import cross_entropy


class CrossEntropyLoss(torch.nn.Module):
    """`torch.nn.CrossEntropyLoss` for class indices, without class weights. The loss is always fp32."""

    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return cross_entropy(
            input,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
