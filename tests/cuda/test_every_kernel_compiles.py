"""Every kernel, through NVRTC, for every supported card."""

import re

import pytest

from lsaccel.cuda.compiler import Compiler, describe
from lsaccel.cuda.kernel import SOURCE_DIRECTORY
from lsaccel.diagnosis.precompile import KNOWN_DEVICES
from lsaccel.ops.catalogue import DTYPES, Sizes, list_calls

ARCHS = (70, 75, 80, 86, 89, 90, 100, 120)
BIG, HEADS_OF_128 = Sizes(1024, 4096, 16), Sizes(512, 1024, 4)
ODD, HUGE = Sizes(111, 301, 3), Sizes(8192, 32768, 32)
# Bytes a thread. These cap their registers to keep more blocks resident; nothing else may spill.
SPILL_BUDGETS = {
    "attention_backward": 96,
    "activation_backward": 96,
    "long_attention_forward": 24,
    "long_attention_backward": 80,
    "hopper_attention_backward": 16,
    "fp8_attention_forward": 32,
    "fp8_attention_forward_again": 32,
    "fp8_attention_backward": 64,
    "fp8_attention_backward_again": 80,
    "cast_normed": 8,
    "sum_rows": 8,
    "key_gradients": 64,
}
# What NVRTC 13.0, the locked release, spills beyond that on single cards. The large ones are for heads of 128.
SPILLS_ON_ONE_CARD = {
    75: {"long_attention_backward": 104},
    80: {"attention_backward": 144, "chunk_scores": 8, "trace_back": 8},
    100: {"cast_normed": 24, "draw_token": 12},
    120: {"best_tokens": 4, "cast_normed": 24, "expand_gradient": 16, "long_attention_backward": 144},
}
REGISTERS_PER_BLOCK = 64 * 1024
REPORT = re.compile(
    r"entry function '(?P<entry>\w+)'.*?(?P<spills>\d+) bytes spill stores.*?Used (?P<registers>\d+) registers"
    r"(?:[^\n]*?(?P<shared>\d+) bytes smem)?",
    re.DOTALL,
)


def compile_all(arch, models):
    """Checks that each launch fits the card. Returns the bytes that each entry spills."""
    compiler, device = Compiler(), KNOWN_DEVICES[arch]
    if arch == 70 and compiler.toolchain.nvrtc_version >= (13, 0):
        pytest.skip("only CUDA 12 compiles for sm_70")
    reports, spills = {}, {}
    for dtype, sizes, call in ((*model, call) for model in models for call in list_calls(device, *model)):
        name = describe(call.kernel)
        if arch != 90 and name.startswith("linear_attention/") and (dtype, sizes) != models[0]:
            continue  # these are slow to compile, so one card checks every variant and the others one
        if name not in reports:
            log = compiler.resource_log(call.kernel, arch)
            assert "Performance Loss" not in log, log  # such as Hopper's products not running in the background
            reports[name] = {each["entry"]: each for each in REPORT.finditer(log)}
        report = reports[name][call.kernel.entry]
        assert int(report["shared"] or 0) + call.shared_memory <= device.shared_memory, name
        assert int(report["registers"]) * call.block <= REGISTERS_PER_BLOCK, name
        spills[call.kernel.entry, name] = int(report["spills"])
    return spills


def test_the_catalogue_reaches_every_file_and_entry():
    models = [*((dtype, BIG) for dtype in DTYPES), ("float16", HEADS_OF_128)]
    kernels = {call.kernel for dtype, sizes in models for call in list_calls(KNOWN_DEVICES[90], dtype, sizes)}
    by_file = {kernel.file: kernel for kernel in kernels}
    assert set(by_file) == {str(path.relative_to(SOURCE_DIRECTORY)) for path in SOURCE_DIRECTORY.rglob("*.cu")}
    compiler = Compiler()
    for file, example in by_file.items():
        entries = {each["entry"] for each in REPORT.finditer(compiler.resource_log(example, 90))}
        assert entries <= {kernel.entry for kernel in kernels if kernel.file == file}


@pytest.mark.cards
@pytest.mark.parametrize("arch", ARCHS)
def test_usual_sizes_compile_fit_and_stay_in_registers(arch):
    models = [*((dtype, BIG) for dtype in reversed(DTYPES)), ("float16", HEADS_OF_128)]
    budgets = SPILL_BUDGETS | SPILLS_ON_ONE_CARD.get(arch, {})
    for (entry, name), spilled in compile_all(arch, models).items():
        assert spilled <= budgets.get(entry, 0), f"{entry} of {name} spills {spilled} bytes"


@pytest.mark.cards
def test_odd_sizes_compile_and_fit_the_smallest_card():
    assert compile_all(75, [("float16", ODD), ("float32", HUGE)])
