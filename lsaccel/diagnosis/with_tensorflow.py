"""TensorFlow and NeurST: their versions, the path that training takes, and the kernels on it."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterator

import tensorflow as tf

from lsaccel.cuda.compiler import Compiler
from lsaccel.diagnosis.findings import Finding, Status
from lsaccel.diagnosis.kernel_check import SIZES, Runner, check_kernels, check_references
from lsaccel.diagnosis.precompile import precompile
from lsaccel.ops.contract import Backend


def examine(has_gpu: bool) -> Iterator[Finding]:
    cuda = tf.sysconfig.get_build_info().get("cuda_version")
    yield Finding(Status.OK, "TensorFlow", f"{tf.__version__}, built for {f'CUDA {cuda}' if cuda else 'the CPU'}")
    try:
        yield Finding(Status.OK, "NeurST", importlib.metadata.version("neurst"))
    except importlib.metadata.PackageNotFoundError:
        yield Finding(Status.NOTE, "NeurST", "not installed", "to use it, pip install 'lsaccel[neurst]'")

    from lsaccel.tf_ext.backend import current_backend

    gpus = tf.config.list_physical_devices("GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)  # a job may be running on the card
    with tf.device("/CPU:0"):
        references = _runner(current_backend())
    if not gpus:
        yield _cpu_path(has_gpu)
        yield check_references(references)
        return
    backend = current_backend()
    text = f"TensorFlow trains on the fused CUDA kernels: it sees GPU 0 (sm_{backend.device.arch})"
    yield Finding(Status.OK, "path", text)
    precompile(Compiler(cuda), backend.device, [SIZES])
    yield from check_kernels(_runner(backend), references)


def _runner(backend: Backend) -> Runner:
    return Runner(
        backend,
        upload=lambda array, dtype: tf.constant(array.astype(tf.as_dtype(dtype).as_numpy_dtype)),
        download=lambda tensor: tensor.numpy().astype("float64"),
    )


def _cpu_path(has_gpu: bool) -> Finding:
    text = "TensorFlow trains on the CPU references, because"
    if not has_gpu:
        return Finding(Status.NOTE, "path", f"{text} there is no GPU")
    fix = f"pip install 'tensorflow[and-cuda]=={tf.__version__}' 'lsaccel[cuda12]'"
    return Finding(Status.PROBLEM, "path", f"{text} it cannot load its CUDA libraries", fix)
