"""Drives the TensorFlow op's launcher with no framework at all. As a script it replays on the stand-in driver."""

import ctypes
import subprocess
import sys
from pathlib import Path

import numpy as np

import lsaccel
from lsaccel.cuda.compiler import Compiler, describe
from lsaccel.cuda.driver import Driver
from tests.launcher import recording

TOLERANCES = {"float16": 4e-3, "float32": 4e-3, "float64": 1e-12}  # float32 holds sums over float16 too
_GRID_AXES = 3
_NON_BLOCKING = 1


def build_launcher(folder):
    headers, library = Path(lsaccel.__file__).parent / "tf_ext" / "native", folder / "launcher.so"
    source = Path(__file__).with_name("bindings.cc")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{headers}"]
    subprocess.run(["g++", *flags, source, "-o", library, "-ldl"], check=True)
    return library


class Launcher:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))

    def call(self, name, *arguments):
        function = getattr(self.library, name)
        function.restype = ctypes.c_char_p
        if message := function(*arguments):
            raise RuntimeError(message.decode())

    def evaluate(self, program, dimensions):
        sizes, count = (ctypes.c_int64 * len(program))(), ctypes.c_size_t()
        operands = (*_span(ctypes.c_int32, program), *_span(ctypes.c_int32, dimensions))
        self.call("evaluate", *operands, sizes, ctypes.byref(count))
        return sizes[: count.value]


def _span(kind, values):
    return (kind * len(values))(*values), ctypes.c_size_t(len(values))


class Card:
    """Memory and a stream of its own on the first GPU. No context is current while the launcher runs."""

    def __init__(self, launcher, observer=None):
        self.launcher, self.observer = launcher, observer
        self.driver, self.compiler, self.cuda = Driver(), Compiler(), ctypes.CDLL("libcuda.so.1")
        self.device, self.context = self.driver.device(0), self.driver.primary_context(0)
        self.stream = ctypes.c_void_p()
        self._call("cuStreamCreate", ctypes.byref(self.stream), _NON_BLOCKING)

    def replay(self, launch):
        """Runs a recorded launch, and checks what it writes against the reference."""
        sizes = self.launcher.evaluate(launch.program, launch.dimensions)
        shapes = iter(sizes[_GRID_AXES + launch.signature.count("i") :])
        inputs, outputs = iter(launch.inputs), iter(launch.outputs)
        pointers, written = [], []
        for role in launch.signature:
            if role == "o":
                expected = next(outputs)
                assert tuple(next(shapes) for _ in range(next(shapes))) == expected.shape
                pointers.append(self.upload(np.full(expected.nbytes, 0xFF, np.uint8)))
                written.append((pointers[-1], expected))
            elif role in "ruv":
                pointers.append(self.upload(next(inputs)))
                written += [] if role == "r" else [(pointers[-1], next(outputs))]
        self.launch(self.add_image(launch), launch, sizes, pointers)
        for index, (pointer, expected) in enumerate(written):
            _compare(self.download(pointer, expected), expected, f"{launch.kernel.entry}, output {index}")
        for pointer in pointers:
            self._call("cuMemFree_v2", pointer)

    def add_image(self, launch):
        name, cubin = describe(launch.kernel).encode(), self.compiler.cubin(launch.kernel, self.device.arch)
        self.launcher.library.add_image(name, cubin, ctypes.c_size_t(len(cubin)))
        if self.observer:
            self.observer.expect(launch.kernel, cubin, launch.signature, self.device)
        return name

    def launch(self, image, launch, sizes, pointers):
        names = (image, launch.kernel.entry.encode(), launch.signature.encode())
        spans = (
            *_span(ctypes.c_float, launch.floats),
            *_span(ctypes.c_int64, sizes),
            *_span(ctypes.c_void_p, pointers),
        )
        self.launcher.call("launch", *names, launch.block, launch.shared_memory, self.stream, *spans)

    def upload(self, array):
        """Through a second buffer, so that the launcher's own copy runs too."""
        array, size = np.ascontiguousarray(array), ctypes.c_size_t(array.nbytes)
        staged, pointer = ctypes.c_void_p(), ctypes.c_void_p()
        for each in (staged, pointer):
            self._call("cuMemAlloc_v2", ctypes.byref(each), size)
        self._call("cuMemcpyHtoDAsync_v2", staged, ctypes.c_void_p(array.ctypes.data), size, self.stream)
        self.launcher.call("copy", self.stream, pointer, staged, size)
        self._call("cuStreamSynchronize", self.stream)
        self._call("cuMemFree_v2", staged)
        return pointer

    def download(self, pointer, like):
        array = np.empty_like(like, order="C")
        size = ctypes.c_size_t(array.nbytes)
        self._call("cuMemcpyDtoHAsync_v2", ctypes.c_void_p(array.ctypes.data), pointer, size, self.stream)
        self._call("cuStreamSynchronize", self.stream)
        return array

    def _call(self, name, *arguments):
        with self.driver.using(self.context):
            assert getattr(self.cuda, name)(*arguments) == 0, name


def _compare(actual, expected, label):
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, label)
        return
    if expected.ndim == 2 and expected.dtype == np.float32 and not expected[1:].any():
        actual, expected = actual.sum(axis=0), expected[0]  # partial sums, which a reference leaves in the first row
    error = np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected.astype(np.float64))
    assert error < TOLERANCES[expected.dtype.name], f"{label}: relative error {error}"


def check_failures(card):
    """A launch that cannot run says why, and an empty one does nothing."""
    launch = recording.load()[0]
    image, sizes = card.add_image(launch), card.launcher.evaluate(launch.program, launch.dimensions)
    pointers = [None] * len(launch.signature)
    card.launch(image, launch, [0, *sizes[1:]], pointers)
    for arguments, message in [
        ((b"absent", launch, sizes), "was not compiled in this process"),
        ((image, launch, [2**31, *sizes[1:]]), "grid out of range"),
        ((image, launch._replace(shared_memory=2**20), sizes), "CUDA failed in reserving shared memory"),
    ]:
        try:
            card.launch(*arguments, pointers)
        except RuntimeError as error:
            assert message in str(error), error
        else:
            raise AssertionError(f"no error: {message}")


if __name__ == "__main__":
    from tests.support.stand_in_driver import Observer

    observer = Observer()
    card = Card(Launcher(sys.argv[1]), observer)
    try:
        for recorded in recording.load():
            card.replay(recorded)
    finally:
        print(*observer.errors, file=sys.stderr)
    check_failures(card)
    print(sum(event.kind == "launch" for event in observer.events))
