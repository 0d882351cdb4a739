"""The few driver calls that CuPy does not bind: finding cards and sharing a framework's context."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from lsaccel.cuda.kernel import Device
from lsaccel.errors import UserError

# Values of CUdevice_attribute and CUstreamCaptureMode.
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_CAPTURE_MODE_RELAXED = 2


class DriverError(UserError):
    """The NVIDIA driver is absent or refused a call."""


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DriverError("no NVIDIA driver is installed (libcuda.so.1 does not load)") from error
        self._call("cuInit", 0)

    def version(self) -> tuple[int, int]:
        """The newest CUDA that the driver supports."""
        number = self._get("cuDriverGetVersion")
        return number // 1000, number % 1000 // 10

    def device_count(self) -> int:
        return self._get("cuDeviceGetCount")

    def device(self, index: int) -> Device:
        def attribute(code: int) -> int:
            return self._get("cuDeviceGetAttribute", code, self._get("cuDeviceGet", index))

        return Device(
            arch=10 * attribute(_COMPUTE_CAPABILITY_MAJOR) + attribute(_COMPUTE_CAPABILITY_MINOR),
            multiprocessors=attribute(_MULTIPROCESSOR_COUNT),
            shared_memory=attribute(_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        )

    def device_name(self, index: int) -> str:
        name = ctypes.create_string_buffer(256)
        self._call("cuDeviceGetName", name, len(name), self._get("cuDeviceGet", index))
        return name.value.decode()

    def device_memory(self, index: int) -> int:
        return self._get("cuDeviceTotalMem_v2", self._get("cuDeviceGet", index), kind=ctypes.c_size_t)

    def primary_context(self, index: int) -> int:
        """The context that frameworks use for the card. It is kept for the life of the process."""
        return self._get("cuDevicePrimaryCtxRetain", self._get("cuDeviceGet", index), kind=ctypes.c_void_p)

    @contextlib.contextmanager
    def using(self, context: int) -> Iterator[None]:
        """Makes `context` current on this thread, then restores the caller's."""
        self._call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    @contextlib.contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        """Lets this thread load code while a CUDA graph is being captured."""
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))

    def _get(self, function: str, *args: Any, kind: Any = ctypes.c_int) -> int:
        result = kind()
        self._call(function, ctypes.byref(result), *args)
        return result.value

    def _call(self, function: str, *args: Any) -> None:
        if status := getattr(self._library, function)(*args):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            reason = (text.value or b"unknown error").decode()
            raise DriverError(f"the NVIDIA driver reports: {reason} ({function} returned {status})")
