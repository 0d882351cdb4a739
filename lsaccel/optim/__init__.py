"""Optimizers for plain PyTorch."""

from lsaccel.optim.fused_adam import FusedAdam

__all__ = ["FusedAdam"]
