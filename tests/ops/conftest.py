from tests.support.backends import kernel_backend  # noqa: F401
