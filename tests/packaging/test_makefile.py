"""The choices that ``make demo`` makes, with stand-ins for nvidia-smi and for the installed command."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(shutil.which("make") is None, reason="needs make")


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def make(folder, nvidia_smi, *args, check=True):
    for name in ("Makefile", "pyproject.toml", "setup.py", "lsaccel_startup.pth"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "locks", folder / "locks")
    write_script(folder / "tools" / "nvidia-smi", nvidia_smi)
    variables = {"PATH": f"{folder / 'tools'}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(["make", *args], cwd=folder, env=variables, capture_output=True, text=True, check=check)
    return result.stdout if check else result.stderr


@pytest.mark.parametrize(
    ("nvidia_smi", "lock", "extras"),
    [
        ("echo NVIDIA-SMI has failed; exit 9", "cuda13", "fairseq"),
        ("echo 580.65.06, 9.0; echo 580.65.06, 9.0", "cuda13", "fairseq,cuda13"),
        ("echo 535.104.05, 8.0", "cuda12", "fairseq,cuda12"),
        ("echo 580.65.06, 7.0", "cuda12", "fairseq,cuda12"),
    ],
)
def test_torch_and_cupy_match_the_driver_and_the_card(tmp_path, nvidia_smi, lock, extras):
    commands = make(tmp_path, nvidia_smi, "--dry-run", "PYTHON=python3", "demo")
    assert f"--constraints locks/{lock}.txt --editable '.[{extras}]'" in commands


def only_python(folder, minor):
    """Makes every Python that make looks for claim this version."""
    pretend = f"import sys; sys.version_info = (3, {minor}); exec(sys.argv[2])"
    for name in ("python3", *(f"python3.{each}" for each in range(10, 15))):
        write_script(folder / "tools" / name, f'exec "{sys.executable}" -S -c "{pretend}" "$@"')


@pytest.mark.parametrize("minor", [10, 13, 14])
def test_a_supported_python_is_found(tmp_path, minor):
    only_python(tmp_path, minor)
    assert '"python3" -m venv .venv' in make(tmp_path, "exit 9", "--dry-run", "demo")


@pytest.mark.parametrize("setting", [[], ["PYTHON=python3"]])
@pytest.mark.parametrize("minor", [9, 15])
def test_another_python_is_refused_before_anything_is_installed(tmp_path, minor, setting):
    only_python(tmp_path, minor)
    assert "Python 3.10 to 3.14 is needed" in make(tmp_path, "exit 9", "demo", *setting, check=False)
    assert not (tmp_path / ".venv").exists()


@pytest.mark.parametrize("folder", [None, "my corpus", 'it\'s "$(HOME)" `x` *'])
def test_the_corpus_path_arrives_unchanged(tmp_path, folder):
    write_script(tmp_path / ".venv" / "bin" / "lsaccel", r'printf "%s\n" "$@"')
    setting, flags = ([f"CORPUS={folder}"], ["--corpus", folder]) if folder else ([], [])
    output = make(tmp_path, "exit 9", "--silent", "--old-file=.venv/installed-fairseq", "demo", *setting)
    assert output.splitlines() == ["demo", *flags]
