"""What can be learnt without a framework: the driver, its cards, the compiler and the cache."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lsaccel.cuda.cache import cache_directory
from lsaccel.cuda.driver import Driver, DriverError
from lsaccel.cuda.kernel import Device
from lsaccel.cuda.toolchain import find_toolchain
from lsaccel.diagnosis.findings import Finding, Status
from lsaccel.errors import UserError

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Cards(NamedTuple):
    devices: list[Device]
    findings: list[Finding]


def find_cards() -> Cards:
    try:
        driver = Driver()
        devices = [driver.device(index) for index in range(driver.device_count())]
    except DriverError as error:
        return Cards([], [_without_gpu(str(error))])
    if not devices:
        return Cards([], [_without_gpu("the NVIDIA driver lists no card")])
    major, minor = driver.version()
    findings = [Finding(Status.OK, "driver", f"supports CUDA {major}.{minor}")]
    if major < 12:
        findings = [findings[0]._replace(status=Status.PROBLEM, fix="install NVIDIA driver 525 or later")]
    for index, device in enumerate(devices):
        text = f"{driver.device_name(index)}, sm_{device.arch}, {driver.device_memory(index) / 2**30:.0f} GiB"
        if device.arch < 80:
            text += "; attention takes the slower general path before sm_80"
        findings.append(Finding(Status.OK if device.arch >= 80 else Status.NOTE, f"GPU {index}", text))
    return Cards(devices, findings)


def _without_gpu(message: str) -> Finding:
    reason, _, command = message.partition(". Run: ")
    if not _has_nvidia_card():
        return Finding(Status.NOTE, "GPU", f"none: {reason}")
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        text = f"none with CUDA_VISIBLE_DEVICES={visible!r}: {reason}"
        return Finding(Status.NOTE, "GPU", text, "unset CUDA_VISIBLE_DEVICES")
    fix = "install the NVIDIA driver, so that nvidia-smi lists the card; start a container with --gpus all"
    return Finding(Status.PROBLEM, "GPU", f"an NVIDIA card is fitted, but {reason}", command or fix)


def _has_nvidia_card() -> bool:
    try:
        return any(
            (slot / "vendor").read_text().startswith(_NVIDIA_VENDOR)
            and (slot / "class").read_text().startswith(_DISPLAY_CLASS)
            for slot in _PCI_DEVICES.iterdir()
        )
    except OSError:
        return False


def check_toolchain(has_gpu: bool) -> Iterator[Finding]:
    try:
        toolchain = find_toolchain()
    except UserError as error:
        # With a GPU, each framework's check fails too, and knows which CUDA to ask for.
        state = str(error).partition(" Run: ")[0]
        yield Finding(Status.NOTE, "CuPy", state if has_gpu else f"{state} The CPU path needs neither it nor NVRTC.")
        return
    major, minor = toolchain.nvrtc_version
    yield Finding(Status.OK, "CuPy", toolchain.cupy_version)
    yield Finding(Status.OK, "NVRTC", f"{major}.{minor}, for sm_{min(toolchain.archs)} to sm_{max(toolchain.archs)}")


def check_cache() -> Finding:
    folder = cache_directory() / "kernels"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        text = f"cannot write to {folder} ({error.strerror}), so kernels that it lacks are compiled in every run"
        return Finding(Status.PROBLEM, "cache", text, "export LSACCEL_CACHE_DIR=/a/writable/folder")
    return Finding(Status.OK, "cache", f"{folder}, {len(list(folder.glob('*.bin')))} compiled kernels")
