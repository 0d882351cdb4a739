import pytest
from accelerate.state import AcceleratorState

from tests.support.fp8 import fp8_products  # noqa: F401
from tests.support.stand_in_graphs import graph_device, stand_in_capturer  # noqa: F401


@pytest.fixture(autouse=True)
def fresh_accelerator():
    """Accelerate keeps its precision and its device for the whole process."""
    yield
    AcceleratorState._reset_state(True)
