"""A copy of the training state in host memory, laid out as the file that it will become."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import sys
import zlib
from collections.abc import Sequence
from concurrent.futures import Executor, Future, wait
from typing import Any

import torch

from lsaccel.fairseq_ext.checkpoint.saving import archive

# The type in which each type is stored. As in stock, 16-bit values are widened.
_STORED_AS = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), (torch.float32, torch.FloatStorage)),
    torch.float64: (torch.float64, torch.DoubleStorage),
    torch.int64: (torch.int64, torch.LongStorage),
    torch.int32: (torch.int32, torch.IntStorage),
    torch.int16: (torch.int16, torch.ShortStorage),
    torch.int8: (torch.int8, torch.CharStorage),
    torch.uint8: (torch.uint8, torch.ByteStorage),
    torch.bool: (torch.bool, torch.BoolStorage),
}
_CHUNK_BYTES = 1 << 24
# The function that torch's own files name to make a tensor from a storage.
_REBUILD_TENSOR = torch.empty(0, device="cpu").__reduce_ex__(2)[0]


class UnusualTensorError(Exception):
    """The state holds a tensor that only `torch.save` can store."""


class Snapshot:
    """One buffer, which is used again for as long as the tensors' shapes stay the same."""

    def __init__(self) -> None:
        self._shapes: list[tuple[torch.Size, torch.dtype]] | None = None
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._records: list[archive.Record] = []
        self._places: list[torch.Tensor] = []
        self._pickle = b""

    def take(self, state: object) -> None:
        """Copies `state`. The caller may change it as soon as this returns."""
        stream = io.BytesIO()
        pickler = _Pickler(stream)
        pickler.dump(state)
        self._pickle, tensors = stream.getvalue(), pickler.tensors
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        shapes = [(tensor.shape, _STORED_AS[tensor.dtype][0]) for tensor in tensors]
        if shapes != self._shapes:
            self._allocate(shapes, pinned=bool(devices))
        with torch.no_grad():
            for place, tensor in zip(self._places, tensors, strict=True):
                place.copy_(tensor, non_blocking=True)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()

    def content(self, pool: Executor) -> list[Future[memoryview]]:
        """The file's bytes, in chunks that become ready as `pool` checksums them. This makes no CUDA call."""
        image = self._buffer.numpy().data
        checksums: dict[archive.Record, int] = {}
        groups = itertools.groupby(self._records, lambda record: record.header // _CHUNK_BYTES)
        chunks = [pool.submit(_fill_in_headers, image, list(records), checksums) for _, records in groups]
        return [*chunks, pool.submit(self._tail, chunks, checksums)]

    def _tail(self, chunks: list[Future[memoryview]], checksums: dict[archive.Record, int]) -> memoryview:
        wait(chunks)
        small = {"data.pkl": self._pickle, "byteorder": sys.byteorder.encode(), "version": b"3\n"}
        records = archive.lay_out(((name, len(data)) for name, data in small.items()), len(self._buffer))
        checksums.update(zip(records, map(zlib.crc32, small.values()), strict=True))
        tail = [archive.header(r, checksums[r]) + data for r, data in zip(records, small.values(), strict=True)]
        records = self._records + records
        tail.append(archive.directory(records, [checksums[record] for record in records]))
        return memoryview(b"".join(tail))

    def _allocate(self, shapes: list[tuple[torch.Size, torch.dtype]], pinned: bool) -> None:
        self._shapes, self._places, self._buffer = None, [], self._buffer.new_empty(0)  # never two buffers at once
        sizes = (shape.numel() * dtype.itemsize for shape, dtype in shapes)
        self._records = archive.lay_out((f"data/{key}", size) for key, size in enumerate(sizes))
        total = self._records[-1].end if shapes else 0
        self._buffer = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        self._places = [
            self._buffer[record.start : record.end].view(dtype).view(shape)
            for record, (shape, dtype) in zip(self._records, shapes, strict=True)
        ]
        self._shapes = shapes


def _fill_in_headers(
    image: memoryview, records: Sequence[archive.Record], checksums: dict[archive.Record, int]
) -> memoryview:
    for record in records:
        checksums[record] = zlib.crc32(image[record.start : record.end])  # releases the GIL
        image[record.header : record.start] = archive.header(record, checksums[record])
    return image[records[0].header : records[-1].end]


class _StorageId(tuple):
    """What `torch.load` is given to find a tensor's record."""


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does, but gives each tensor a dense storage of its own on the CPU, and lists them."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=2)
        self.tensors: list[torch.Tensor] = []

    def persistent_id(self, value: object) -> tuple[object, ...] | None:
        return tuple(value) if type(value) is _StorageId else None

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        plain = type(value) in (torch.Tensor, torch.nn.Parameter) and (value.is_cuda or value.is_cpu)
        if not plain or value.layout != torch.strided or value.dtype not in _STORED_AS:
            raise UnusualTensorError(f"the state holds a {type(value).__name__} of {value.dtype}, {value.layout}")
        storage = _StorageId(("storage", _STORED_AS[value.dtype][1], str(len(self.tensors)), "cpu", value.numel()))
        self.tensors.append(value)
        shape = tuple(value.shape)
        return _REBUILD_TENSOR, (storage, 0, shape, _dense_strides(shape), False, None)


@functools.cache
def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()
