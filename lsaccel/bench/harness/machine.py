"""The hardware and the versions that a set of figures belongs to. A task for a worker."""

from __future__ import annotations

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import lsaccel
from lsaccel.cuda.cache import cache_directory

_PACKAGES = ("fairseq", "transformers", "triton", "cupy-cuda12x", "cupy-cuda13x", "numpy")


def rehearse(_: None) -> None:
    """There is nothing to compile."""


def measure(_: None) -> dict[str, Any]:
    versions = {"lsaccel": lsaccel.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    processor = _processor()
    host = {"processor": processor, "cores": len(os.sched_getaffinity(0)), "versions": versions}
    if not torch.cuda.is_available():
        return {"device": processor, "gpus": 0, **host}
    card = torch.cuda.get_device_properties(0)
    versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return {
        "device": card.name,
        "gpus": torch.cuda.device_count(),
        "uuid": f"GPU-{card.uuid}" if hasattr(card, "uuid") else None,
        "memory_bytes": card.total_memory,
        "kernel_cache_was_empty": not any(cache_directory().rglob("*-sm_*.bin")),
        **host,
    }


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
