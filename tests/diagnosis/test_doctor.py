import os
import re
import subprocess
import sys

import pytest

from lsaccel.cli.main import main
from lsaccel.cuda.compiler import Compiler
from lsaccel.diagnosis import machine
from lsaccel.diagnosis.findings import Status
from lsaccel.diagnosis.precompile import KNOWN_DEVICES
from lsaccel.diagnosis.probe import probe
from lsaccel.ops.catalogue import DTYPES, SAMPLES, Sizes, list_calls

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def doctor(*args, **environment):
    command = [sys.executable, "-m", "lsaccel", "doctor", *args]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    return result.returncode, result.stdout + result.stderr


def package(folder, name, source):
    (folder / name).mkdir()
    (folder / name / "__init__.py").write_text(source)
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_a_machine_without_a_gpu_is_healthy(cache_directory):
    status, report = doctor(**NO_GPU)
    assert status == 0, report
    for subject in ("lsaccel", "CuPy", "NVRTC", "cache", "torch", "fairseq", "transformers"):
        assert re.search(rf"^ok +{subject} ", report, re.MULTILINE), report
    assert "trains on the CPU references, because there is no GPU" in report and "TensorFlow" in report
    assert report.endswith("No problems found.\n")


def test_each_problem_is_counted_and_has_a_fix(stand_in_driver, tmp_path):
    import torch

    if torch.version.cuda:
        pytest.skip("needs a build of torch without CUDA")
    path = package(tmp_path, "fairseq", "raise ValueError('mutable default')")
    package(tmp_path, "tensorflow", "import os; print('a stray line'); os.abort()")
    (tmp_path / "file").touch()
    status, report = doctor(**stand_in_driver, PYTHONPATH=path, LSACCEL_CACHE_DIR=str(tmp_path / "file"))
    assert status == 1 and report.endswith("4 problems found.\n"), report
    assert "Stand-in 1, sm_86, 24 GiB" in report and "supports CUDA 13.0" in report
    problems = dict(re.findall(r"^PROBLEM +(\w+) +(.*\n(?: .*\n)*)", report, re.MULTILINE))
    assert all("fix: " in text for text in problems.values())
    assert "LSACCEL_CACHE_DIR" in problems["cache"] and "mutable default" in problems["fairseq"]
    assert "has no CUDA" in problems["path"] and "status -6" in problems["tensorflow"]


def test_an_error_that_would_stop_training_is_reported_with_its_command(tmp_path, monkeypatch):
    package(tmp_path, "cupy", "raise ImportError('libcudart is missing')")
    package(tmp_path, "torch", "from lsaccel.cuda.compiler import Compiler; Compiler('12.8')")
    monkeypatch.syspath_prepend(tmp_path)
    (finding,) = probe("torch", has_gpu=True)
    assert finding.status is Status.PROBLEM and "libcudart is missing" in finding.text
    assert finding.fix.endswith("pip install 'lsaccel[cuda12]'")


def test_a_card_without_a_driver_is_a_problem(tmp_path, monkeypatch):
    def no_driver():
        raise machine.DriverError("no driver")

    monkeypatch.setattr(machine, "Driver", no_driver)
    monkeypatch.setattr(machine, "_PCI_DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert machine.find_cards().findings[0].status is Status.NOTE
    (tmp_path / "slot").mkdir()
    (tmp_path / "slot" / "vendor").write_text("0x10de\n")
    (tmp_path / "slot" / "class").write_text("0x030200\n")
    assert machine.find_cards().findings[0].status is Status.PROBLEM


@pytest.mark.cards
def test_compile_fills_the_cache_for_the_cards_present(stand_in_driver, cache_directory, monkeypatch):
    status, output = doctor("--compile", "--sizes", "96,200,3", **stand_in_driver)
    files = list((cache_directory / "kernels").iterdir())
    assert status == 0 and f"sm_86: {len(files)} kernels are ready" in output, output
    monkeypatch.delattr(Compiler, "_compile")
    compiler = Compiler()
    for dtype in DTYPES:
        for call in list_calls(KNOWN_DEVICES[86], dtype, Sizes(96, 200, 3)):
            assert call.kernel.entry.encode() in compiler.cubin(call.kernel, 86)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--compile"], "name the job's card with --arch"),
        (["--compile", "--arch", "sm_55"], "--arch must be one of 70, 75"),
        (["--compile", "--arch", "90"], "LSACCEL_CACHE_DIR"),
        (["--arch", "90"], "need --compile"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(args, message, cache_directory, monkeypatch, capsys):
    cache_directory.touch()
    monkeypatch.setattr(machine, "find_cards", lambda: machine.Cards([], []))
    assert main(["doctor", *args]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("sizes", ["512,2048", "512,2048,7", "512,0,8", "big"])
def test_bad_sizes_are_refused(sizes, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["doctor", "--compile", "--sizes", sizes])
    assert "--sizes: expected" in capsys.readouterr().err


@pytest.mark.gpu
def test_every_kernel_is_checked_on_a_gpu():
    status, report = doctor()
    assert status == 0 and "PyTorch trains on the fused CUDA kernels" in report, report
    assert report.count("matches its reference") >= len(SAMPLES)
