"""A kernel that is launched early reads unfinished data unless it waits first."""

import re

import pytest

from lsaccel.cuda.kernel import SOURCE_DIRECTORY


@pytest.mark.parametrize("source", sorted(SOURCE_DIRECTORY.glob("*.cu")), ids=lambda path: path.name)
def test_every_kernel_first_waits_for_the_previous_one(source):
    first_statements = re.findall(r"(?:KERNEL\(|__global__)[^{]*\{[\s\\]*([^;]*);", source.read_text())
    assert set(first_statements) == {"follow_previous_kernel()"}
