import pytest
import torch

from tests.support.fp8 import fp8_products  # noqa: F401
from tests.support.stand_in_graphs import graph_device  # noqa: F401


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return torch.device(request.param)
