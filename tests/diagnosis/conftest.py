from tests.cuda.conftest import stand_in_driver  # noqa: F401
from tests.support.backends import kernel_backend  # noqa: F401
