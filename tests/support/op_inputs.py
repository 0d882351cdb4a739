"""Seeded inputs for tests of ops."""

import pytest
import torch
from hypothesis import settings

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.contract import Dropout, Parameter
from lsaccel.ops.random import dropout_factors
from tests.support.backends import FLOAT_DTYPES

REFERENCE = ReferenceBackend()

every_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=["fp32", "fp16", "bf16"])
seeded = settings(max_examples=25, derandomize=True, deadline=None, database=None)


class Inputs:
    def __init__(self, dtype=torch.float32, seed=0):
        self.dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, mean=0.0, scale=1.0):
        return (mean + scale * torch.randn(shape, generator=self._generator, dtype=torch.float64)).to(self.dtype)

    def parameter(self, *shape, mean=0.0):
        return Parameter(self.normal(*shape, mean=mean))

    def indices(self, count, limit):
        return torch.randint(limit, (count,), generator=self._generator, dtype=torch.int32)


def dropout(rate, seed=-0x123456789ABCDEF, site=3):
    return Dropout(rate, torch.tensor([seed]), site)


def mask_of(drop, like):
    """What `drop` multiplies a float64 `[rows, width]` matrix by."""
    return torch.as_tensor(dropout_factors(like.detach().numpy(), drop.seed.numpy(), drop.site, drop.rate))


def leaves(*tensors):
    return [tensor.clone().requires_grad_() for tensor in tensors]
