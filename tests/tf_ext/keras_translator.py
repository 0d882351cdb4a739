"""A model made of the public layers alone. As a script it trains, saves and reloads under whichever Keras is active."""

import sys

import numpy as np
import tensorflow as tf

from lsaccel import tf_ext


def build_translator():
    source, target = (tf.keras.Input([None], dtype="int64") for _ in range(2))
    lengths = tf.keras.Input([], dtype="int64")
    embedding = tf_ext.Embedding(12, 16, dropout=0.05)
    memory = tf_ext.TransformerEncoderLayer(16, 2, 32, dropout=0.05)(embedding(source), lengths=lengths)
    hidden = tf_ext.TransformerDecoderLayer(16, 2, 32, attention_dropout=0.05)(
        embedding(target), memory, memory_lengths=lengths
    )
    logits = tf.keras.layers.Dense(12)(tf_ext.Dropout(0.05)(tf_ext.LayerNorm()(hidden)))
    return tf.keras.Model([source, lengths, target], logits)


def learn_to_copy(path):
    tf.keras.utils.set_random_seed(0)
    words = np.random.default_rng(0).integers(1, 12, (512, 3))
    inputs = [words, np.full(512, 3), np.pad(words[:, :-1], [(0, 0), (1, 0)])]
    model = build_translator()
    model.compile(optimizer=tf_ext.Adam(0.01), loss=tf_ext.CrossEntropyLoss(0.1))
    model.fit(inputs, words, batch_size=64, epochs=12, verbose=0)
    logits = np.asarray(model(inputs))
    assert (logits.argmax(-1) == words).mean() > 0.9
    model.save(path)
    np.testing.assert_array_equal(tf.keras.models.load_model(path, compile=False)(inputs), logits)


def compare_adam(strategy):
    results = []
    for kind in (tf_ext.Adam, tf.keras.optimizers.Adam):
        tf.keras.utils.set_random_seed(0)
        with strategy.scope():
            model = tf.keras.Sequential([tf.keras.Input([3]), tf.keras.layers.Dense(2)])
            model.compile(optimizer=kind(0.1, amsgrad=True, weight_decay=0.1, clipnorm=1.0), loss="mse")
        model.fit(np.eye(8, 3), np.ones((8, 2)), batch_size=4, epochs=2, shuffle=False, verbose=0)
        results.append(np.concatenate([weight.ravel() for weight in model.get_weights()]))
    np.testing.assert_allclose(*results, rtol=1e-4)


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    compare_adam(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    learn_to_copy(sys.argv[1])
    print(tf.keras.Model.__module__, sorted({"neurst", "torch", "tf_keras"} & set(sys.modules)))
