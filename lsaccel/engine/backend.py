"""PyTorch as a backend for ops: its memory, its current stream and its matrix products."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lsaccel.blocks.stack import Offload
from lsaccel.cuda.kernel import CPU, Device, Kernel, TensorMap
from lsaccel.engine.torch_private import raw_stream, scaled_mm
from lsaccel.ops.contract import Call, InOut, Int, Out
from lsaccel.ops.fp8.cast import Scaled

if TYPE_CHECKING:
    from lsaccel.ops.lookahead import Lookahead

DTYPES = {
    name: getattr(torch, name)
    for name in ("float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8", "bool")
}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 16


class TorchBackend:
    """Everything but `execute`, which is where the CPU and GPU paths part."""

    lookahead: Lookahead | None = None  # where kernels are compiled

    def __init__(self, torch_device: torch.device, device: Device) -> None:
        self.torch_device = torch_device
        self.device = device

    def execute(self, call: Call, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        """Runs a call whose `args` are dense tensors, `None`, ints and floats."""
        raise NotImplementedError

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def scratch(self, shape: Sequence[int], dtype: str) -> torch.Tensor:
        return self.empty(shape, DTYPES[dtype])

    def run(self, call: Call) -> list[torch.Tensor]:
        args: list[Any] = []
        written, results = [], []
        for arg in call.args:
            kind = type(arg)
            if kind is Int:
                args.append(int(arg.value))
            elif arg is None or kind is float:
                args.append(arg)
            elif kind is Out or kind is InOut:
                result = arg.tensor if kind is InOut else arg.into
                if result is None:
                    result = self.empty(arg.shape, DTYPES[arg.dtype])
                results.append(result)
                written.append(self._dense(result))
                args.append(written[-1])
            else:
                args.append(self._dense(arg))
        if all(call.grid):
            self.execute(call, args, written)
        for result, dense in zip(results, written, strict=True):
            if dense is not result:
                result.detach().copy_(dense)
        return results

    def _dense(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device != self.torch_device:
            raise ValueError(f"expected every tensor on {self.torch_device}, but one is on {tensor.device}")
        if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
            return tensor
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    def shape(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tensor.shape

    def dtype(self, tensor: torch.Tensor) -> str:
        return _DTYPE_NAMES.get(tensor.dtype) or str(tensor.dtype)

    def minimum(self, a: int, b: int) -> int:
        return min(a, b)

    def aside(self, *inputs: torch.Tensor) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def matmul(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        bias: torch.Tensor | None = None,
        into: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> torch.Tensor:
        a, b = a.t() if transpose_a else a, b.t() if transpose_b else b
        if accumulate:
            assert into is not None and bias is None
            return into.addmm_(a, b)
        return torch.mm(a, b, out=into) if bias is None else torch.addmm(bias, a, b, out=into)

    def scaled_product(self, x: torch.Tensor, weight: torch.Tensor, scale: float) -> torch.Tensor:
        return self.empty((len(x), len(weight)), x.dtype).addmm_(x, weight.t(), beta=0, alpha=scale)

    def fp8_matmul(
        self,
        a: Scaled,
        b: Scaled,
        dtype: str,
        *,
        gradient: bool,
        bias: torch.Tensor | None = None,
        into: torch.Tensor | None = None,
        accumulate: bool = False,
    ) -> torch.Tensor:
        left = a.data.view(torch.float8_e5m2 if gradient else torch.float8_e4m3fn)
        right = b.data.view(torch.float8_e4m3fn).t()
        result = self.empty((len(a.data), len(b.data)), DTYPES[dtype]) if into is None or accumulate else into
        if result.is_cuda:
            # The tensor cores' own accumulators are too short for the long sums of a backward pass.
            scaled_mm(left, right, a.scale, b.scale, bias, None, result.dtype, not gradient, out=result)
        else:
            product = torch.mm(left.float(), right.float()) * (a.scale * b.scale)
            result.copy_(product if bias is None else product + bias)
        return into.add_(result) if into is not None and accumulate else result


class ReferenceBackend(TorchBackend):
    """The CPU path: each op's NumPy reference, on the tensors' own memory."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), CPU)

    def execute(self, call: Call, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        widened = {id(arg): _widen(arg.detach()) for arg in args if isinstance(arg, torch.Tensor)}
        # After `numpy()` a storage can never be freed in place, as FSDP frees its weights. DLPack may not allow writes.
        written = set(map(id, outputs))
        arrays = {key: each.numpy() if key in written else np.from_dlpack(each) for key, each in widened.items()}
        call.reference(*(arrays.get(id(arg), arg) for arg in args))
        for output in outputs:
            if widened[id(output)].dtype != output.dtype:
                output.detach().copy_(widened[id(output)])


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


class CudaBackend(TorchBackend):
    """The GPU path: compiled kernels on PyTorch's current stream. It never falls back."""

    def __init__(self, index: int) -> None:
        from lsaccel.cuda.runtime import Gpu
        from lsaccel.ops.lookahead import Lookahead

        self._gpu = Gpu(index, cuda_version=torch.version.cuda)
        self.lookahead = self._gpu.compiler.on_request = Lookahead(self._gpu.compiler, self._gpu.device)
        super().__init__(torch.device("cuda", index), self._gpu.device)

    def execute(self, call: Call, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        if ("T", "double") in call.kernel.defines:
            raise TypeError("the fused kernels take float32, float16 or bfloat16, not float64")
        words = [arg.data_ptr() if isinstance(arg, torch.Tensor) else 0 if arg is None else arg for arg in args]
        maps = {index: tensor_map(args[index], rows) for index, rows in call.boxes.items()} if call.boxes else None
        stream = raw_stream(self.torch_device.index)
        self._gpu.launch(call.kernel, call.grid, call.block, call.shared_memory, words, stream, maps)


class _ListingBackend(TorchBackend):
    """Notes the kernels that `backend` would launch. Their results are zeros."""

    def __init__(self, backend: TorchBackend) -> None:
        super().__init__(backend.torch_device, backend.device)
        self.kernels: list[Kernel] = []

    def execute(self, call: Call, args: Sequence[Any], outputs: Sequence[torch.Tensor]) -> None:
        self.kernels.append(call.kernel)
        for output in outputs:
            output.detach().zero_()


_listing: ContextVar[_ListingBackend | None] = ContextVar("listing", default=None)


def compile_ahead(device: torch.device, work: Callable[[], object]) -> None:
    """Starts compiling all the kernels of `work` at once, by calling it with none of them launched.

    What it computes is meaningless, so it must keep nothing. Where nothing is compiled, it is not called.
    """
    backend = backend_for(torch.empty(0, device=device))
    if backend.lookahead is None:
        return
    token = _listing.set(listing := _ListingBackend(backend))
    try:
        with torch.autograd.set_multithreading_enabled(False):  # autograd's own threads would launch
            work()
    finally:
        _listing.reset(token)
    backend.lookahead.expect(listing.kernels)


def tensor_map(matrix: torch.Tensor | None, box_rows: int) -> TensorMap:
    if matrix is None:
        return TensorMap(0, 0, 0, box_rows)
    rows, columns = matrix.shape
    return TensorMap(matrix.data_ptr(), rows, columns * matrix.element_size() // 2, box_rows)


@functools.cache
def _default_backend(device: torch.device) -> TorchBackend:
    if device.type == "cuda":
        return CudaBackend(device.index)
    if device.type == "cpu":
        return ReferenceBackend()
    raise ValueError(f"lsaccel runs on CUDA GPUs and on the CPU, not on {device}")


def backend_for(tensor: torch.Tensor) -> TorchBackend:
    """Chooses the path: kernels for a GPU tensor, references for a CPU tensor."""
    listing = _listing.get()
    return listing if listing and listing.torch_device == tensor.device else _default_backend(tensor.device)


def draw_seed(device: torch.device) -> torch.Tensor:
    """A dropout seed from PyTorch's generator for `device`, different on each distributed rank."""
    seed = torch.empty(1, dtype=torch.int64, device=device).random_()
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        seed ^= torch.distributed.get_rank() << 32
    return seed


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def nvtx_range(name: str, device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Names a stretch of work for NVIDIA's profilers."""
    return torch.cuda.nvtx.range(name) if device.type == "cuda" else contextlib.nullcontext()


@functools.cache
def offload_to_host(device: torch.device) -> Offload:
    """One object for each device, so that descriptions that hold it compare equal."""
    return Offload(torch.Tensor.cpu, lambda tensor: tensor.to(device))
