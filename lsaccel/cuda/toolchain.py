"""Finds CuPy, NVRTC and the CUDA headers, or says how to install them. None of this needs a driver."""

from __future__ import annotations

import importlib.metadata
from pathlib import Path
from typing import Any, NamedTuple

from lsaccel.errors import UserError

_CUDA_MAJORS = (12, 13)
_CUPY_DISTRIBUTIONS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_NVRTC_DISTRIBUTIONS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


class Toolchain(NamedTuple):
    nvrtc: Any  # CuPy's binding
    cupy_version: str
    nvrtc_version: tuple[int, int]
    archs: tuple[int, ...]
    include_directories: tuple[Path, ...]


def install_command(cuda_major: int | None, replacing: bool = False) -> str:
    """The command that installs CuPy and NVRTC.

    `replacing` first removes what would be in their way: CuPy's builds overwrite each other, and of two NVRTCs only
    one is loaded.
    """
    if cuda_major is None:
        return "pip install 'lsaccel[cuda13]' (for CUDA 12: 'lsaccel[cuda12]')"
    other_nvrtc = [name for major, name in _NVRTC_DISTRIBUTIONS.items() if major != cuda_major]
    installed = [name for name in (*_CUPY_DISTRIBUTIONS, *other_nvrtc) if replacing and _is_installed(name)]
    removal = f"pip uninstall -y {' '.join(installed)} && " if installed else ""
    return f"{removal}pip install 'lsaccel[cuda{cuda_major}]'"


def find_toolchain(cuda_version: str | None = None) -> Toolchain:
    """`cuda_version` is the framework's, such as "12.8". With None, any supported CUDA will do."""
    wanted = int(cuda_version.split(".")[0]) if cuda_version else None
    if wanted is not None and wanted not in _CUDA_MAJORS:
        raise UserError(
            f"lsaccel's kernels need CUDA 12 or 13, but the framework was built for CUDA {cuda_version}. "
            "Install a build of it for CUDA 12 or 13."
        )
    try:
        import cupy
        from cupy_backends.cuda.api import driver
        from cupy_backends.cuda.libs import nvrtc
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if absent else f"does not load ({error.__cause__ or error})"
        command = install_command(wanted, replacing=True)
        raise UserError(f"lsaccel's GPU kernels need CuPy, which {state}. Run: {command}") from error

    built_for = driver.get_build_version() // 1000
    if built_for not in _CUDA_MAJORS or wanted not in (None, built_for):
        raise UserError(
            f"CuPy {cupy.__version__} is built for CUDA {built_for}, but CUDA {wanted or '12 or 13'} is needed. "
            f"Run: {install_command(wanted or _CUDA_MAJORS[0], replacing=True)}"
        )
    fix = f"Run: {install_command(built_for)}"
    try:
        from cuda import pathfinder

        version = tuple(nvrtc.getVersion())
        library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise UserError(f"NVRTC, the run-time CUDA compiler, does not load ({reason}). {fix}") from error
    if version[0] != built_for:
        raise UserError(
            f"NVRTC {version[0]}.{version[1]} was loaded from {library}, but CUDA {built_for} is needed. "
            f"Run: {install_command(built_for, replacing=True)}"
        )

    includes = _headers_beside(Path(library)) if library else []
    if not includes and (found := pathfinder.find_nvidia_header_directory("cudart")):
        includes = [Path(found)]
    if not includes:
        raise UserError(f"The CUDA headers (cuda_fp16.h) are not installed. {fix}")
    # cuda_fp16.h includes <nv/target> from CCCL, which CuPy carries.
    includes.append(Path(cupy.__file__).parent / "_core" / "include" / "cupy" / "_cccl" / "libcudacxx")
    return Toolchain(nvrtc, cupy.__version__, version, tuple(nvrtc.getSupportedArchs()), tuple(includes))


def _headers_beside(nvrtc_library: Path) -> list[Path]:
    """Headers from the same installation as the compiler, where CUDA 12 and 13 are both present."""
    root = nvrtc_library.resolve().parent.parent
    candidates = (root / "include", root.parent / "cuda_runtime" / "include")
    return [directory for directory in candidates if (directory / "cuda_fp16.h").is_file()][:1]


def _is_installed(distribution: str) -> bool:
    try:
        importlib.metadata.distribution(distribution)
    except importlib.metadata.PackageNotFoundError:
        return False
    return True
