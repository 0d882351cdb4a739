"""The driver calls outside a launch itself: finding cards, sharing a framework's context, and tensor maps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lsaccel.cuda.kernel import Device, TensorMap
from lsaccel.cuda.toolchain import install_command
from lsaccel.errors import UserError

_BOX_COLUMNS = 64
_LONGEST_NAME = 256


class DriverError(UserError):
    """The NVIDIA driver is absent or refused a call."""


class Driver:
    def __init__(self) -> None:
        try:
            from cuda.bindings import driver as api
        except ImportError as error:
            raise DriverError(f"NVIDIA's cuda-bindings is not installed. Run: {install_command(None)}") from error
        self._api = api
        try:
            self._call(api.cuInit, 0)
        except RuntimeError as error:
            raise DriverError("no NVIDIA driver loads (libcuda.so.1 is absent, or older than 525)") from error

    def version(self) -> tuple[int, int]:
        """The newest CUDA that the driver supports."""
        number = self._call(self._api.cuDriverGetVersion)
        return number // 1000, number % 1000 // 10

    def device_count(self) -> int:
        return self._call(self._api.cuDeviceGetCount)

    def device(self, index: int) -> Device:
        def attribute(name: str) -> int:
            code = getattr(self._api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self._call(self._api.cuDeviceGetAttribute, code, self._handle(index))

        return Device(
            arch=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared_memory=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def device_name(self, index: int) -> str:
        return self._call(self._api.cuDeviceGetName, _LONGEST_NAME, self._handle(index)).partition(b"\0")[0].decode()

    def device_memory(self, index: int) -> int:
        return self._call(self._api.cuDeviceTotalMem, self._handle(index))

    def primary_context(self, index: int) -> int:
        """The context that frameworks use for the card. It is kept for the life of the process."""
        return int(self._call(self._api.cuDevicePrimaryCtxRetain, self._handle(index)))

    @contextlib.contextmanager
    def using(self, context: int) -> Iterator[None]:
        """Makes `context` current on this thread, then restores the caller's."""
        self._call(self._api.cuCtxPushCurrent, self._api.CUcontext(context))
        try:
            yield
        finally:
            self._call(self._api.cuCtxPopCurrent)

    @contextlib.contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        """Lets this thread load code while a CUDA graph is being captured."""
        exchange = self._api.cuThreadExchangeStreamCaptureMode
        earlier = self._call(exchange, self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            self._call(exchange, earlier)

    def encode(self, matrix: TensorMap) -> Any:
        """A `CUtensorMap`, whose `getPtr` is the address of the bytes that a kernel takes."""
        api = self._api
        address, rows, columns, box_rows = matrix
        if not rows:
            return api.CUtensorMap()
        return self._call(
            api.cuTensorMapEncodeTiled,
            api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            2,  # dimensions, the innermost first
            address,
            [api.cuuint64_t(columns), api.cuuint64_t(rows)],
            [api.cuuint64_t(2 * columns)],  # bytes from one row to the next
            [api.cuuint32_t(_BOX_COLUMNS), api.cuuint32_t(box_rows)],
            [api.cuuint32_t(1), api.cuuint32_t(1)],  # no element is skipped
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )

    def _handle(self, index: int) -> Any:
        return self._call(self._api.cuDeviceGet, index)

    def _call(self, function: Callable[..., tuple[Any, ...]], *args: Any) -> Any:
        """The result of a call, if it has one. The bindings return it after a status."""
        status, *results = function(*args)
        if status:
            reason = (self._api.cuGetErrorString(status)[1] or b"unknown error").decode()
            raise DriverError(f"the NVIDIA driver reports: {reason} ({function.__name__} returned {int(status)})")
        return results[0] if results else None
