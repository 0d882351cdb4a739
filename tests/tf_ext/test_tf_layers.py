"""The Keras layers, against NeurST's and Keras' own."""

import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from neurst.layers import layer_utils
from neurst.layers.common_layers import PositionEmbeddingWrapper
from neurst.layers.transformer_layers import TransformerDecoderLayer, TransformerEncoderLayer

from lsaccel import tf_ext
from tests.tf_ext import keras_translator
from tests.tf_ext.models import assert_close, normal, randomise, relative_error, with_gradients

X, MEMORY, LENGTHS = normal(3, 5, 12), normal(3, 7, 12), tf.constant([7, 1, 4])
IDS = tf.constant([[1, 8, 1], [0, 3, 2]])
_OUR_WORDS = {
    "encdec_attention": "cross_attention",
    "ffn": "feed_forward",
    **{"qkv_transform": "qkv", "q_transform": "query", "kv_transform": "kv", "output_transform": "output"},
    **{"dense1": "expand", "dense2": "output"},
}


def built(layer, *inputs):
    layer(*inputs)
    randomise(layer.weights)
    return layer


def counterparts(stock, fused):
    """Our weights in the order of stock's, which are given our values."""
    ours = []
    for weight in stock.weights:
        _, wrapper, *_, product, kind = weight.name.removesuffix(":0").split("/")
        words = [wrapper.removesuffix("_prepost_wrapper"), *([] if product == "ln" else [product]), kind]
        ours.append(getattr(fused, "_".join(_OUR_WORDS.get(word, word) for word in words)))
        weight.assign(ours[-1])
    assert len(ours) == len(fused.weights)
    return ours


def padding_bias():
    return layer_utils.input_padding_to_bias(1 - tf.sequence_mask(LENGTHS, dtype=tf.float32))


@pytest.mark.parametrize("pre_norm", [True, False])
@pytest.mark.parametrize("causal", [False, True])
def test_the_encoder_layer_equals_neursts(pre_norm, causal):
    fused = built(tf_ext.TransformerEncoderLayer(12, 3, 20, pre_norm=pre_norm), MEMORY)
    stock, bias = TransformerEncoderLayer(12, 3, 20, post_normalize=not pre_norm), padding_bias()[:, None, None]
    bias += layer_utils.lower_triangle_attention_bias(7) * causal
    stock(MEMORY, bias)
    actual = with_gradients(lambda x: fused(x, LENGTHS, causal), MEMORY, weights=counterparts(stock, fused))
    assert_close(actual, with_gradients(lambda x: stock(x, bias), MEMORY, weights=stock.weights))


@pytest.mark.parametrize("pre_norm", [True, False])
def test_the_decoder_layer_equals_neursts(pre_norm):
    def run_stock(x, memory):
        return stock(x, layer_utils.lower_triangle_attention_bias(5), None, memory, padding_bias())

    fused = built(tf_ext.TransformerDecoderLayer(12, 3, 20, "gelu_tanh", pre_norm=pre_norm), X, MEMORY)
    stock = TransformerDecoderLayer(12, 3, 20, "gelu", post_normalize=not pre_norm)
    run_stock(X, MEMORY)
    actual = with_gradients(lambda *inputs: fused(*inputs, LENGTHS), X, MEMORY, weights=counterparts(stock, fused))
    assert_close(actual, with_gradients(run_stock, X, MEMORY, weights=stock.weights))


def test_decoding_equals_teacher_forcing_through_reordering():
    layer = tf_ext.TransformerDecoderLayer(12, 3, 20, dropout=0.5)
    layer.initial_cache(MEMORY)  # builds it
    randomise(layer.weights)
    expected, cache = layer(X, MEMORY, LENGTHS), layer.initial_cache(MEMORY, LENGTHS)
    y, cache = layer.decode(X[:, :2], cache)
    assert_close(y, expected[:, :2])
    x = X
    for position, order in enumerate([[2, 0, 1], [1, 1, 2], [2]], start=2):
        x, expected, cache = tf.nest.map_structure(lambda each, at=order: tf.gather(each, at), (x, expected, cache))
        y, cache = layer.decode(x[:, position : position + 1], cache)
        assert_close(y, expected[:, position : position + 1])


def test_two_forwards_and_two_backwards_share_no_state():
    layer = built(tf_ext.TransformerDecoderLayer(12, 3, 20), X, MEMORY)
    with tf.GradientTape(persistent=True) as tape:
        outputs = [layer(X, MEMORY), layer(MEMORY, X)]
    for output, inputs in [(outputs[0], (X, MEMORY)), (outputs[1], (MEMORY, X)), (outputs[0], (X, MEMORY))]:
        with tf.GradientTape() as alone:
            expected = layer(*inputs)
        assert_close(tape.gradient(output, layer.weights), alone.gradient(expected, layer.weights))


def test_gradients_with_dropout_match_finite_differences():
    rates = {"dropout": 0.3, "attention_dropout": 0.3, "activation_dropout": 0.3}
    layer = tf_ext.TransformerDecoderLayer(12, 3, 20, "gelu", **rates, dtype="float64")
    x, memory, direction = (tf.cast(each, tf.float64) for each in (X, MEMORY, normal(3, 5, 12, seed=1)))
    layer(x, memory)

    def loss(x):
        tf.random.set_seed(3)
        return tf.reduce_sum(tf.sin(layer(x, memory, LENGTHS, training=True)))

    with tf.GradientTape() as tape:
        tape.watch(x)
        value = loss(x)
    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert_close(tf.reduce_sum(tape.gradient(value, x) * direction), slope, 1e-6)


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", None])
def test_the_embedding_and_its_tied_logits(positions):
    def plain():
        x = 2.0 * tf.gather(layer.embeddings, IDS)
        if positions == "sinusoidal":
            x = PositionEmbeddingWrapper.add_sinusoids_timing_signal(x, 4)
        x += layer.position_embeddings[4:7] if positions == "learned" else 0.0
        return tf.matmul(x, layer.embeddings, transpose_b=True)

    layer = built(tf_ext.Embedding(9, 7, positions, 7 if positions == "learned" else None, scale=2.0), IDS)
    actual = with_gradients(lambda: layer.logits(layer(IDS, start=4)), weights=layer.weights)
    assert_close(actual, with_gradients(plain, weights=layer.weights))


def test_the_loss_equals_keras_with_ignored_labels():
    logits = normal(2, 3, 9)
    for reduction in ("auto", "sum", "none"):
        ours = tf_ext.CrossEntropyLoss(ignore_class=1, reduction=reduction)
        theirs = tf.keras.losses.SparseCategoricalCrossentropy(True, ignore_class=1, reduction=reduction)
        assert_close(type(ours).from_config(ours.get_config())(IDS, logits), theirs(IDS, logits))


LAYERS = {
    "encoder": (lambda: tf_ext.TransformerEncoderLayer(12, 3, 20, "silu", 0.1, 0.2, 0.3, False, 0.01), [X]),
    "decoder": (lambda: tf_ext.TransformerDecoderLayer(12, 2, 8, "gelu", 0.1, 0.2, 0.3, True, 0.01), [X, MEMORY]),
    "embedding": (lambda: tf_ext.Embedding(9, 8, "learned", 5, 3.0, 0.2), [IDS]),
    "norm": (lambda: tf_ext.LayerNorm(0.5), [X]),
    "dropout": (lambda: tf_ext.Dropout(0.4), [X]),
    "softmax": (lambda: tf_ext.Softmax(causal=True), [X]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_config_rebuilds_the_layer_in_either_precision(name):
    def run(layer):
        tf.random.set_seed(5)
        return with_gradients(lambda: layer(*inputs, training=True), weights=layer.weights)

    make, inputs = LAYERS[name]
    layer = built(make(), *inputs)
    for policy, tolerance in (("float32", 1e-12), ("mixed_float16", 1e-2), ("mixed_bfloat16", 5e-2)):
        copy = built(type(layer).from_config({**layer.get_config(), "dtype": policy}), *inputs)
        results = run(copy)
        assert [each.dtype for each in results] == [copy.compute_dtype, *["float32"] * len(layer.weights)]
        assert_close(results, run(layer), tolerance)
    assert (relative_error(layer(*inputs), run(layer)[0]) > 0.01) == (name not in ("norm", "softmax"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tf_ext.TransformerEncoderLayer(10, 3, 8), ValueError, "multiple of heads"),
        (lambda: tf_ext.TransformerEncoderLayer(12, 3, 8, "glu"), ValueError, "activation must be one of"),
        (
            lambda: tf_ext.TransformerEncoderLayer(8, 2, 8)(X),
            ValueError,
            r"x must have shape \[batch, length, width=8\]",
        ),
        (lambda: tf_ext.TransformerEncoderLayer(12, 2, 8)(IDS), TypeError, "x must be float32"),
        (
            lambda: tf_ext.TransformerEncoderLayer(12, 2, 8)(X, LENGTHS[:2]),
            ValueError,
            r"lengths must have shape \[batch=3\]",
        ),
        (
            lambda: tf_ext.TransformerEncoderLayer(12, 2, 8)(X, X[..., 0] > 0),
            TypeError,
            "lengths must be int32 or int64",
        ),
        (
            lambda: tf_ext.TransformerDecoderLayer(12, 2, 8)(X, MEMORY[:2]),
            ValueError,
            r"memory must have shape \[batch=3",
        ),
        (lambda: tf_ext.Embedding(8, 4)(IDS), tf.errors.InvalidArgumentError, "token ids must be between 0 and 7"),
        (lambda: tf_ext.Embedding(9, 4, "learned", 2)(IDS), tf.errors.InvalidArgumentError, "max_length=2"),
        (lambda: tf_ext.Embedding(9, 4, "learned"), ValueError, "give max_length"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_model_of_the_layers_trains_and_reloads_under_tf_keras(tmp_path):
    keras_translator.learn_to_copy(str(tmp_path / "model.keras"))


def test_it_does_so_under_keras_3_in_mixed_precision_without_neurst(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TF_USE_LEGACY_KERAS"}
    command = [sys.executable, "-m", keras_translator.__name__, tmp_path / "model.keras"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["keras.src.models.model", "[]"]


def test_lengths_beyond_the_tensor_are_clipped():
    layer = tf_ext.TransformerEncoderLayer(12, 3, 20)
    np.testing.assert_array_equal(layer(X, tf.constant([99, -1, 5])), layer(X, tf.constant([5, 0, 5])))
