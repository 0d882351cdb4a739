"""The half of the TensorFlow op that needs no TensorFlow, on launches recorded from a TensorFlow step."""

import subprocess
import sys

import pytest

from tests.launcher import recording, replay
from tests.support import stand_in_driver

LAUNCHES = recording.load()
LITERAL, DIMENSION, ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, MINIMUM = range(7)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return replay.build_launcher(tmp_path_factory.mktemp("launcher"))


@pytest.fixture(scope="module")
def card(library):
    card = replay.Card(replay.Launcher(library))
    if card.device.arch < recording.DEVICE.arch:
        pytest.skip("the launches were recorded for sm_80 and later")
    return card


@pytest.mark.gpu
def test_recorded_launches_equal_their_references_on_a_gpu(card):
    for launch in LAUNCHES:
        card.replay(launch)


@pytest.mark.gpu
def test_failures_are_reported_on_a_gpu(card):
    replay.check_failures(card)


def test_recorded_launches_equal_their_references_on_the_stand_in_driver(library, tmp_path):
    environment = stand_in_driver.build(tmp_path)
    command = [sys.executable, "-m", replay.__name__, library]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) == len(LAUNCHES)


@pytest.mark.parametrize(
    ("step", "a", "b", "result"),
    [
        (ADD, 2**31 - 1, 1, 2**31),
        (SUBTRACT, 3, 5, -2),
        (MULTIPLY, 70_000, 32_768, 70_000 * 32_768),
        (FLOOR_DIVIDE, 7, 2, 3),
        (FLOOR_DIVIDE, -7, 2, -4),
        (MINIMUM, 7, 2, 2),
    ],
)
def test_sizes_are_computed_as_python_does(library, step, a, b, result):
    assert replay.Launcher(library).evaluate([DIMENSION, 1, LITERAL, b, step, 0], [0, a]) == [result]


@pytest.mark.parametrize(
    "program", [[ADD, 0], [DIMENSION, 1], [LITERAL, 1, LITERAL, 0, FLOOR_DIVIDE, 0], [LITERAL, 1, LITERAL, 1, 99, 0]]
)
def test_a_broken_size_program_is_an_error(library, program):
    with pytest.raises(RuntimeError):
        replay.Launcher(library).evaluate(program, [5])
