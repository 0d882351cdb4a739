"""Records the launches of a float16 NeurST training step, for tests/launcher to replay where TensorFlow is absent.

Run it after changing a kernel's arguments or geometry: python -m tests.tf_ext.record_launches
"""

from unittest import mock

import neurst  # noqa: F401  (first, so that tf.keras is tf-keras)
import numpy as np
import tensorflow as tf

from lsaccel import tf_ext
from lsaccel.tf_ext import backend
from lsaccel.tf_ext.neurst_plugin.criterion import LabelSmoothedCrossEntropy
from tests.launcher import recording
from tests.tf_ext import models

_LARGEST_BYTES = 40_000  # keeps the file small: Adam is recorded on vectors, not on matrices


class _Recorder(backend.ReferenceBackend):
    """Keeps the first launch of each kind, in the order of tracing, with its reference."""

    device = recording.DEVICE

    def __init__(self):
        self.kinds, self.results = {}, {}

    def execute(self, launch):
        self.kinds.setdefault(_kind(launch.call, launch.signature))
        return super().execute(launch)

    def compute(self, reference, arrays):
        outputs = reference(arrays)
        call, shapes = reference.call, arrays[: reference.shape_count]
        inputs = [np.array(array) for array in _in_argument_order(reference, arrays)]
        if max(array.nbytes for array in inputs + outputs) <= _LARGEST_BYTES:
            dimensions = [int(size) for shape in shapes for size in shape]
            fields = (call.kernel, reference.signature, call.block, call.shared_memory, reference.floats)
            launch = recording.Recorded(*fields, list(map(int, reference.code)), dimensions, inputs, outputs)
            self.results.setdefault(_kind(call, reference.signature), (launch, reference, shapes))
        return outputs


def _kind(call, signature):
    return call.kernel, signature


def _in_argument_order(reference, arrays):
    first_input = reference.shape_count + reference.signature.count("v")
    variables, inputs = iter(arrays[reference.shape_count : first_input]), iter(arrays[first_input:])
    return [next(variables if role == "v" else inputs) for role in reference.signature if role in "ruv"]


def record():
    """Each kind of launch, with a function that runs today's reference on other inputs."""
    recorder = _Recorder()
    with models.float16(), mock.patch.object(backend, "_backend_on", lambda gpu: recorder):
        tf.keras.utils.set_random_seed(0)
        model = models.build(models.FusedTransformer, {}, "transformer_64_1e_1d_2h_dp0.1")
        criterion, optimizer = LabelSmoothedCrossEntropy({"label_smoothing": 0.1}), tf_ext.Adam(0.1)

        @tf.function(input_signature=[models.SIGNATURE], autograph=False)
        def step(batch):
            with tf.GradientTape() as tape:
                loss = 64 * criterion.reduce_loss(batch, model(batch, is_training=True))
            optimizer.minimize(loss, model.trainable_weights, tape=tape)

        step(models.make_batch((11, 3, 1), (2, 6, 4)))
    assert set(recorder.results) == set(recorder.kinds)
    return [_with_rerun(*recorder.results[kind]) for kind in recorder.kinds]


def _with_rerun(launch, reference, shapes):
    def rerun(inputs):
        pairs = list(zip((role for role in launch.signature if role in "ruv"), inputs, strict=True))
        return reference([*shapes, *(x for role, x in pairs if role == "v"), *(x for role, x in pairs if role != "v")])

    return launch, rerun


if __name__ == "__main__":
    launches = [launch for launch, _ in record()]
    recording.save(launches)
    print(f"wrote {len(launches)} launches to {recording.PATH}")
