"""Rounding to 16 bits for the references, which hold such values in float32."""

from __future__ import annotations

import numpy as np


def rounded(values: np.ndarray, dtype: str) -> np.ndarray:
    """`values` in float32, after a trip through a 16-bit type. NumPy has no bfloat16."""
    values = np.asarray(values, np.float32)
    if dtype == "float16":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    return ((bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)).view(np.float32)
