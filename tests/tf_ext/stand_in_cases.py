"""The custom op in TensorFlow's CUDA build, on the stand-in driver. test_tf_custom_op.py runs these there.

TensorFlow's own kernels compute nothing on it, so values are checked only where ours do all the work.
"""

import collections

import numpy as np
import pytest
import tensorflow as tf
from neurst.layers.layer_utils import dynamic_tensorshape_except_last_dim

from lsaccel import tf_ext
from lsaccel.blocks.embedding import Embedding
from lsaccel.ops.adam import Settings, adam_coefficients
from lsaccel.ops.column_sum import add_partials
from lsaccel.ops.contract import Parameter
from lsaccel.ops.padded_rows import narrow_ids
from lsaccel.ops.table_gradient import add_table_gradient
from lsaccel.tf_ext import adam, backend, padded
from lsaccel.tf_ext.neurst_plugin.criterion import LabelSmoothedCrossEntropy
from tests.support.stand_in_driver import Observer
from tests.tf_ext import models
from tests.tf_ext.models import assert_close

CPU, GPUS = "CPU:0", ("GPU:0", "GPU:1")
OUR_KERNELS = (
    "layer_norm",
    "add_",
    "adam",
    "attention",
    "activation",
    "padded",
    "row_spans",
    "embedding",
    "cross",
    "column",
    "narrow",
    "long_attention",
    "clear_marks",
    "mark_rows",
    "sum_rows",
)


@pytest.fixture
def driver(monkeypatch):
    observer, execute = Observer(), backend.CudaBackend.execute

    def announce(self, launch):
        kernel = launch.call.kernel
        observer.expect(kernel, self._compiler.cubin(kernel, self.device.arch), launch.signature, self.device)
        return execute(self, launch)

    monkeypatch.setattr(backend.CudaBackend, "execute", announce)
    yield observer
    observer.close()
    assert not observer.errors


def on(device, *arrays):
    with tf.device(device):
        return [tf.identity(tf.constant(array)) for array in arrays]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def ours(driver):
    return [event for event in driver.events if event.entry.startswith(OUR_KERNELS)]


def traffic(driver):
    return collections.Counter(event.kind for event in driver.events if event.kind not in ("launch", "load"))


def norm_and_gradients(x, gamma, upstream):
    with tf.GradientTape() as tape:
        tape.watch([x, gamma])
        y = tf_ext.layer_norm(x, gamma, epsilon=0.25)
    return [y, *tape.gradient(y, [x, gamma], upstream)]


def dynamic(function, *shapes):
    return tf.function(function, [tf.TensorSpec(shape) for shape in shapes], autograph=False)


@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("card", [0, 1])
def test_values_and_geometry_follow_the_shapes(driver, graph, card):
    def run(*inputs):
        with tf.device(GPUS[card]):
            return norm_and_gradients(*inputs)

    function = dynamic(run, [None, None, 40], [40], [None, None, 40]) if graph else run
    grids = []
    for shape in [(3, 5, 40), (7, 9, 40)]:
        arrays = normal(*shape), normal(40), normal(*shape)[::-1]
        driver.events.clear()
        actual = function(*on(GPUS[card], *arrays))
        assert [event.entry for event in ours(driver)] == ["layer_norm_forward", "layer_norm_backward", "add_partials"]
        assert {event.card for event in ours(driver)} == {card}
        grids.append(ours(driver)[0].grid[0])
        with tf.device(CPU):
            assert_close(actual, norm_and_gradients(*on(CPU, *arrays)))
    assert grids[0] < grids[1]


def test_it_shares_tensorflows_stream_and_neither_copies_nor_waits(driver):
    function = dynamic(lambda x: tf.sin(tf_ext.layer_norm(tf.cos(x))), [None, 40])
    (x,) = on(GPUS[0], normal(6, 40))
    function(x)
    driver.events.clear()
    function(x)
    launches = [event for event in driver.events if event.kind == "launch"]
    assert [event in ours(driver) for event in launches] == [False, True, False]
    assert len({event.stream for event in launches}) == 1
    assert driver.events[:3] == launches  # what follows is TensorFlow's own wait for a function's results
    assert "PyFunc" not in str(function.get_concrete_function().graph.as_graph_def())


def test_a_long_sequence_of_known_length_takes_the_kernels_for_it(driver):
    with models.float16():
        layer = tf_ext.TransformerEncoderLayer(16, 1, 8)

    (x,) = on(GPUS[0], normal(1, 260, 16).astype(np.float16))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x)
    assert tape.gradient(y, x).shape == x.shape
    entries = [event.entry for event in ours(driver) if "attention" in event.entry]
    assert entries == ["long_attention_forward", "long_attention_backward"]


def test_an_eager_call_copies_nothing(driver):
    (x,) = on(GPUS[0], normal(6, 40))
    tf_ext.layer_norm(x)
    driver.events.clear()
    tf_ext.layer_norm(x)
    assert [event.kind for event in driver.events] == ["launch"]


def test_an_empty_batch_launches_nothing(driver):
    assert tf_ext.layer_norm(*on(GPUS[0], normal(0, 40))).shape == (0, 40)
    assert not ours(driver)


def test_an_updated_tensor_is_copied_only_if_someone_still_needs_it(driver):
    def add(gradient, partials):
        bias = Parameter(gradient, gradient=gradient, filled=True)
        add_partials(backend.current_backend(), partials, [bias])
        return bias.gradient

    gradient, partials = on(GPUS[0], normal(1, 40), normal(1, 40))
    assert_close(add(gradient, partials), 2 * normal(1, 40))
    np.testing.assert_array_equal(gradient, normal(1, 40))
    assert traffic(driver)["copy"] == 1


def test_a_tables_gradient_and_its_marks_are_updated_in_place(driver):
    def add(x, d_y, ids):
        gradient, own = tf_ext.layer_norm(x), backend.current_backend()
        table = Parameter(gradient, gradient=gradient, filled=True)
        add_table_gradient(own, d_y, narrow_ids(own, ids), table)
        return table.gradient

    inputs = on(GPUS[0], normal(1, 40), normal(1, 40), np.zeros(1, np.int64))
    function = tf.function(add, autograph=False)
    assert_close(function(*inputs), tf_ext.layer_norm(inputs[0]).numpy() + normal(1, 40))
    driver.events.clear()
    function(*inputs)
    norm = next(event for event in ours(driver) if event.entry == "layer_norm_forward")
    assert norm.args[6].address == ours(driver)[-1].args[3].address
    assert traffic(driver)["copy"] == 0 and [event.kind for event in driver.events[:5]] == ["launch"] * 5


def test_adam_updates_variables_in_their_own_memory(driver):
    def update(device):
        settings, steps, gradient = on(device, np.array([Settings(0.1, 0.9, 0.99, 1e-3)]), np.array([2]), normal(5, 7))
        with tf.device(device):
            variables = [tf.Variable(values) for values in (normal(5, 7), normal(7, 5).T, normal(5, 7) ** 2)]
            coefficients, _ = adam_coefficients(backend.current_backend(), settings, steps)
            adam._update(coefficients, gradient, *variables)
            driver.events.clear()
            adam._update(coefficients, gradient, *variables)
            adam._update(coefficients, gradient, *variables)
            copies, launches = traffic(driver), ours(driver)
            snapshot = variables[0].read_value()
            adam._update(coefficients, gradient, *variables)
        return [snapshot, *variables], copies, launches

    actual, copies, (first, second) = update(GPUS[0])
    assert not copies and first.args == second.args
    assert_close(actual, update(CPU)[0])


def test_a_token_id_on_either_side_of_the_vocabulary_gives_nan(driver):
    table, ids = on(GPUS[0], normal(5, 8), np.array([[2, -1, 5]]))
    rows = padded.embed(Embedding(Parameter(table), None, 1.0), ids, training=False).numpy()[0]
    np.testing.assert_array_equal(rows[0], normal(5, 8)[2])
    assert np.isnan(rows[1:]).all()


def test_float64_is_refused():
    with pytest.raises(TypeError, match="not float64"):
        tf_ext.layer_norm(*on(GPUS[0], np.ones((2, 8))))


def test_each_replica_launches_in_its_own_context(driver):
    strategy = tf.distribute.MirroredStrategy(GPUS)
    arrays = [normal(3, 40), normal(9, 40)]
    x = strategy.experimental_distribute_values_from_function(
        lambda replica: on(GPUS[replica.replica_id_in_sync_group], arrays[replica.replica_id_in_sync_group])[0]
    )
    results = tf.function(lambda x: strategy.run(tf_ext.layer_norm, (x,)), autograph=False)(x)
    assert sorted(event.card for event in ours(driver)) == [0, 1]
    assert len({event.stream for event in ours(driver)}) == 2
    with tf.device(CPU):
        assert_close(strategy.experimental_local_results(results), [tf_ext.layer_norm(array) for array in arrays])


def training_step(strategy):
    """The model, after one update, and a function that makes another."""
    with strategy.scope():
        model, optimizer = models.build(models.FusedTransformer, {}, "transformer_64_2e_2d_2h_dp0.1"), tf_ext.Adam()
    criterion, batch = LabelSmoothedCrossEntropy({"label_smoothing": 0.1}), models.make_batch()

    def update(batch):
        with tf.GradientTape() as tape:
            loss = criterion.reduce_loss(batch, model(batch, is_training=True))
        optimizer.minimize(loss, model.trainable_weights, tape=tape)

    step = tf.function(lambda batch: strategy.run(update, (batch,)), [models.SIGNATURE], autograph=False)
    step(batch)
    return model, lambda: step(batch)


@pytest.fixture(params=[False, "autoclustering"])
def xla(request):
    tf.config.optimizer.set_jit(request.param)
    yield
    tf.config.optimizer.set_jit(False)


def test_a_whole_training_step_never_reads_back_from_the_gpu(driver, mixed_precision, xla):
    driver.emulate = False
    model, step = training_step(tf.distribute.get_strategy())
    driver.events.clear()
    step()
    entries = collections.Counter(event.entry for event in ours(driver))
    assert entries["adam_update"] == len(model.trainable_weights)
    assert sum(count for entry, count in entries.items() if entry.startswith("attention_forward")) == 6
    assert len({event.stream for event in driver.events if event.kind == "launch"}) == 1
    # NeurST's two ranges of positions go up. Adam's step count is copied, and so is one block of zeros.
    assert traffic(driver) <= collections.Counter(upload=2, copy=2)


def test_mirrored_replicas_make_the_same_launches_on_their_own_cards(driver, mixed_precision):
    driver.emulate = False
    model, step = training_step(tf.distribute.MirroredStrategy(GPUS, tf.distribute.ReductionToOneDevice()))
    driver.events.clear()
    step()
    first, second = (collections.Counter(each.entry for each in ours(driver) if each.card == card) for card in (0, 1))
    assert first == second and first["adam_update"] == len(model.trainable_weights)
    assert len({(event.card, event.stream) for event in ours(driver)}) == 2


def test_decoding_launches_inside_a_loop(driver, mixed_precision):
    driver.emulate = False
    model = models.build(models.FusedTransformer, {}, "transformer_64_1e_1d_2h")

    @tf.function(input_signature=[models.SIGNATURE], autograph=False)
    def decode(batch):
        next_logits, start = model.get_symbols_to_logits_fn(batch, is_training=False, is_inference=True)

        def advance(time, cache):
            cache = dict(cache)
            next_logits(batch["trg"][:, time], cache, time)
            return time + 1, cache

        cache = start["decoder_internal_cache"]
        shapes = tf.nest.map_structure(dynamic_tensorshape_except_last_dim, cache)
        loop = {"loop_vars": (0, cache), "shape_invariants": (tf.TensorShape([]), shapes)}
        return tf.while_loop(lambda time, _: time < 3, advance, **loop)[1]

    assert decode(models.make_batch())["past"][0].shape == (3, 3, 128)
    assert sum(event.entry == "embedding_forward" for event in ours(driver)) == 1 + 3
