"""Backends that run the real kernels, and their comparison with the references."""

import pytest
import torch

from lsaccel.engine.backend import CudaBackend, ReferenceBackend, TorchBackend, tensor_map
from lsaccel.ops.contract import InOut, Out, Parameter
from tests.support import emulator

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# For ‖out − ref‖ / ‖ref‖. The 16-bit figures are one unit in the last place.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2**-10, torch.bfloat16: 2**-7}


class _Checked(TorchBackend):
    """Poisons fresh memory, and records each launched `Kernel` in `launched`."""

    def __init__(self, *args):
        super().__init__(*args)
        self.launched = []

    def empty(self, shape, dtype):
        tensor = super().empty(shape, dtype)
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor


class EmulatedBackend(_Checked):
    """Runs kernels on CPU tensors while claiming to be `device`."""

    def __init__(self, device=emulator.EMULATED_H100, both_orders=True):
        super().__init__(torch.device("cpu"), device)
        self.both_orders = both_orders

    def execute(self, call, args, outputs):
        accesses = {Out: emulator.Access.WRITE, InOut: emulator.Access.UPDATE}
        words = [
            emulator.Buffer(arg.data_ptr(), arg.nbytes, accesses.get(type(declared), emulator.Access.READ))
            if isinstance(arg, torch.Tensor)
            else arg
            for declared, arg in zip(call.args, args, strict=True)
        ]
        maps = {index: tensor_map(args[index], rows)[1:] for index, rows in call.boxes.items()}
        geometry = call.grid, call.block, call.shared_memory
        emulator.launch(call.kernel, *geometry, words, self.device, self.both_orders, maps)
        self.launched.append(call.kernel)


class PoisonedCudaBackend(_Checked, CudaBackend):
    def __init__(self, index=0):
        super().__init__(index)

    def execute(self, call, args, outputs):
        super().execute(call, args, outputs)
        self.launched.append(call.kernel)


@pytest.fixture(scope="module", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def kernel_backend(request):
    return EmulatedBackend() if request.param == "emulator" else PoisonedCudaBackend()


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖; infinite unless NaNs and infinities are the same in both."""
    actual, expected = (torch.as_tensor(tensor).detach().cpu().double() for tensor in (actual, expected))
    assert actual.shape == expected.shape, f"shape {tuple(actual.shape)} is not {tuple(expected.shape)}"
    finite = expected.isfinite()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    if not torch.where(finite, actual.isfinite(), same).all():
        return float("inf")
    difference = (actual - expected)[finite].norm()
    return 0.0 if difference == 0 else float(difference / expected[finite].norm())


def map_tensors(function, value):
    """Applies `function` inside tuples, named tuples, lists, dicts and `Parameter`s."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, Parameter):
        return Parameter(**map_tensors(function, vars(value)))
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def to_backend(backend, value):
    """Copies of every tensor in `value`, on the backend's device."""
    return map_tensors(lambda tensor: tensor.detach().to(backend.torch_device, copy=True), value)


def assert_close(actual, expected, tolerance=None):
    """Compares nested results: integers exactly, floats by `tolerance` or that of the actual dtype."""
    actuals, expecteds = [], []
    map_tensors(actuals.append, actual)
    map_tensors(expecteds.append, expected)
    assert len(actuals) == len(expecteds) > 0
    for index, (have, want) in enumerate(zip(actuals, expecteds, strict=True)):
        limit = 0 if not have.is_floating_point() else TOLERANCES[have.dtype] if tolerance is None else tolerance
        error = relative_error(have, want)
        assert error <= limit, f"tensor {index} ({have.dtype}, {tuple(have.shape)}): error {error:.3g} > {limit:.3g}"


def compare_with_reference(backend, op, *args, tolerance=None, **kwargs):
    """Runs `op(backend, *args, **kwargs)` on copies of CPU tensors, with kernels and with references.

    Compares the results and the arguments' final state, and returns the kernels' result on the CPU.
    """
    launches = len(backend.launched)
    outcomes = []
    for each in (backend, ReferenceBackend()):
        own_args, own_kwargs = to_backend(each, (args, kwargs))
        outcomes.append((op(each, *own_args, **own_kwargs), own_args, own_kwargs))
    assert len(backend.launched) > launches, "no kernel ran"
    assert_close(*outcomes, tolerance)
    return map_tensors(torch.Tensor.cpu, outcomes[0][0])
