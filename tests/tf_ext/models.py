"""Small NeurST models, batches and comparisons."""

import contextlib

import numpy as np
import tensorflow as tf
from neurst.models.speech_transformer import SpeechTransformer as StockSpeechTransformer
from neurst.models.transformer import Transformer as StockTransformer
from neurst.utils import compat

from lsaccel.tf_ext.neurst_plugin.models import SpeechTransformer as FusedSpeechTransformer
from lsaccel.tf_ext.neurst_plugin.models import Transformer as FusedTransformer

VOCABULARY = 37
META = {"vocab_size": VOCABULARY, "eos_id": 36, "bos_id": 35, "unk_id": 34, "pad_id": 36}
AUDIO_META = {"audio_feature_dim": 6, "audio_feature_channels": 2}
SIGNATURE = {
    **{name: tf.TensorSpec([None, None], tf.int64) for name in ("src", "trg", "trg_input")},
    **{name: tf.TensorSpec([None], tf.int64) for name in ("src_length", "trg_length")},
}


@contextlib.contextmanager
def float16():
    """What NeurST's --dtype float16 sets."""
    before = compat.CUSTOM_GLOBAL_FLOATX, compat.FLOAT_MIN
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    compat.register_computation_dtype("float16", -6e4)
    try:
        yield
    finally:
        tf.keras.mixed_precision.set_global_policy("float32")
        compat.register_computation_dtype(*before)


def on_both_sides(**options):
    return {f"{side}.{name}": value for side in ("encoder", "decoder") for name, value in options.items()}


NO_DROPOUT = on_both_sides(attention_dropout_rate=0.0, ffn_dropout_rate=0.0, layer_postprocess_dropout_rate=0.0)


def build(kind, options=None, hparams_set="transformer_16_2e_2d_2h_dp0.0"):
    args = {flag.name: flag.default for flag in kind.class_or_method_args()}
    args |= kind.build_model_args_by_name(hparams_set)["model.params"] | (options or {})
    return kind.new(args, META | AUDIO_META, META)


def randomise(weights, seed=0):
    """Biases start at zero and norms at one, which would hide a mix-up between them."""
    generator = np.random.default_rng(seed)
    for weight in weights:
        if weight.trainable:
            centre = 1.0 if "gamma" in weight.name else 0.0
            weight.assign(generator.normal(centre, 0.2, weight.shape).astype(np.float32))


def stock_and_fused(options=None, speech=False):
    if speech:
        options = {**NO_DROPOUT, **(options or {})}
        kinds = StockSpeechTransformer, FusedSpeechTransformer
        stock, fused = (build(kind, options, "speech_transformer_toy") for kind in kinds)
    else:
        stock, fused = build(StockTransformer, options), build(FusedTransformer, options)
    randomise(stock.weights)
    fused.set_weights(stock.get_weights())
    return stock, fused


def make_batch(source_lengths=(7, 3, 1), target_lengths=(2, 5, 4), seed=0):
    generator = np.random.default_rng(seed)
    source, target = (generator.integers(0, 34, (len(each), max(each))) for each in (source_lengths, target_lengths))
    batch = {"src": source, "src_length": source_lengths, "trg": target, "trg_length": target_lengths}
    batch["trg_input"] = np.concatenate([np.full((len(target), 1), META["bos_id"]), target[:, :-1]], axis=1)
    return {name: tf.constant(values, tf.int64) for name, values in batch.items()}


def make_speech_batch(frames=(29, 13, 4, 1), target_lengths=(2, 5, 4, 3)):
    """The padded frames hold noise, which the convolutions read in stock too."""
    return make_batch(frames, target_lengths) | {"src": normal(len(frames), max(frames), *AUDIO_META.values())}


def logits_loss_and_gradients(model, criterion, batch):
    with tf.GradientTape() as tape:
        logits = model(dict(batch), is_training=True)
        loss = criterion({"label_smoothing": 0.1}).reduce_loss(batch, logits)
    return [logits, loss, *map(tf.convert_to_tensor, tape.gradient(loss, model.trainable_weights))]


def normal(*shape, dtype=tf.float32, seed=0):
    return tf.cast(np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32), dtype)


def relative_error(actual, expected):
    actual, expected = (np.asarray(tf.convert_to_tensor(each)).astype(np.float64) for each in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0)


def assert_close(actual, expected, tolerance=1e-5):
    for index, pair in enumerate(zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True)):
        assert relative_error(*pair) < tolerance, f"tensor {index}"


def with_gradients(function, *inputs, weights=()):
    """The output, and the gradients of the inputs and weights under an uneven upstream gradient."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        output = function(*inputs)
    upstream = tf.cast(tf.reshape(tf.sin(tf.range(tf.size(output), dtype=tf.float32)), tf.shape(output)), output.dtype)
    return [output, *map(tf.convert_to_tensor, tape.gradient(output, [*inputs, *weights], upstream))]
