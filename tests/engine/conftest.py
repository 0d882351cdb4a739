from tests.support.stand_in_graphs import graph_device, stand_in_capturer  # noqa: F401
