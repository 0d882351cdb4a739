"""TensorFlow as a backend for ops: the custom op on a GPU, and each op's NumPy reference on the CPU."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.eager import context
from tensorflow.python.saved_model import save_context

from lsaccel.cuda.compiler import Compiler
from lsaccel.cuda.driver import Driver
from lsaccel.cuda.kernel import CPU, Device, Kernel
from lsaccel.errors import UserError
from lsaccel.ops.contract import Call, Size
from lsaccel.tf_ext import library, sizes
from lsaccel.tf_ext.launch import GRID_AXES, Launch, Role

logger = logging.getLogger("lsaccel")

# lsaccel never branches on a tensor, so it needs no AutoGraph, which would take seconds and warn about generators.
autograph.CONVERSION_RULES += (autograph.DoNotConvert("lsaccel"),)


class TensorFlowBackend:
    """What the CPU and GPU paths share. Each supplies its own `execute`.

    Tensors are immutable, so `into` is only a hint. `InOut` of a `VariableVector` updates the variable.
    """

    device: Device

    def execute(self, launch: Launch) -> Sequence[tf.Tensor]:
        """Updates the launch's variables and returns its other outputs."""
        raise NotImplementedError

    def run(self, call: Call) -> list[Any]:
        launch = Launch(call)
        outputs = list(self.execute(launch))
        for output, (shape, _) in zip(outputs, launch.outputs, strict=True):
            sizes.remember_shape(output, shape)
        pending = {Role.VARIABLE: iter(launch.variables), **dict.fromkeys((Role.OUT, Role.IN_OUT), iter(outputs))}
        return [next(pending[role]) for role in map(Role, launch.signature) if role in pending]

    def shape(self, tensor: tf.Tensor) -> tuple[Size, ...]:
        return sizes.shape_of(tensor)

    def dtype(self, tensor: tf.Tensor) -> str:
        return tensor.dtype.base_dtype.name

    def minimum(self, a: Size, b: Size) -> Size:
        return sizes.minimum(a, b)

    def aside(self, *inputs: tf.Tensor) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # TensorFlow computes on a single stream for each GPU

    def matmul(
        self,
        a: tf.Tensor,
        b: tf.Tensor,
        *,
        transpose_a: bool = False,
        transpose_b: bool = False,
        bias: tf.Tensor | None = None,
        into: tf.Tensor | None = None,
        accumulate: bool = False,
    ) -> tf.Tensor:
        product = tf.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)
        if bias is not None:
            product = tf.nn.bias_add(product, bias)
        return into + product if accumulate else product


class ReferenceBackend(TensorFlowBackend):
    """The CPU path."""

    device = CPU

    def execute(self, launch: Launch) -> Sequence[tf.Tensor]:
        written = [Role(role) for role in launch.signature if role in (Role.OUT, Role.IN_OUT, Role.VARIABLE)]
        outputs, variables = iter(launch.outputs), iter(launch.variables)
        dtypes = [next(variables).dtype if role is Role.VARIABLE else next(outputs).dtype for role in written]
        reference = Reference(launch, dtypes)
        tensors = [*launch.program.shapes, *(vector.read() for vector in launch.variables), *launch.inputs]
        results = tf.numpy_function(lambda *arrays: self.compute(reference, arrays), tensors, dtypes)
        results = list(zip(written, tf.nest.flatten(results), strict=True))
        updates = [result for role, result in results if role is Role.VARIABLE]
        for vector, update in zip(launch.variables, updates, strict=True):
            vector.write(update)
        return [result for role, result in results if role is not Role.VARIABLE]

    def compute(self, reference: Reference, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return reference(arrays)


class Reference:
    """A launch as a function from arrays (shapes, variables, then inputs) to the arrays that it writes."""

    def __init__(self, launch: Launch, dtypes: Sequence[tf.DType]) -> None:
        self.call = launch.call._replace(args=(), grid=())  # holding its tensors would keep their graph alive
        self.signature, self.floats, self.code = launch.signature, launch.floats, launch.program.code
        self.shape_count = len(launch.program.shapes)
        self.dtypes = [np.dtype(dtype.as_numpy_dtype) for dtype in dtypes]

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        first_input = self.shape_count + self.signature.count(Role.VARIABLE)
        variables, inputs = iter(arrays[self.shape_count : first_input]), iter(arrays[first_input:])
        numbers = sizes.evaluate(self.code, [size for shape in arrays[: self.shape_count] for size in shape])
        first_rank = GRID_AXES + self.signature.count(Role.INTEGER)
        integers, shapes, floats = iter(numbers[GRID_AXES:first_rank]), iter(numbers[first_rank:]), iter(self.floats)
        args: list[Any] = []
        written: list[np.ndarray] = []
        for role in self.signature:
            if role == Role.READ:
                array = np.asarray(next(inputs))
                args.append(array.astype(_widened(array.dtype), copy=False))
            elif role in (Role.NULL, Role.INTEGER, Role.FLOAT):
                args.append(None if role == Role.NULL else next(integers if role == Role.INTEGER else floats))
            else:
                dtype = _widened(self.dtypes[len(written)])
                if role == Role.OUT:
                    written.append(np.zeros([next(shapes) for _ in range(next(shapes))], dtype))
                else:
                    written.append(np.array(next(variables if role == Role.VARIABLE else inputs), dtype))
                args.append(written[-1])
        with np.errstate(over="ignore", invalid="ignore"):  # loss scaling overflows on purpose
            if all(numbers[:GRID_AXES]):
                self.call.reference(*args)
            return [array.astype(dtype, copy=False) for array, dtype in zip(written, self.dtypes, strict=True)]


def _widened(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype


class CudaBackend(TensorFlowBackend):
    """The GPU path: compiled kernels on TensorFlow's stream. It never falls back."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._library = library.load()
        # The wheels of 2.22 are for CUDA 12 too, but do not say so.
        self._compiler = Compiler(cuda_version=tf.sysconfig.get_build_info().get("cuda_version", "12"))
        self._images: set[str] = set()

    def execute(self, launch: Launch) -> Sequence[tf.Tensor]:
        call = launch.call
        if ("T", "double") in call.kernel.defines:
            raise TypeError("the fused kernels take float32, float16 or bfloat16, not float64: cast the input")
        op = self._library.ops.lsaccel_launch
        if launch.variables:
            handles = [vector.variable.handle for vector in launch.variables]
            op = functools.partial(self._library.ops.lsaccel_update, variables=handles)
        # The program is an input. As an attribute, it would make eager calls build a new op for each batch shape.
        outputs = op(
            program=_host_constant(launch.program.code),
            shapes=launch.program.shapes,
            inputs=launch.inputs,
            Tout=[spec.dtype for spec in launch.outputs],
            image=self._image(call.kernel),
            entry=call.kernel.entry,
            signature=launch.signature,
            floats=launch.floats,
            block=call.block,
            shared_memory=call.shared_memory,
            name=call.kernel.entry,
        )
        return outputs if launch.outputs else []

    def _image(self, kernel: Kernel) -> str:
        name = " ".join([kernel.file, f"sm_{self.device.arch}", *(f"{key}={value}" for key, value in kernel.defines)])
        if name not in self._images:
            self._library.add_image(name, self._compiler.cubin(kernel, self.device.arch))
            self._images.add(name)
        return name


def _host_constant(values: Sequence[int]) -> tf.Tensor:
    return tf.constant(np.array(values, np.int32))


def current_backend() -> TensorFlowBackend:
    """Chooses the path: kernels where TensorFlow would place an op on a GPU, references elsewhere."""
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise UserError(
            "jit_compile=True cannot compile lsaccel's fused kernels. Set jit_compile=False; for XLA on the ops "
            "around them use tf.config.optimizer.set_jit('autoclustering'), which is NeurST's --enable_xla."
        )
    if save_context.in_save_context():
        raise UserError(
            "a SavedModel cannot hold lsaccel's fused kernels. Save a Keras model as a .keras file, "
            "and export a NeurST model with lsaccel neurst --stock."
        )
    requested = "" if tf.executing_eagerly() else tf.constant(0, name="device_probe").device
    place = tf.DeviceSpec.from_string(requested or context.context().device_name)
    on_gpu = place.device_type != "CPU" and tf.config.get_visible_devices("GPU")
    return _backend_on(place.device_index or 0 if on_gpu else None)


@functools.cache
def _backend_on(gpu: int | None) -> TensorFlowBackend:
    if gpu is None:
        logger.warning("lsaccel: on the CPU, ops run their NumPy references; the fused kernels need a GPU")
        return ReferenceBackend()
    backend = CudaBackend(_describe(gpu))
    logger.info("lsaccel: fused CUDA kernels on GPU %d (sm_%d)", gpu, backend.device.arch)
    return backend


def _describe(logical_index: int) -> Device:
    """Asks the driver about the card behind one of TensorFlow's GPUs, without creating a context."""
    cards = [
        int(card.name.rpartition(":")[2])
        for card in tf.config.get_visible_devices("GPU")
        for _ in tf.config.get_logical_device_configuration(card) or [card]
    ]
    # Soft placement sends an op that asks for a missing GPU to the first.
    return Driver().device(cards[logical_index if logical_index < len(cards) else 0])
