"""Checks of FP8 factors, and FP8 at sizes far below those at which it gains."""

import pytest
import torch

from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.run import fp8
from lsaccel.ops.fp8.cast import MULTIPLE
from lsaccel.ops.fp8.formats import E4M3, E5M2

TYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}
# Rounding to nearest is off by at most half a unit in the last place.
ROUNDING = {E4M3: 2**-4, E5M2: 2**-3}


def values(scaled, format_):
    return scaled.data.cpu().view(TYPES[format_]).double() * scaled.scale.cpu().double()


def assert_holds(factors, matrix, weight, format_, slack=0.0):
    """Each element is right to its last place, or to a thousandth of the largest. Both layouts agree."""
    for scaled, wanted, kind in ((factors.by_rows, matrix, format_), (factors.weight, weight, E4M3)):
        wanted = wanted.double()
        allowed = wanted.abs() * (ROUNDING[kind] + slack) + wanted.abs().max() * 2**-10
        assert ((values(scaled, kind) - wanted).abs() <= allowed).all()
    by_columns = factors.by_columns.data.cpu()
    assert torch.equal(by_columns[:, : len(matrix)], factors.by_rows.data.cpu().t())
    assert not by_columns[:, len(matrix) :].any()


def force(set_attribute=setattr):
    """Every product that can run in FP8 does, where FP8 is asked for. Returns the list of their results' shapes."""
    products, multiply = [], TorchBackend.fp8_matmul

    def note(backend, a, b, *args, **kwargs):
        assert not any(each.data_ptr() % 16 for each in (*a, *b)), "cuBLAS would refuse this"
        products.append((len(a.data), len(b.data)))
        return multiply(backend, a, b, *args, **kwargs)

    set_attribute(fp8, "least_rows", lambda rows, width, fused: fp8.NEVER if (rows | width) % MULTIPLE else 1)
    set_attribute(TorchBackend, "fp8_matmul", note)
    return products


@pytest.fixture
def fp8_products(monkeypatch):
    return force(monkeypatch.setattr)
