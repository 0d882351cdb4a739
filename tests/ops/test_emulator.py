"""The emulator catches the faults that it exists to catch."""

from pathlib import Path

import pytest
import torch

from lsaccel.ops.contract import Call, Int, Out, kernel
from tests.support.backends import EmulatedBackend, assert_close, relative_error
from tests.support.emulator import KernelFault

SOURCE = str(Path(__file__).with_name("planted.cu"))
VALUES = torch.arange(201.0)


def run_planted(fault, count=None):
    args = [VALUES, Out((201,), "float32"), count or Int(201)]
    return EmulatedBackend().run(Call(kernel(SOURCE, "planted", "float32", FAULT=fault), (2,), 128, args, None, 512))[0]


def test_a_correct_kernel_passes():
    assert_close(run_planted("NONE"), torch.cat([part + part.sum() for part in VALUES.split(128)]))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("MISSING_BARRIER", "race: argument 1"),
        ("WRITE_OVERRUN", "overrun of argument 1"),
        ("READ_OVERRUN", "overrun of argument 0"),
        ("SHARED_OVERRUN", "overrun of dynamic shared memory"),
        ("MISALIGNED", "misaligned"),
        ("WRITES_INPUT", "read-only argument 0"),
        ("SPLIT_WARP", "deadlock"),
        ("MISSING_ARRIVAL", "deadlock: warps wait"),
    ],
)
def test_a_planted_fault_is_caught(fault, message):
    with pytest.raises(KernelFault, match=message):
        run_planted(fault)


def test_unwritten_memory_is_poison():
    assert run_planted("SKIPS_OUTPUT").isnan().nonzero().tolist() == [[200]]
    assert run_planted("UNSET_SHARED").isnan().all()


def test_arguments_must_match_the_kernels_parameters():
    with pytest.raises(KernelFault, match="takes ppi .* got ppf"):
        run_planted("NONE", count=201.0)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_conversions_match_pytorch_for_every_value_and_tie(name):
    bits = torch.arange(-(2**15), 2**15).short().view(getattr(torch, name)).repeat(2)
    exact = bits[: 2**16].float()
    values = torch.cat([exact * 1.0007, exact / 2 + exact.roll(1) / 2])
    args = [values, Out(bits.shape, name), bits, Out(bits.shape, "float32")]
    call = Call(kernel(SOURCE, "convert", name, FAULT="NONE"), (32, 8, 4), 128, args, None)
    narrowed, widened = EmulatedBackend().run(call)
    assert relative_error(narrowed, values.to(bits.dtype)) == 0
    assert relative_error(widened, bits) == 0
