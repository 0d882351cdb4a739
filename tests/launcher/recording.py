"""The stored launches of one TensorFlow training step. `python -m tests.tf_ext.record_launches` writes them."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Device, Kernel

PATH = Path(__file__).with_name("launches.npz")
# Geometry that suits every card from sm_80 on, with so few multiprocessors that blocks loop.
DEVICE = Device(arch=80, multiprocessors=2, shared_memory=99 * 1024)


class Recorded(NamedTuple):
    """What the op is given, and what the reference wrote. Arrays are in argument order."""

    kernel: Kernel
    signature: str
    block: int
    shared_memory: int
    floats: list
    program: list
    dimensions: list
    inputs: list
    outputs: list

    def description(self):
        return json.dumps([*self[:-2], len(self.inputs), len(self.outputs)])


def save(launches):
    arrays = {"descriptions": np.array([launch.description().encode() for launch in launches])}
    for index, launch in enumerate(launches):
        arrays |= {f"{index}.{at}": array for at, array in enumerate(launch.inputs + launch.outputs)}
    np.savez_compressed(PATH, **arrays)


def load():
    launches = []
    with np.load(PATH) as stored:
        for index, description in enumerate(stored["descriptions"]):
            (file, entry, defines), *fields, inputs, outputs = json.loads(description)
            arrays = [stored[f"{index}.{at}"] for at in range(inputs + outputs)]
            kernel = Kernel(file, entry, tuple(map(tuple, defines)))
            launches.append(Recorded(kernel, *fields, arrays[:inputs], arrays[inputs:]))
    return launches
