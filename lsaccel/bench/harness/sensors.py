"""The card's clock, power and throttling while a cell is timed, read through NVML by a process that times nothing."""

from __future__ import annotations

import contextlib
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import pynvml

_PERIOD = 0.05
_THROTTLES = {"power cap": 0x4, "hardware slowdown": 0x8, "temperature": 0x20 | 0x40, "power brake": 0x80}


class Sensors:
    def __init__(self, uuid: str) -> None:
        pynvml.nvmlInit()
        self._card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self.driver = pynvml.nvmlSystemGetDriverVersion()
        self._readings: list[tuple[float, int, int, int]] = []  # each begins with a time that all processes share

    def read(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):  # some cards report no power, and their cells then have no `card`
            clock = pynvml.nvmlDeviceGetClockInfo(self._card, pynvml.NVML_CLOCK_SM)
            power = pynvml.nvmlDeviceGetPowerUsage(self._card)
            throttles = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._card)
            self._readings.append((time.monotonic(), clock, power, throttles))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_PERIOD):
                self.read()

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def during(self, spans: Sequence[Sequence[float]]) -> dict[str, Any] | None:
        """Medians over the spans of time, and the share of readings in which each cause slowed the card."""
        seen = [rest for moment, *rest in self._readings[:] if any(start <= moment <= end for start, end in spans)]
        if not seen:
            return None
        clocks, milliwatts, throttles = zip(*seen, strict=True)
        shares = {
            cause: statistics.fmean(bool(each & bits) for each in throttles) for cause, bits in _THROTTLES.items()
        }
        return {
            "sm_mhz": statistics.median(clocks),
            "watts": statistics.median(milliwatts) / 1000,
            "throttled": {cause: share for cause, share in shares.items() if share},
        }
