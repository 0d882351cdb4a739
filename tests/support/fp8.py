"""FP8 at sizes far below those at which it gains."""

import pytest

from lsaccel.engine import fp8
from lsaccel.engine.backend import TorchBackend
from lsaccel.ops.fp8.cast import MULTIPLE


def force(set_attribute=setattr):
    """Every product that can run in FP8 does, where FP8 is asked for. Returns the list of their results' shapes."""
    products, multiply = [], TorchBackend.fp8_matmul

    def note(backend, a, b, *args, **kwargs):
        products.append((len(a.data), len(b.data)))
        return multiply(backend, a, b, *args, **kwargs)

    set_attribute(fp8, "least_rows", lambda rows, width, fused: fp8.NEVER if (rows | width) % MULTIPLE else 1)
    set_attribute(TorchBackend, "fp8_matmul", note)
    return products


@pytest.fixture
def fp8_products(monkeypatch):
    return force(monkeypatch.setattr)
