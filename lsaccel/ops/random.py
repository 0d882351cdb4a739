"""The dropout generator of common/random.cuh, bit for bit, in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel.ops.contract import CHUNK, ceil_div

_LOW = 0xFFFFFFFF
_ROUNDS = 7


def philox(seed: np.ndarray, site: int, counters: np.ndarray) -> np.ndarray:
    """Philox4x32-7: four uint32 words for each counter, as `[counters, 4]`."""
    key = int(seed.reshape(-1)[0])
    k0, k1 = key & _LOW, (key >> 32) & _LOW
    counters = counters.astype(np.uint64)
    x0, x1 = counters.astype(np.uint32), (counters >> np.uint64(32)).astype(np.uint32)
    x2, x3 = np.full_like(x0, site & _LOW), np.full_like(x0, (site >> 32) & _LOW)
    for _ in range(_ROUNDS):
        low0, high0 = _multiply_wide(x0, 0xD2511F53)
        low2, high2 = _multiply_wide(x2, 0xCD9E8D57)
        x0, x1, x2, x3 = high2 ^ x1 ^ np.uint32(k0), low2, high0 ^ x3 ^ np.uint32(k1), low0
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return np.stack([x0, x1, x2, x3], axis=-1)


def _multiply_wide(words: np.ndarray, factor: int) -> tuple[np.ndarray, np.ndarray]:
    halves = np.multiply(words, np.uint64(factor), dtype=np.uint64).view(np.uint32)
    return halves[0::2], halves[1::2]


def drop_threshold(rate: float) -> int:
    """An element is dropped when its 16 random bits fall below this."""
    return int(np.float32(rate) * np.float32(65536) + np.float32(0.5))


def keep_scale(rate: float) -> float:
    return 1.0 / (1.0 - rate) if rate < 1.0 else 0.0


def dropout_factors(like: np.ndarray, seed: np.ndarray | None, site: int, rate: float) -> Any:
    """What dropout multiplies a `[rows, width]` array by. Each row starts a new chunk."""
    if seed is None:
        return 1.0
    rows, width = like.shape
    chunks = ceil_div(width, CHUNK)
    bits = philox(seed, site, np.arange(rows * chunks)).view(np.uint16).reshape(rows, chunks * CHUNK)
    return (bits[:, :width] >= np.int32(drop_threshold(rate))) * like.dtype.type(keep_scale(rate))
