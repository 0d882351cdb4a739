"""These tests run in an environment with TensorFlow and NeurST, and without torch."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("tensorflow") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    import lsaccel_startup

    lsaccel_startup.install()
    import neurst  # noqa: F401  (first, so that tf.keras is tf-keras)
    import tensorflow as tf

    # Two, for the mirrored strategy.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


@pytest.fixture
def mixed_precision():
    from tests.tf_ext.models import float16

    with float16():
        yield
