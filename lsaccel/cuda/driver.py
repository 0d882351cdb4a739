"""The few driver calls that CuPy does not bind: finding cards, sharing a framework's context, and tensor maps."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from lsaccel.cuda.kernel import Device, TensorMap
from lsaccel.errors import UserError

# Values of CUdevice_attribute and CUstreamCaptureMode.
_MULTIPROCESSOR_COUNT = 16
_COMPUTE_CAPABILITY_MAJOR = 75
_COMPUTE_CAPABILITY_MINOR = 76
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_CAPTURE_MODE_RELAXED = 2
# Values of CUtensorMapDataType, CUtensorMapSwizzle and CUtensorMapL2promotion.
_UINT16, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES = 1, 3, 2
_TENSOR_MAP_BYTES, _BOX_COLUMNS = 128, 64


class DriverError(UserError):
    """The NVIDIA driver is absent or refused a call."""


class Driver:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DriverError("no NVIDIA driver is installed (libcuda.so.1 does not load)") from error
        self.call("cuInit", 0)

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
        self.call("cuDeviceGetName", name, len(name), self._get("cuDeviceGet", index))
        return name.value.decode()

    def device_memory(self, index: int) -> int:
        return self._get("cuDeviceTotalMem_v2", self._get("cuDeviceGet", index), kind=ctypes.c_size_t)

    def primary_context(self, index: int) -> int:
        """The context that frameworks use for the card. It is kept for the life of the process."""
        return self._get("cuDevicePrimaryCtxRetain", self._get("cuDeviceGet", index), kind=ctypes.c_void_p)

    @contextlib.contextmanager
    def using(self, context: int) -> Iterator[None]:
        """Makes `context` current on this thread, then restores the caller's."""
        self.call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    @contextlib.contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        """Lets this thread load code while a CUDA graph is being captured."""
        mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
        self.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))
        try:
            yield
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(mode))

    def encode(self, matrix: TensorMap) -> ctypes.Array[ctypes.c_char]:
        """The bytes that a kernel takes for a tensor map."""
        room = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        encoded = (ctypes.c_char * _TENSOR_MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _TENSOR_MAP_BYTES)
        if matrix.rows:
            address, rows, columns, box_rows = matrix
            sizes, row_bytes = (ctypes.c_uint64 * 2)(columns, rows), (ctypes.c_uint64 * 1)(2 * columns)
            box, steps = (ctypes.c_uint32 * 2)(_BOX_COLUMNS, box_rows), (ctypes.c_uint32 * 2)(1, 1)
            layout = (_UINT16, 2, ctypes.c_void_p(address), sizes, row_bytes, box, steps)
            self.call("cuTensorMapEncodeTiled", encoded, *layout, 0, _SWIZZLE_128_BYTES, _PROMOTE_128_BYTES, 0)
        return encoded

    def _get(self, function: str, *args: Any, kind: Any = ctypes.c_int) -> int:
        result = kind()
        self.call(function, ctypes.byref(result), *args)
        return result.value

    def call(self, function: str, *args: Any) -> None:
        if status := getattr(self._library, function)(*args):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(status, ctypes.byref(text))
            reason = (text.value or b"unknown error").decode()
            raise DriverError(f"the NVIDIA driver reports: {reason} ({function} returned {status})")
