"""Report the GPU, driver, compiler and frameworks, say which path training takes and why, and run every
kernel against its reference. Each problem comes with its fix, and makes the exit status 1.

With --compile, fill the kernel cache instead, so that a job starts without compiling. That needs no GPU:

    lsaccel doctor --compile --arch 90 --sizes 1024,8192,16

The cache is in $LSACCEL_CACHE_DIR, or ~/.cache/lsaccel.
"""

from __future__ import annotations

import argparse
import importlib.util
import platform
from collections.abc import Iterator

from lsaccel import __version__
from lsaccel.cli.values import positive_integer
from lsaccel.diagnosis.findings import Finding, Status
from lsaccel.errors import UserError, how_to_install

_FRAMEWORKS = {"torch": ("torch", "fairseq"), "tensorflow": ("TensorFlow", "neurst")}  # name in the report, extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--compile", action="store_true", help="fill the kernel cache, in fp32, fp16 and bf16")
    parser.add_argument(
        "--arch",
        type=lambda text: positive_integer(text.removeprefix("sm_")),
        action="append",
        metavar="N",
        help="compile for sm_N, such as 80 for an A100; may be repeated (default: this machine's cards)",
    )
    parser.add_argument(
        "--sizes",
        type=_sizes,
        action="append",
        metavar="WIDTH,FFN,HEADS",
        help="compile for a model of these sizes; may be repeated (default: the IWSLT, base, big and BART sizes)",
    )


def run(args: argparse.Namespace) -> int:
    if args.compile:
        return _compile(args.arch, args.sizes)
    if args.arch or args.sizes:
        raise UserError("--arch and --sizes say what --compile builds, so they need --compile")
    problems = 0
    for finding in _examine():
        print(finding, flush=True)
        problems += finding.status is Status.PROBLEM
    print(f"\n{problems or 'No'} problem{'' if problems == 1 else 's'} found.")
    return 1 if problems else 0


def _sizes(text: str) -> list[int]:
    sizes = [positive_integer(part) for part in text.split(",")]
    if len(sizes) != 3 or sizes[0] % sizes[2]:
        raise argparse.ArgumentTypeError(f"expected WIDTH,FFN,HEADS, with HEADS dividing WIDTH, not {text!r}")
    return sizes


def _examine() -> Iterator[Finding]:
    from lsaccel.diagnosis import machine
    from lsaccel.diagnosis.probe import probe

    yield Finding(Status.OK, "lsaccel", f"{__version__}, on Python {platform.python_version()}")
    devices, findings = machine.find_cards()
    yield from findings
    yield from machine.check_toolchain(has_gpu=bool(devices))
    yield machine.check_cache()
    installed = [module for module in _FRAMEWORKS if _is_installed(module)]
    for module, (name, extra) in _FRAMEWORKS.items():
        if module in installed:
            yield from probe(module, has_gpu=bool(devices))
        else:
            yield Finding(Status.NOTE, name, "not installed", f"to use it, {how_to_install(extra)}")
    if not installed:
        yield Finding(Status.PROBLEM, "path", "training needs a framework", how_to_install("fairseq"))


def _is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.origin is not None  # a bare folder of that name is not it


def _compile(archs: list[int] | None, all_sizes: list[list[int]] | None) -> int:
    from lsaccel.cuda.compiler import Compiler
    from lsaccel.diagnosis import machine
    from lsaccel.diagnosis.precompile import KNOWN_DEVICES, USUAL_SIZES, precompile
    from lsaccel.ops.catalogue import Sizes

    cards = {device.arch: device for device in machine.find_cards().devices}
    if not (archs or cards):
        raise UserError("there is no GPU here, so name the job's card with --arch: 80 for an A100, 90 for an H100")
    known = KNOWN_DEVICES | cards
    if unknown := set(archs or ()) - set(known):
        raise UserError(f"--arch must be one of {', '.join(map(str, sorted(known)))}, not {min(unknown)}")
    cache = machine.check_cache()
    if cache.status is Status.PROBLEM:
        raise UserError(f"{cache.text}. Run: {cache.fix}")
    compiler = Compiler()
    for arch in archs or cards:
        kernels = precompile(compiler, known[arch], [Sizes(*sizes) for sizes in all_sizes or USUAL_SIZES])
        if compiler.cache.write_failed:
            raise UserError(f"the kernels could not all be saved in {compiler.cache.directory}")
        print(f"sm_{arch}: {len(kernels)} kernels are ready in {compiler.cache.directory}")
    return 0
