"""The functions and Adam against TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf

from lsaccel import tf_ext
from lsaccel.errors import UserError
from tests.tf_ext.models import assert_close, normal, relative_error, with_gradients

TOLERANCES = {tf.float32: 1e-5, tf.float16: 3e-3, tf.bfloat16: 2e-2}
LABELS = tf.constant([[0, 10, 3], [7, 7, 1]])
PADDING = tf.constant([[0, 1, 0, 0, 1], [0, 0, 0, 0, 0]])


def plain_layer_norm(x, gamma, beta):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 0.01) * gamma + beta


def plain_softmax(x):
    allowed = (PADDING[:, None, None, :] == 0) & tf.sequence_mask(tf.range(1, 6), 5)
    return tf.nn.softmax(tf.where(allowed, x, -1e9))


def plain_cross_entropy(logits):
    losses = tf.keras.losses.categorical_crossentropy(tf.one_hot(LABELS, 11), logits, True, label_smoothing=0.2)
    return tf.where(LABELS == 7, 0.0, losses)


CASES = {
    "layer_norm": (lambda *args: tf_ext.layer_norm(*args, 0.01), plain_layer_norm, [(2, 3, 13), (13,), (13,)]),
    "softmax": (lambda x: tf_ext.softmax(x, PADDING, causal=True), plain_softmax, [(2, 3, 5, 5)]),
    "cross_entropy": (lambda x: tf_ext.cross_entropy(LABELS, x, 0.2, 7), plain_cross_entropy, [(2, 3, 11)]),
}


@pytest.mark.parametrize("dtype", TOLERANCES, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("mode", ["eager", "graph", "gradient-outside-graph"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, mode, dtype):
    fused, plain, shapes = CASES[case]
    inputs = [normal(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    signature = [tf.TensorSpec([None] * (len(shape) - 1) + [shape[-1]], dtype) for shape in shapes]
    if mode == "graph":
        actual = tf.function(lambda *args: with_gradients(fused, *args), signature, autograph=False)(*inputs)
    else:
        actual = with_gradients(fused if mode == "eager" else tf.function(fused, signature, autograph=False), *inputs)
    assert_close(actual, with_gradients(plain, *(tf.cast(x, tf.float32) for x in inputs)), TOLERANCES[dtype])


def test_an_empty_batch_gives_zero_gradients():
    y, d_x, d_gamma = with_gradients(tf_ext.layer_norm, tf.zeros([0, 4, 8]), tf.ones([8]))
    assert y.shape == d_x.shape == (0, 4, 8)
    np.testing.assert_array_equal(d_gamma, np.zeros(8))


def test_the_summed_loss_of_many_float16_tokens_is_finite():
    losses = tf_ext.cross_entropy(tf.zeros([15_000], tf.int64), tf.zeros([15_000, 101], tf.float16), 0.1)
    assert float(tf.reduce_sum(losses)) == pytest.approx(15_000 * np.log(101), rel=1e-4)


@pytest.mark.parametrize("graph", [False, True])
def test_dropout_follows_the_global_seed(graph):
    def masks(seed):
        def twice():
            return [with_gradients(lambda x: tf_ext.dropout(x, 0.25), tf.ones([100, 201])) for _ in range(2)]

        tf.random.set_seed(seed)
        function = tf.function(twice, autograph=False) if graph else twice
        pairs = [*function(), *function()]
        for y, d_x in pairs:
            np.testing.assert_array_equal(y.numpy().ravel()[1:] == 0, d_x.numpy().ravel()[1:] == 0)
            np.testing.assert_allclose(np.unique(y), [0, 1 / 0.75], rtol=1e-6)
        return [y.numpy().ravel() != 0 for y, _ in pairs]

    first = masks(1)
    np.testing.assert_array_equal(first, masks(1))
    everything = np.array(first + masks(2))
    np.testing.assert_allclose(everything.mean(axis=1), 0.75, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(everything), np.eye(8), atol=0.035)


def test_replicas_draw_their_own_masks():
    tf.random.set_seed(0)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    results = tf.function(lambda: strategy.run(lambda: tf_ext.dropout(tf.ones([10_000]), 0.5)), autograph=False)()
    assert abs(np.corrcoef(strategy.experimental_local_results(results))[0, 1]) < 0.05


def test_jit_compile_is_refused_with_the_fix():
    with pytest.raises(UserError, match="jit_compile=False"):
        tf.function(tf_ext.layer_norm, jit_compile=True)(normal(2, 8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tf_ext.layer_norm(tf.ones([2, 8], tf.int32)), TypeError, "x must be float32.*int32: use tf.cast"),
        (lambda: tf_ext.layer_norm(normal(2, 8), normal(7)), ValueError, r"gamma must have shape \[width=8\].*\[7\]"),
        (lambda: tf_ext.layer_norm(1.0), ValueError, "last dimension of x"),
        (lambda: tf_ext.dropout(normal(2), 1.5), ValueError, "rate must be at least 0"),
        (lambda: tf_ext.softmax(normal(2, 3, 4), PADDING), ValueError, r"padding must have shape \[batch=2, keys=4\]"),
        (lambda: tf_ext.cross_entropy([0.5], normal(1, 4)), TypeError, "labels must be int32 or int64"),
        (lambda: tf_ext.cross_entropy([0, 1], normal(1, 4)), ValueError, "labels must have shape"),
        (lambda: tf_ext.cross_entropy([4], normal(1, 4)), tf.errors.InvalidArgumentError, "between 0 and 3"),
        (lambda: tf_ext.cross_entropy([0], normal(1, 4), 2.0), ValueError, "label_smoothing"),
        (lambda: tf_ext.cross_entropy([0], normal(1, 4), smooth_over="some"), ValueError, "smooth_over"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_saved_model_that_could_not_load_is_refused(tmp_path):
    module = tf.Module()
    module.norm = tf.function(lambda x: tf_ext.layer_norm(x), [tf.TensorSpec([None, 8])], autograph=False)
    module.norm(normal(2, 8))
    with pytest.raises(UserError, match=r"\.keras file"):
        tf.saved_model.save(module, str(tmp_path))


def test_sizes_known_only_at_run_time_are_checked_too():
    signature = [tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 4])]
    with pytest.raises(tf.errors.InvalidArgumentError, match="labels must have shape"):
        tf.function(lambda labels, logits: tf_ext.cross_entropy(labels, logits), signature)([0, 1], normal(3, 4))
    with pytest.raises(ValueError, match="last dimension of x must be known.*tf.ensure_shape"):
        tf.function(lambda x: tf_ext.layer_norm(x), [tf.TensorSpec([2, None])])(normal(2, 4))


def adam_updates(optimizer, scale=1.0, updates=4):
    variables = [tf.Variable(normal(*shape)) for shape in [(), (1,), (3,), (31, 33), (1025,), (5, 2)]]
    for step in range(updates):
        gradients = [scale * normal(*variable.shape, seed=step + 1) for variable in variables[:-1]]
        gradients.append(tf.IndexedSlices(scale * normal(3, 2, seed=step), tf.constant([1, step, 1]), (5, 2)))
        if scale != 1.0:
            optimizer.get_scaled_loss(tf.constant(0.0))
            gradients = optimizer.get_unscaled_gradients(gradients)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
    return variables


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True, "beta_2": 0.5, "epsilon": 0.1},
        {"clipnorm": 0.5, "epsilon": 0.1, "decay": 0.5},
        {"learning_rate": tf.keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)},
    ],
    ids=["plain", "amsgrad", "clipped", "scheduled"],
)
def test_adam_equals_keras(options):
    options = {"learning_rate": 0.1, **options}
    ours = tf.keras.optimizers.deserialize(tf.keras.optimizers.serialize(tf_ext.Adam(**options)))
    theirs = tf.keras.optimizers.legacy.Adam(**options)
    assert type(ours) is tf_ext.Adam
    assert_close(adam_updates(ours), adam_updates(theirs))
    assert_close(ours.weights, theirs.weights)


@pytest.mark.parametrize("scale", [128.0, 65536.0])
def test_the_loss_scale_does_not_change_a_clipped_update(scale):
    options = {"learning_rate": 0.1, "clipnorm": 0.5, "epsilon": 0.1}
    scaled = tf.keras.mixed_precision.LossScaleOptimizer(tf_ext.Adam(**options), initial_scale=scale)
    assert_close(adam_updates(scaled, scale), adam_updates(tf_ext.Adam(**options)))


def test_an_overflow_leaves_weights_and_moments_alone():
    variable, optimizer = tf.Variable(normal(3)), tf.keras.mixed_precision.LossScaleOptimizer(tf_ext.Adam(0.1))

    @tf.function(autograph=False)
    def step(factor):
        optimizer.minimize(lambda: tf.reduce_sum(variable * factor), [variable])

    step(tf.constant(1.0))
    state = [variable, *(optimizer.inner_optimizer.get_slot(variable, slot) for slot in "mv")]
    before = [each.numpy() for each in state]
    assert relative_error(variable, normal(3)) > 0.01
    step(tf.constant(np.inf))
    np.testing.assert_array_equal([each.numpy() for each in state], before)
    assert optimizer.loss_scale == 2**14


def test_adam_refuses_16_bit_variables():
    variable = tf.Variable(normal(3, dtype=tf.float16))
    with pytest.raises(TypeError, match="float32 variables.*mixed precision"):
        tf_ext.Adam().apply_gradients([(variable * 2, variable)])
