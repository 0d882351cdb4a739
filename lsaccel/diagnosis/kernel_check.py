"""Runs every op's sample on a framework's backend, and compares kernels with references."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lsaccel.diagnosis.findings import Finding, Status
from lsaccel.errors import UserError
from lsaccel.ops.catalogue import DTYPES, SAMPLES, Inputs, Sample, Sizes, samples_for
from lsaccel.ops.contract import Backend, Tensor

SIZES = Sizes(512, 2048, 8)

# For ‖out − ref‖ / ‖ref‖ after a forward and a backward pass: two units in the last place of 16 bits.
_TOLERANCES = {"float32": 2e-5, "float16": 2**-9, "bfloat16": 2**-6}
_LABELS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
REPORT_A_BUG = "in a clone, run `git pull && pip install .`; if it stays, report it with this output"


class Runner(NamedTuple):
    """A backend, and its framework's way to and from NumPy."""

    backend: Backend
    upload: Callable[[np.ndarray, str], Tensor]
    download: Callable[[Tensor], np.ndarray]

    def run(self, sample: Sample, dtype: str) -> list[np.ndarray]:
        return [self.download(tensor) for tensor in sample(self.backend, Inputs(self.upload, dtype), SIZES)]


def check_kernels(kernels: Runner, references: Runner) -> Iterator[Finding]:
    for name, sample in samples_for(kernels.backend.device).items():
        try:
            errors = {dtype: _error(kernels.run(sample, dtype), references.run(sample, dtype)) for dtype in DTYPES}
        except UserError:
            raise
        except Exception as error:
            # A CUDA error is permanent, so the later kernels would fail through no fault of their own.
            yield Finding(Status.PROBLEM, name, f"{type(error).__name__}: {error}", REPORT_A_BUG)
            return
        text = "  ".join(f"{_LABELS[dtype]} {error:.0e}" for dtype, error in errors.items())
        if all(error <= _TOLERANCES[dtype] for dtype, error in errors.items()):
            yield Finding(Status.OK, name, f"matches its reference; relative error {text}")
        else:
            yield Finding(Status.PROBLEM, name, f"differs from its reference; relative error {text}", REPORT_A_BUG)


def check_references(references: Runner) -> Finding:
    """Without a GPU there is nothing to compare, but the path that training takes must at least run."""
    for name, sample in SAMPLES.items():
        if not all(np.isfinite(result).all() for result in references.run(sample, "float32")):
            return Finding(Status.PROBLEM, name, "its reference gives values that are not finite", REPORT_A_BUG)
    return Finding(Status.NOTE, "kernels", f"not run without a GPU; the references of all {len(SAMPLES)} ops run")


def _error(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    pairs = zip(actual, expected, strict=True)
    return float(np.max([np.linalg.norm(have - want) / np.linalg.norm(want) for have, want in pairs]))
