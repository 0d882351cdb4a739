"""T5's relative position bias: a learned number for each head and each bucket of distances from query to key."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from lsaccel.ops.contract import Parameter

# The kernels keep the bias and its gradient in shared memory, by distance.
MOST_BUCKETS = 128
MOST_DISTANCE = 256
_MARGIN = 32  # MARGIN in attention/relative_bias.cuh


class Buckets(NamedTuple):
    """Near distances have a bucket each, and far ones share buckets that grow logarithmically up to `max_distance`."""

    number: int
    bidirectional: bool  # otherwise later keys all fall into bucket 0
    max_distance: int

    def of(self, distances: np.ndarray) -> np.ndarray:
        """The bucket of each `key - query`. Like T5 it computes in fp32, which decides where a bucket ends."""
        number = self.number // 2 if self.bidirectional else self.number
        exact = number // 2
        size = np.abs(distances) if self.bidirectional else np.maximum(-distances, 0)
        ratio = np.maximum(size, exact).astype(np.float32) / np.float32(exact)
        logarithm = np.log(ratio.astype(np.float64)).astype(np.float32)
        steps = logarithm / np.float32(math.log(self.max_distance / exact)) * np.float32(number - exact)
        bucket = np.where(size < exact, size, np.minimum(exact + steps.astype(np.int64), number - 1))
        return bucket + number * (self.bidirectional & (distances > 0))

    def defines(self) -> dict[str, int | str]:
        """For attention/relative_bias.cuh."""
        least, most, ranges = _layout(self)
        return {"BUCKETS": self.number, "BUCKET_RANGES": ranges, "LEAST_DISTANCE": least, "MOST_DISTANCE": most}

    def array_bytes(self) -> int:
        """The size of one of the kernels' arrays by distance."""
        least, most, _ = _layout(self)
        return 4 * (most - least + 2 * _MARGIN)


@functools.cache
def _layout(buckets: Buckets) -> tuple[int, int, str]:
    """The distances beyond which the bucket no longer changes, and each bucket's range."""
    distances = np.arange(-buckets.max_distance - _MARGIN, buckets.max_distance + _MARGIN)
    owners = buckets.of(distances)
    changes = np.flatnonzero(np.diff(owners))
    members = (distances[owners == bucket] for bucket in range(buckets.number))
    ranges = ",".join(f"{own[0]},{own[-1] + 1}" if own.size else "0,0" for own in members)
    return int(distances[changes[0]]), int(distances[changes[-1] + 1]), ranges


class RelativeBias(NamedTuple):
    """Layers may share one. A distance is counted in rows."""

    table: Parameter  # [buckets, heads]
    bidirectional: bool
    max_distance: int = 128

    @staticmethod
    def check(buckets: int, bidirectional: bool, max_distance: int) -> Buckets:
        """Raises `ValueError` for sizes that the kernels do not take."""
        exact = buckets // (4 if bidirectional else 2)
        if not (0 < exact < max_distance <= MOST_DISTANCE and buckets <= MOST_BUCKETS):
            raise ValueError(
                f"a relative position bias takes {4 if bidirectional else 2} to {MOST_BUCKETS} buckets and a largest "
                f"distance of {exact + 1} to {MOST_DISTANCE}, but got {buckets} and {max_distance}"
            )
        return Buckets(buckets, bool(bidirectional), max_distance)

    def buckets(self) -> Buckets:
        return self.check(int(self.table.value.shape[0]), self.bidirectional, self.max_distance)
