"""The hardware and the versions that a set of figures belongs to. It runs in a worker."""

from __future__ import annotations

import contextlib
import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import lsaccel

_PACKAGES = ("fairseq", "transformers", "peft", "bitsandbytes", "cupy-cuda12x", "cupy-cuda13x")


def describe(_: None) -> dict[str, Any]:
    versions = {"lsaccel": lsaccel.__version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = next(names, platform.machine())
    host = {"processor": processor, "cores": len(os.sched_getaffinity(0)), "versions": versions}
    if not torch.cuda.is_available():
        return {"device": processor, "gpus": 0, **host}
    card = torch.cuda.get_device_properties(0)
    sizes = {"gpus": torch.cuda.device_count(), "memory_bytes": card.total_memory}
    return {"device": card.name, "uuid": f"GPU-{card.uuid}", **sizes, **host}
