"""The lock files agree with pyproject.toml, and each names one CUDA. Nothing is downloaded."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

tomllib = pytest.importorskip("tomllib")

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {
    "cuda13": ("fairseq", "hf", "dev", "cuda13"),
    "cuda12": ("fairseq", "hf", "dev", "cuda12"),
    "tensorflow": ("neurst", "cuda12"),
}
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")


def applying(lines, python):
    platform = {"python_version": python, "python_full_version": f"{python}.5", "sys_platform": "linux"}
    requirements = (Requirement(line) for line in lines if not line.startswith("#"))
    return [each for each in requirements if each.marker is None or each.marker.evaluate(platform)]


def pins(lock, python):
    versions = {}
    for requirement in applying((ROOT / "locks" / f"{lock}.txt").read_text().splitlines(), python):
        (pin,) = requirement.specifier  # A URL or a path has none, and an option such as --index-url does not parse.
        assert pin.operator == "=="
        versions[requirement.name] = pin.version
    return versions


@pytest.mark.parametrize("lock", EXTRAS)
def test_every_requirement_is_pinned_within_its_bounds(lock):
    declared = PROJECT["dependencies"] + [
        line for name in EXTRAS[lock] for line in PROJECT["optional-dependencies"][name]
    ]
    for python in PYTHONS:
        pinned = pins(lock, python) | {"lsaccel": "0"}
        for requirement in applying(declared, python):
            version = pinned.get(canonicalize_name(requirement.name))
            assert version and version in requirement.specifier, f"{requirement} on Python {python}: run `make lock`"


@pytest.mark.parametrize(("lock", "major"), [("cuda13", 13), ("cuda12", 12), ("tensorflow", 12)])
def test_a_lock_holds_one_cuda(lock, major):
    for python in PYTHONS:
        pinned = pins(lock, python)
        assert [name for name in pinned if name.startswith("cupy")] == [f"cupy-cuda{major}x"]
        # torch brings cuBLAS for its own CUDA.
        parts = ("nvidia-cuda-nvrtc", "nvidia-cuda-runtime", "nvidia-cublas", "cuda-bindings")
        assert {version.split(".")[0] for name, version in pinned.items() if name.startswith(parts)} == {str(major)}
