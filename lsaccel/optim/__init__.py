"""Optimizers for plain PyTorch."""

from lsaccel.optim.fused_adafactor import FusedAdafactor
from lsaccel.optim.fused_adam import FusedAdam
from lsaccel.optim.fused_muon import FusedMuon

__all__ = ["FusedAdafactor", "FusedAdam", "FusedMuon"]
