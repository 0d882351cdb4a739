"""Clocks, power and throttling while a cell is timed, read through NVML by a process that measures nothing."""

from __future__ import annotations

import contextlib
import ctypes
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_PERIOD = 0.05
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
_THROTTLES = {"power cap": 0x4, "hardware slowdown": 0x8, "temperature": 0x20 | 0x40, "power brake": 0x80}


class Reading(NamedTuple):
    time: float  # `time.monotonic`, which all processes share
    sm_mhz: int | None
    memory_mhz: int | None
    milliwatts: int | None
    throttles: int | None


class Sensors:
    """What the card does not report is None."""

    def __init__(self, nvml: Any, uuid: str | None) -> None:
        self._nvml, self._card = nvml, ctypes.c_void_p()
        self._readings: list[Reading] = []
        if nvml.nvmlInit_v2() or (
            nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(self._card))
            if uuid
            else nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self._card))
        ):
            raise OSError("NVML does not know this card")

    @classmethod
    def open(cls, uuid: str | None) -> Sensors:
        return cls(ctypes.CDLL("libnvidia-ml.so.1"), uuid)

    def limits(self) -> dict[str, Any]:
        driver = ctypes.create_string_buffer(80)
        self._nvml.nvmlSystemGetDriverVersion(driver, len(driver))
        milliwatts = self._get("EnforcedPowerLimit")
        return {
            "driver": driver.value.decode(),
            "max_sm_mhz": self._get("MaxClockInfo", _SM_CLOCK),
            "max_memory_mhz": self._get("MaxClockInfo", _MEMORY_CLOCK),
            "power_limit_watts": milliwatts and milliwatts / 1000,
        }

    def read(self) -> None:
        clocks = (self._get("ClockInfo", _SM_CLOCK), self._get("ClockInfo", _MEMORY_CLOCK))
        state = (self._get("PowerUsage"), self._get("CurrentClocksThrottleReasons"))
        self._readings.append(Reading(time.monotonic(), *clocks, *state))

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
        seen = [reading for reading in self._readings[:] if any(start <= reading.time <= end for start, end in spans)]
        if not seen:
            return None
        _, sm, memory, milliwatts, throttles = ([v for v in each if v is not None] for each in zip(*seen, strict=True))
        return {
            "sm_mhz": statistics.median(sm) if sm else None,
            "memory_mhz": statistics.median(memory) if memory else None,
            "watts": statistics.median(milliwatts) / 1000 if milliwatts else None,
            "throttled": {
                cause: count / len(throttles)
                for cause, bits in _THROTTLES.items()
                if (count := sum(bool(value & bits) for value in throttles))
            },
        }

    def _get(self, name: str, *selectors: int) -> int | None:
        value = ctypes.c_uint64()  # little-endian, so it also receives the 32-bit values
        function = getattr(self._nvml, f"nvmlDeviceGet{name}", None)
        return None if function is None or function(self._card, *selectors, ctypes.byref(value)) else value.value
