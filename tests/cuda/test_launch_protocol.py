"""What `Gpu.launch` asks of the driver, seen by a stand-in for it."""

import os
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "ops" / "planted.cu"
PRELUDE = """
import sys, threading
from cupy_backends.cuda.api import driver
from lsaccel.cuda.kernel import Kernel, TensorMap
from lsaccel.cuda.runtime import Gpu
kernel = Kernel(sys.argv[1], "first", (("T", "float"), ("FAULT", "NONE")))
words = [0x7f0000000010, 0.5, -2**40, 3.0]
"""
ARGS = "args 7f0000000010 0.5 -1099511627776 3"


def driver_calls(environment, script):
    command = [sys.executable, "-c", PRELUDE + script, SOURCE]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr
    return result.stdout.splitlines()


def test_entries_share_a_module_and_arguments_arrive_intact(stand_in_driver):
    script = """
gpu = Gpu(0)
assert gpu.device == (86, 82, 101376, False)
gpu.launch(kernel, (2**31 - 1,), 128, 0, words, 0)
gpu.launch(kernel._replace(entry="second"), (2, 3, 4), 256, 48 * 1024, words, 0x7e0000000000)
assert "torch" not in sys.modules
"""
    assert driver_calls(stand_in_driver, script) == [
        "load",
        f"card 0 grid 2147483647,1,1 threads 128 shared 0 stream 0 {ARGS}",
        f"card 0 grid 2,3,4 threads 256 shared 49152 stream 7e0000000000 {ARGS}",
    ]


def test_any_thread_launches_on_any_card_and_keeps_its_context(stand_in_driver):
    script = """
first, second = Gpu(0), Gpu(1)
driver.ctxSetCurrent(2**40)
second.launch(kernel, (1,), 32, 0, words, 1)
assert driver.ctxGetCurrent() == 2**40
thread = threading.Thread(target=first.launch, args=(kernel, (1, 2), 32, 0, words, 1))
thread.start()
thread.join()
"""
    assert driver_calls(stand_in_driver, script) == [
        "load",
        f"card 1 grid 1,1,1 threads 32 shared 0 stream 1 {ARGS}",
        "load",
        f"card 0 grid 1,2,1 threads 32 shared 0 stream 1 {ARGS}",
    ]


def test_a_tensor_map_is_encoded_once_and_takes_its_arguments_place(stand_in_driver):
    script = """
gpu, matrix = Gpu(0), TensorMap(0x7d0000000100, 300, 512, 16)
for maps in ({0: matrix}, {0: matrix}, {0: TensorMap(0, 0, 0, 16)}, None):
    gpu.launch(kernel, (1,), 32, 0, words, 0, maps)
"""
    launch = "card 0 grid 1,1,1 threads 32 shared 0 stream 0 args {} 0.5 -1099511627776 3"
    assert driver_calls(stand_in_driver, script) == [
        "load",
        "map type 1 rank 2 sizes 512,300 stride 1024 box 64,16 steps 1,1 options 0,3,2,0",
        *map(launch.format, ("7d0000000100", "7d0000000100", "0", "7f0000000010")),
    ]


def test_a_refused_launch_raises_and_names_the_kernel(stand_in_driver):
    script = """
try:
    Gpu(0).launch(kernel, (1,), 32, 200_000, words, 0)
except RuntimeError as error:
    print(error)
"""
    assert f"cannot launch first of {SOURCE} (T=float" in "".join(driver_calls(stand_in_driver, script))
