"""The compiler, its cache, and the errors of a missing or wrong installation."""

import logging
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from lsaccel.cuda import toolchain
from lsaccel.cuda.cache import cache_directory as find_cache_directory
from lsaccel.cuda.compiler import CompileError, Compiler
from lsaccel.cuda.kernel import Kernel
from lsaccel.cuda.runtime import check_driver
from lsaccel.errors import UserError

KERNEL = Kernel("fill.cu", "fill", (("OFFSET", 1),))


@pytest.fixture
def sources(tmp_path, cache_directory, caplog):
    caplog.set_level(logging.INFO, "lsaccel")
    folder = tmp_path / "sources with späce"
    folder.mkdir()
    (folder / "value.cuh").write_text("constexpr int VALUE = 7;")
    (folder / "fill.cu").write_text(
        '#include <value.cuh>\nextern "C" __global__ void fill(int* p) { *p = VALUE + OFFSET; }'
    )
    return folder


def build(sources, kernel=KERNEL, arch=80):
    return Compiler(source_directory=sources).cubin(kernel, arch)


def test_a_kernel_is_compiled_once_for_all_its_entries(sources, caplog):
    assert build(sources) == build(sources, KERNEL._replace(entry="other"))
    assert caplog.messages == ["compiling fill.cu (OFFSET=1) for sm_80"]


def test_the_image_is_a_whole_elf_file(sources):
    cubin = build(sources)
    program_headers, sections, program_count, section_count = struct.unpack_from("<32xQQ8xH2xH", cubin)
    assert cubin.startswith(b"\x7fELF")
    assert len(cubin) >= max(program_headers + 56 * program_count, sections + 64 * section_count)


def test_every_input_is_part_of_the_key(sources, caplog, monkeypatch):
    cubins = [build(sources), build(sources, arch=90), build(sources, KERNEL._replace(defines=(("OFFSET", 2),)))]
    (sources / "value.cuh").write_text("constexpr int VALUE = 70;")
    cubins.append(build(sources))
    (sources / "fill.cu").write_text((sources / "fill.cu").read_text().replace("+", "-"))
    cubins.append(build(sources))
    assert len(set(cubins)) == len(caplog.messages) == 5

    major = Compiler().toolchain.nvrtc_version[0]
    monkeypatch.setattr("cupy_backends.cuda.libs.nvrtc.getVersion", lambda: (major, 99))
    build(sources)
    assert len(caplog.messages) == 6


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-100], lambda data: data[:-1] + b"x"])
def test_a_damaged_file_is_rebuilt(sources, cache_directory, caplog, damage):
    cubin = build(sources)
    (file,) = (cache_directory / "kernels").iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert build(sources) == build(sources) == cubin
    assert len(caplog.messages) == 2


def test_an_unwritable_cache_warns_once_and_still_compiles(sources, cache_directory, caplog):
    cubin = build(sources)
    shutil.rmtree(cache_directory)
    cache_directory.write_text("a file in the folder's place")
    compiler = Compiler(source_directory=sources)
    assert compiler.cubin(KERNEL, 80) == compiler.cubin(KERNEL, 80) == cubin
    assert sum("LSACCEL_CACHE_DIR" in message for message in caplog.messages) == 1


def test_processes_racing_on_a_cold_cache_agree(sources, cache_directory):
    script = f"""
import pathlib, sys
from lsaccel.cuda.compiler import Compiler, Kernel
compiler = Compiler(source_directory=pathlib.Path(sys.argv[1]))
print("ready", flush=True)
sys.stdin.read()
for arch in (75, 80, 90):
    print(compiler.cubin({KERNEL!r}, arch).hex())
"""
    command = [sys.executable, "-c", script, sources]
    workers = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * 4
    for worker in workers:
        worker.stdin.close()
    outputs = []
    for worker in workers:
        with worker:
            outputs.append(worker.stdout.read().split())
    assert len(list((cache_directory / "kernels").iterdir())) == 3
    assert outputs == [[build(sources, arch=arch).hex() for arch in (75, 80, 90)]] * 4


def test_a_compile_error_carries_the_log(sources):
    with pytest.raises(CompileError, match='"OFFSET" is undefined'):
        build(sources, KERNEL._replace(defines=()))


def test_a_card_gets_code_of_its_own_generation_or_a_clear_error():
    compiler = Compiler()
    compiler.toolchain = compiler.toolchain._replace(archs=(75, 80, 86, 120), nvrtc_version=(13, 0))
    assert [compiler.target(arch) for arch in (75, 80, 89, 121)] == [75, 80, 86, 120]
    with pytest.raises(UserError, match=r"sm_70.*lsaccel\[cuda12\]"):
        compiler.target(70)
    with pytest.raises(UserError, match="sm_130.*--upgrade nvidia-cuda-nvrtc"):
        compiler.target(130)


def test_an_integrated_chips_code_serves_only_that_chip():
    compiler = Compiler()
    compiler.toolchain = compiler.toolchain._replace(archs=(70, 72, 80, 86, 87, 100, 101), nvrtc_version=(12, 8))
    assert [compiler.target(arch) for arch in (72, 75, 87, 89, 101, 103)] == [72, 70, 87, 86, 101, 100]
    compiler.toolchain = compiler.toolchain._replace(archs=(80, 86, 100))
    with pytest.raises(UserError, match="sm_101"):
        compiler.target(101)


@pytest.mark.parametrize("major", [12, 13])
def test_missing_cupy_names_the_install_command(monkeypatch, major):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(UserError, match=rf"CuPy, which is not installed.*pip install 'lsaccel\[cuda{major}\]'"):
        Compiler(f"{major}.0")


def test_the_wrong_cupy_names_the_command_that_replaces_it(monkeypatch):
    monkeypatch.setattr("cupy_backends.cuda.api.driver.get_build_version", lambda: 13020)
    with pytest.raises(UserError, match=r"built for CUDA 13.*pip uninstall -y cupy.* && pip install 'lsaccel\[cuda12"):
        Compiler("12.8")


@pytest.mark.parametrize(("needed", "loaded", "removed"), [(12, 13, "nvrtc"), (13, 12, "nvrtc-cu12")])
def test_an_nvrtc_of_the_other_cuda_names_the_command_that_removes_it(monkeypatch, needed, loaded, removed):
    monkeypatch.setattr("cupy_backends.cuda.api.driver.get_build_version", lambda: needed * 1000)
    monkeypatch.setattr("cupy_backends.cuda.libs.nvrtc.getVersion", lambda: (loaded, 2))
    monkeypatch.setattr(toolchain, "_is_installed", lambda name: "nvrtc" in name)
    command = rf"pip uninstall -y nvidia-cuda-{removed} && pip install 'lsaccel\[cuda{needed}\]'"
    with pytest.raises(UserError, match=rf"NVRTC {loaded}.2 was loaded.*{command}"):
        Compiler(f"{needed}.0")


def test_a_framework_for_an_old_cuda_is_refused():
    with pytest.raises(UserError, match="built for CUDA 11.8"):
        Compiler("11.8")


def test_missing_nvrtc_names_the_install_command(monkeypatch):
    def fail():
        raise RuntimeError("libnvrtc.so not found")

    monkeypatch.setattr("cupy_backends.cuda.libs.nvrtc.getVersion", fail)
    with pytest.raises(UserError, match=r"NVRTC.*pip install 'lsaccel\[cuda1"):
        Compiler()


def test_missing_headers_name_the_install_command(monkeypatch):
    monkeypatch.setattr(toolchain, "_headers_beside", lambda library: [])
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda name: None)
    with pytest.raises(UserError, match=r"headers.*pip install 'lsaccel\[cuda1"):
        Compiler()


def test_a_driver_older_than_the_compiler_is_refused():
    check_driver((12, 2), (12, 9))
    check_driver((13, 0), (12, 9))
    with pytest.raises(UserError, match="Upgrade the driver"):
        check_driver((12, 8), (13, 0))


def test_the_cache_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("LSACCEL_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "/scratch")
    assert find_cache_directory() == Path("/scratch/lsaccel")
    monkeypatch.setenv("LSACCEL_CACHE_DIR", "~/kernels")
    assert find_cache_directory() == Path.home() / "kernels"
