"""The two FP8 formats, and the choice of a tensor's scale, as fp8/scales.cuh makes it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_NAN = 0x7F
_LOWEST_SCALE = -100


class Format(NamedTuple):
    mantissa: int  # bits
    lowest: int  # the exponent of the smallest normal number
    largest: float
    guessed: int  # the exponent to which a sample's largest magnitude is scaled
    measured: int  # and a whole tensor's

    def encode(self, values: np.ndarray, exponent: int) -> np.ndarray:
        """The bytes of `values / 2**exponent`, rounded to nearest even and saturating."""
        with np.errstate(over="ignore"):
            size = np.fmin(np.abs(values) * np.float32(2.0**-exponent), np.float32(self.largest))
        exponents = np.maximum((size.view(np.int32) >> 23) - 127, self.lowest)
        steps = np.rint(np.ldexp(size, self.mantissa - exponents)).astype(np.int32)
        codes = (((exponents - self.lowest) << self.mantissa) + steps) | np.signbit(values) << 7
        return np.where(np.isnan(values), _NAN, codes).astype(np.uint8)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        exponents, steps = np.divmod(codes.astype(np.int32) & _NAN, 1 << self.mantissa)
        steps += (exponents > 0) << self.mantissa
        size = np.ldexp(steps.astype(np.float32), np.maximum(exponents, 1) - 1 + self.lowest - self.mantissa)
        return np.where(codes & _NAN == _NAN, np.float32(np.nan), np.where(codes > _NAN, -size, size))

    def settle_into(self, scale: np.ndarray, notes: np.ndarray) -> int:
        """Writes the scale that follows from a first launch's `notes`, and returns its exponent."""
        exponent = self.settle(int(notes[0]), largest := float(notes[1:].max()))
        scale[0] = 2.0**exponent if math.isfinite(largest) else np.nan
        return exponent

    def settle(self, guessed: int, largest: float) -> int:
        """The exponent of the scale, once the tensor's largest magnitude is known."""
        stands = 1 <= largest * 2.0**-guessed <= self.largest or largest == 0 or not math.isfinite(largest)
        return guessed if stands else exponent_for(largest, self.measured)


E4M3 = Format(3, -6, 448.0, guessed=2, measured=7)
E5M2 = Format(2, -14, 57344.0, guessed=4, measured=14)


def exponent_for(largest: float, scaled: int) -> int:
    """Of the scale that gives `largest` the exponent `scaled`."""
    return max((int(np.float32(largest).view(np.int32)) >> 23 & 0xFF) - 127 - scaled, _LOWEST_SCALE)
