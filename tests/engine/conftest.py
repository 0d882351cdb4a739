from tests.support.fp8 import fp8_products  # noqa: F401
from tests.support.stand_in_graphs import graph_device, stand_in_capturer  # noqa: F401
