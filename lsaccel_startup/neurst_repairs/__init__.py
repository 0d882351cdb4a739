"""What NeurST 0.1.2 needs in order to run on TensorFlow 2.21 and 2.22. None of its files is edited."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def importing_neurst() -> Iterator[None]:
    if _has_keras_2_built_in():  # an older TensorFlow, which these repairs would break
        yield
        return
    _select_keras_2()
    _restore_removed_modules()
    yield
    _escape_help_texts()
    _repair_callbacks()
    _register_legacy_optimizers()
    _use_keras_loss_scale()
    _restore_update_cycle()
    _support_several_workers()


def _has_keras_2_built_in() -> bool:
    if importlib.util.find_spec("tf_keras"):
        return False
    import tensorflow as tf

    if tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 16):
        raise ImportError("NeurST needs Keras 2, which this TensorFlow lacks. Run: pip install 'lsaccel[neurst]'")
    return True


def _select_keras_2() -> None:
    """Keras 3 rejects NeurST's layers. TensorFlow reads the variable when `tf.keras` is first used."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf

    if not tf.keras.Model.__module__.startswith("tf_keras"):
        raise ImportError(
            "NeurST needs Keras 2, but tf.keras is already Keras 3. "
            "Import neurst before using tf.keras, or set TF_USE_LEGACY_KERAS=1."
        )


def _restore_removed_modules() -> None:
    if sys.version_info >= (3, 12):
        import setuptools  # noqa: F401  (supplies `distutils`, which Python dropped)

    from tensorflow.python import distribute
    from tensorflow.python.distribute import distribute_lib

    # TensorFlow merged this module into `distribute_lib`.
    if not hasattr(distribute, "distribution_strategy_context"):
        distribute.distribution_strategy_context = distribute_lib


def _escape_help_texts() -> None:
    """Two flags have a bare `%` in their help. It crashes --help, and from Python 3.14 on, defining the flag."""
    from neurst.utils.flags_core import Flag

    Flag.help = property(lambda flag: flag._help and re.sub(r"%%|%(?!\()", "%%", flag._help))


def _repair_callbacks() -> None:
    import tensorflow as tf
    from neurst.training import callbacks

    # Writing the graph to TensorBoard takes other arguments now, and NeurST passed an empty graph.
    callbacks.summary_ops_v2 = types.SimpleNamespace(graph=lambda graph, step: None)
    # It imports the backend of TensorFlow's abandoned private copy of Keras.
    callbacks.K = types.SimpleNamespace(**vars(tf.keras.backend), get_graph=lambda: None)


def _register_legacy_optimizers() -> None:
    """NeurST sets the learning rate through `_set_hyper`, which only these classes still have."""
    import tensorflow as tf
    from neurst.utils.registry import REGISTRIES

    optimizers = REGISTRIES["tf"]["optimizer"]
    for name, optimizer in optimizers.items():
        optimizers[name] = getattr(tf.keras.optimizers.legacy, optimizer.__name__, optimizer)


def _use_keras_loss_scale() -> None:
    """NeurST's loss scaling extends the private copy of Keras, whose classes the real one rejects."""
    import tensorflow as tf
    from neurst.training import hvd_utils, training_utils

    scaler = sys.modules[tf.keras.mixed_precision.LossScaleOptimizer.__module__]
    training_utils.RevisedDynamicLossScale = hvd_utils.RevisedDynamicLossScale = scaler._DynamicLossScaleState
    horovod = hvd_utils.HorovodDistributedLossScaleOptimizer
    training_utils.HorovodDistributedLossScaleOptimizer = type(
        horovod.__name__, (scaler.LossScaleOptimizer,), dict(vars(horovod))
    )


def _restore_update_cycle() -> None:
    """From TensorFlow 2.5 on, the trainer ignores `update_cycle` and `freeze_variables`.

    It is sent down its branch for 2.4, with a model class that works today.
    """
    import tensorflow as tf
    from neurst.exps import trainer

    from lsaccel_startup.neurst_repairs.accumulation import AccumulatingModel

    def version(text: str, parse: Any = trainer.LooseVersion) -> Any:
        return parse("2.4" if text == tf.__version__ else text)

    trainer.LooseVersion = version
    trainer.GradAccumKerasModel = AccumulatingModel


def _support_several_workers() -> None:
    from lsaccel_startup.neurst_repairs import workers

    workers.install()
