"""The fused model and criterion against stock NeurST's, from the same weights."""

import numpy as np
import pytest
import tensorflow as tf
from neurst.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropy as StockCriterion
from neurst.layers.quantization import QuantLayer
from neurst.layers.search import build_search_layer

from lsaccel.errors import UserError
from lsaccel.tf_ext import Adam
from lsaccel.tf_ext.neurst_plugin.criterion import LabelSmoothedCrossEntropy as FusedCriterion
from tests.tf_ext import models
from tests.tf_ext.models import (
    assert_close,
    logits_loss_and_gradients,
    make_batch,
    on_both_sides,
    relative_error,
    stock_and_fused,
)

OPTIONS = {
    "default": {},
    "post-norm": on_both_sides(post_normalize=True, layer_postprocess_epsilon=0.1),
    "all-tied": {"modality.share_source_target_embedding": True, **on_both_sides(ffn_activation="gelu")},
    "untied": {"modality.share_embedding_and_softmax_weights": False, **on_both_sides(ffn_activation="tanh")},
    "learned-positions": {"modality.timing": "emb", **on_both_sides(ffn_activation="gelu_nonapprox")},
    "stored-sinusoids": {"modality.timing": {"timing": "sinusoids", "sinusoids_as_variable": True}},
    "monotonic": {"encoder.attention_monotonic": True, "modality.timing": None},
    "odd-sizes": {"modality.source.dim": 15, "encoder.hidden_size": 15, "encoder.num_attention_heads": 3},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_logits_loss_and_every_gradient_equal_stocks(options):
    stock, fused = stock_and_fused(options)
    assert [(w.name, w.shape, w.trainable) for w in fused.weights] == [
        (w.name, w.shape, w.trainable) for w in stock.weights
    ]
    expected = logits_loss_and_gradients(stock, StockCriterion, make_batch())
    assert_close(logits_loss_and_gradients(fused, FusedCriterion, make_batch()), expected, 2e-5)


def test_float16_is_as_near_to_float32_as_stocks_is():
    options = on_both_sides(ffn_activation="gelu")  # ReLU's gradient jumps where rounding changes a sign
    exact = logits_loss_and_gradients(stock_and_fused(options)[0], StockCriterion, make_batch())
    with models.float16():
        stock, fused = stock_and_fused(options)
        theirs = logits_loss_and_gradients(stock, StockCriterion, make_batch())
        ours = logits_loss_and_gradients(fused, FusedCriterion, make_batch())
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    assert max(map(relative_error, ours, exact)) < 2 * max(map(relative_error, theirs, exact)) < 0.05


def test_ten_updates_in_one_graph_with_changing_shapes_equal_stocks():
    def train(model, criterion, optimizer):
        # Epsilon keeps the keys' biases, whose true gradient is zero, from following rounding noise.
        criterion, optimizer = criterion({"label_smoothing": 0.1}), optimizer(1e-2, beta_2=0.98, epsilon=1e-4)

        @tf.function(input_signature=[models.SIGNATURE], autograph=False)
        def update(batch):
            with tf.GradientTape() as tape:
                loss = criterion.reduce_loss(batch, model(batch, is_training=True))
            optimizer.minimize(loss, model.trainable_weights, tape=tape)
            return loss

        losses = [update(make_batch((3 + step, 2), (4, 1 + step % 6), seed=step)) for step in range(10)]
        graph = update.get_concrete_function().graph
        return [losses, model.weights], {op.type for op in graph.get_operations()}

    stock, fused = stock_and_fused()
    expected, stock_ops = train(stock, StockCriterion, tf.keras.optimizers.legacy.Adam)
    actual, fused_ops = train(fused, FusedCriterion, Adam)
    assert_close(actual, expected, 1e-4)
    replaced = {"Softmax", "Relu", "SoftmaxCrossEntropyWithLogits", "ResourceApplyAdam"}
    assert replaced <= stock_ops and not replaced & fused_ops


@pytest.mark.parametrize("lengths", [(2, 33), (31, 32), (301, 1025), (2049, 1)], ids=str)
def test_no_length_is_capped(lengths):
    stock, fused = stock_and_fused(on_both_sides(num_layers=1, ffn_activation="gelu"))
    batch = make_batch(lengths[:1], lengths[1:])
    expected = logits_loss_and_gradients(stock, StockCriterion, batch)
    assert_close(logits_loss_and_gradients(fused, FusedCriterion, batch), expected, 1e-4)


def test_a_source_of_one_token_gives_its_queries_no_gradient():
    stock, fused = stock_and_fused(on_both_sides(num_layers=1, ffn_activation="gelu"))
    batch = make_batch((1,), (33,))
    expected = logits_loss_and_gradients(stock, StockCriterion, batch)
    # A softmax over one key is constant. On some CPUs stock leaves rounding noise in place of these zeros.
    for index, weight in enumerate(stock.trainable_weights, start=2):
        if "encdec_attention/q_transform" in weight.name or "encdec_attention_prepost_wrapper/ln" in weight.name:
            expected[index] = tf.zeros_like(weight)
    assert_close(logits_loss_and_gradients(fused, FusedCriterion, batch), expected, 1e-4)


def test_a_sentence_scores_the_same_alone_as_padded_with_junk():
    fused, batch = stock_and_fused()[1], make_batch()
    alone = {name: values[1:2] for name, values in batch.items()} | {"src": batch["src"][1:2, :3]}
    assert_close(fused(alone, is_training=False), fused(batch, is_training=False)[1:2])


def test_source_padding_may_be_a_mask_but_only_of_the_end():
    fused, batch = stock_and_fused()[1], make_batch()
    padding = 1 - tf.sequence_mask(batch["src_length"], dtype=tf.float32)
    assert_close(fused(batch | {"src_padding": padding}), fused(batch))
    with pytest.raises(tf.errors.InvalidArgumentError, match="src_padding"):
        fused(batch | {"src_padding": padding[:, ::-1]})


@pytest.mark.parametrize("side", ["encoder", "decoder"])
@pytest.mark.parametrize("site", ["attention", "ffn", "layer_postprocess"])
def test_each_dropout_rate_acts_in_training_only(side, site):
    model = models.build(models.FusedTransformer, on_both_sides(num_layers=1) | {f"{side}.{site}_dropout_rate": 0.5})
    first, second, third, fourth = (model(make_batch(), is_training=flag) for flag in (True, True, False, False))
    assert relative_error(first, second) > 1e-2
    np.testing.assert_array_equal(third, fourth)


@pytest.mark.parametrize(
    ("method", "options"),
    [("beam_search", {}), ("beam_search", {"padded_decode": True}), ("TopSampling", {"top_k": 1})],
    ids=["beam", "padded-beam", "sampling"],
)
def test_searches_find_stocks_hypotheses(method, options):
    def search(model):
        params = {"maximum_decode_length": 9, "minimum_decode_length": 5, **options}
        layer = build_search_layer({"class": method, "params": params})
        layer.set_model(model)
        signature = {"src": tf.TensorSpec([None, None], tf.int64)}
        signature |= {name: tf.TensorSpec([None], tf.int64) for name in ("src_length", "trg_input")}
        batch = make_batch()
        inputs = {"src": batch["src"], "src_length": batch["src_length"], "trg_input": batch["trg_input"][:, 0]}
        return tf.function(lambda inputs: layer(inputs), input_signature=[signature], autograph=False)(inputs)

    stock, fused = stock_and_fused({"modality.share_embedding_and_softmax_weights": False})
    expected, actual = search(stock), search(fused)
    assert len(np.unique(expected[0])) > 3
    np.testing.assert_array_equal(actual[0], expected[0])
    if method == "beam_search":
        assert models.META["eos_id"] in expected[0].numpy()[:, :-1]  # some beams finished early
        assert_close(actual[1], expected[1])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("keys", [("trg_length",), ("length", "mask"), ("trg_padding",), ("padding", "mask")], ids=str)
def test_the_criterion_reads_each_form_of_padding(smoothing, keys):
    batch, logits = make_batch(), models.normal(3, 5, models.VOCABULARY)
    padding = 1 - tf.sequence_mask(batch["trg_length"], dtype=tf.float32)
    forms = {"length": batch["trg_length"], "padding": padding, "mask": tf.cast(batch["trg"] % 2, tf.float32)}
    inputs = {"trg": batch["trg"], **{key: forms[key.removeprefix("trg_")] for key in keys}}
    stock, fused = (kind({"label_smoothing": smoothing}) for kind in (StockCriterion, FusedCriterion))
    assert_close(fused(inputs, {"logits": logits}), stock(inputs, logits))


@pytest.mark.parametrize(
    ("option", "value"),
    [("encoder.attention_type", "additive"), ("decoder.ffn_activation", "glu"), ("decoder.num_layers", 0)],
)
def test_an_unsupported_option_is_refused_by_name(option, value):
    with pytest.raises(UserError, match=f"--{option} {value}"):
        models.build(models.FusedTransformer, {option: value})


def test_quantisation_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(QuantLayer, "enable_quant", True)
    with pytest.raises(UserError, match="--enable_quant.*--stock"):
        models.build(models.FusedTransformer)
