"""PyTorch, fairseq and transformers: their versions, the path that training takes, and the kernels on it."""

from __future__ import annotations

import importlib.util
import subprocess
import sys
from collections.abc import Iterator

import torch

from lsaccel.cuda.compiler import Compiler
from lsaccel.diagnosis.findings import Finding, Status
from lsaccel.diagnosis.kernel_check import SIZES, Runner, check_kernels, check_references
from lsaccel.diagnosis.precompile import precompile
from lsaccel.engine.backend import DTYPES, TorchBackend, backend_for
from lsaccel.errors import how_to_install


def examine(has_gpu: bool) -> Iterator[Finding]:
    cuda = torch.version.cuda
    text = f"{torch.__version__}, built for {f'CUDA {cuda}' if cuda else 'the CPU'}"
    if torch.__version__ < "2.8":
        yield Finding(Status.PROBLEM, "torch", f"{text}; lsaccel needs 2.8 or later", "pip install --upgrade torch")
        return
    yield Finding(Status.OK, "torch", text)
    yield _check_fairseq()
    yield _check_transformers()

    references = runner(backend_for(torch.empty(0)))
    if not (cuda and torch.cuda.is_available()):
        yield _cpu_path(has_gpu, cuda)
        yield check_references(references)
        return
    # Cards of one architecture run the same code, so one of each is enough.
    indices = reversed(range(torch.cuda.device_count()))
    for index in sorted({torch.cuda.get_device_capability(index): index for index in indices}.values()):
        backend = backend_for(torch.empty(0, device=f"cuda:{index}"))
        text = f"PyTorch trains on the fused CUDA kernels: it sees GPU {index} (sm_{backend.device.arch})"
        yield Finding(Status.OK, "path", text)
        precompile(Compiler(cuda), backend.device, [SIZES])
        yield from check_kernels(runner(backend), references)


def runner(backend: TorchBackend) -> Runner:
    return Runner(
        backend,
        upload=lambda array, dtype: torch.tensor(array).to(backend.torch_device, DTYPES[dtype]),
        download=lambda tensor: tensor.cpu().double().numpy(),
    )


def _cpu_path(has_gpu: bool, cuda: str | None) -> Finding:
    text = "PyTorch trains on the CPU references, because"
    if not has_gpu:
        return Finding(Status.NOTE, "path", f"{text} there is no GPU")
    reason = f"its CUDA {cuda} cannot use this driver" if cuda else "this build of torch has no CUDA"
    fix = "pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/cu126"
    return Finding(
        Status.PROBLEM, "path", f"{text} {reason}", f"{fix} (or the build that pytorch.org lists for the card)"
    )


def _check_fairseq() -> Finding:
    spec = importlib.util.find_spec("fairseq")
    if spec is None or spec.origin is None:
        return Finding(Status.NOTE, "fairseq", "not installed", f"to use it, {how_to_install('fairseq')}")
    # A new interpreter, as fairseq-train gets: it depends on the start-up hook, which this process need not.
    script = "import sys; sys.path = list(filter(None, sys.path)); import fairseq; print(fairseq.__version__)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return Finding(Status.OK, "fairseq", result.stdout.split()[-1])
    reason = result.stderr.strip().rpartition("\n")[2]
    fix = "unset LSACCEL_NO_STARTUP_HOOK, or else, in a clone: uv pip install --reinstall-package lsaccel '.[fairseq]'"
    return Finding(Status.PROBLEM, "fairseq", f"installed, but it does not import: {reason}", fix)


def _check_transformers() -> Finding:
    fix = "pip install 'lsaccel[hf]'"
    spec = importlib.util.find_spec("transformers")
    if spec is None or spec.origin is None:
        return Finding(Status.NOTE, "transformers", "not installed", f"to use it, {fix}")
    try:
        importlib.import_module("lsaccel.hf_ext")
    except Exception as error:  # an old transformers is no fault on a machine that trains with fairseq
        return Finding(Status.NOTE, "transformers", f"lsaccel.hf_ext does not import: {error}", f"to use it, {fix}")
    versions = [importlib.import_module(name).__version__ for name in ("transformers", "accelerate")]
    return Finding(Status.OK, "transformers", "{}, with accelerate {}".format(*versions))
