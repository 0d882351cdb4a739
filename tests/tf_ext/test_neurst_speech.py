"""The fused SpeechTransformer against stock NeurST's, from the same weights and from the command line."""

import json

import numpy as np
import pytest
import tensorflow as tf
from neurst.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropy as StockCriterion

from lsaccel.tf_ext.neurst_plugin.criterion import LabelSmoothedCrossEntropy as FusedCriterion
from tests.tf_ext import models
from tests.tf_ext.models import (
    assert_close,
    logits_loss_and_gradients,
    make_speech_batch,
    on_both_sides,
    relative_error,
    stock_and_fused,
)
from tests.tf_ext.runs import run, weights

OPTIONS = {
    "default": {},
    "plain-convolutions": {"modality.source.layer_norm": False},
    "post-norm": {**on_both_sides(post_normalize=True), "modality.share_embedding_and_softmax_weights": False},
    "learned-positions": {"modality.timing": "emb"},
    "stride-3": {"modality.source.strides": 3, "modality.source.kernel_size": 5, "modality.timing": None},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_logits_loss_and_every_gradient_equal_stocks(options):
    stock, fused = stock_and_fused(options, speech=True)
    assert [(w.name, w.shape) for w in fused.weights] == [(w.name, w.shape) for w in stock.weights]
    expected = logits_loss_and_gradients(stock, StockCriterion, make_speech_batch())
    assert_close(logits_loss_and_gradients(fused, FusedCriterion, make_speech_batch()), expected, 2e-5)


def test_float16_is_as_near_to_float32_as_stocks_is():
    options, batch = on_both_sides(ffn_activation="gelu"), make_speech_batch()
    exact = logits_loss_and_gradients(stock_and_fused(options, speech=True)[0], StockCriterion, batch)
    with models.float16():
        stock, fused = stock_and_fused(options, speech=True)
        theirs = logits_loss_and_gradients(stock, StockCriterion, batch)
        ours = logits_loss_and_gradients(fused, FusedCriterion, batch)
    assert [each.dtype for each in ours] == [each.dtype for each in theirs]
    assert max(map(relative_error, ours, exact)) < 2 * max(map(relative_error, theirs, exact))


def test_the_encoders_input_is_dropped_in_training_only():
    model = stock_and_fused({"encoder.layer_postprocess_dropout_rate": 0.5}, speech=True)[1]
    trained, plain = (model._embed_source(make_speech_batch(), None, flag)[0].numpy() for flag in (True, False))
    kept = trained != 0
    assert 0.4 < kept.mean() < 0.6 and plain.all()
    np.testing.assert_allclose(trained[kept], 2 * plain[kept], rtol=1e-6)


def write_speech_task(folder):
    """A stock configuration whose audio is six noisy frames for each word of the transcript."""
    generator = np.random.default_rng(0)
    sounds = generator.normal(size=(8, 6))
    (folder / "vocabulary").write_text("\n".join(f"w{word}" for word in range(8)))
    end_of_sentence = 10  # after the words come the unknown word and the start of a sentence
    # NeurST reads training records in no fixed order, so there are only as many as one batch holds.
    for split, count in (("train", 8), ("test", 8)):
        with tf.io.TFRecordWriter(str(folder / split)) as file:
            for _ in range(count):
                words = generator.integers(0, 8, generator.integers(1, 6))
                audio = sounds[words.repeat(6)] + generator.normal(0, 0.1, (6 * len(words), 6))
                example = tf.train.Example()
                example.features.feature["audio"].float_list.value.extend(audio.ravel())
                example.features.feature["transcript"].int64_list.value.extend([*words, end_of_sentence])
                file.write(example.SerializeToString())
    task = {"audio_feature_dim": 6, "batch_size": 200, "max_src_len": 39, "max_trg_len": 8, "cache_dataset": True}
    task |= {"min_src_bucket_boundary": 32, "transcript_data_pipeline.class": "TextDataPipeline"}
    task["transcript_data_pipeline.params"] = {"vocab_path": str(folder / "vocabulary")}
    config = {
        **{"hparams_set": "speech_transformer_toy", "dtype": "float32", "entry.class": "trainer"},
        "model.params": models.NO_DROPOUT | on_both_sides(num_layers=1),
        "entry.params": {
            "criterion.class": "label_smoothed_cross_entropy",
            "lr_schedule.params": {"warmup_steps": 20, "initial_factor": 0.25, "end_factor": 0.25},
            "optimizer.params": {"epsilon": 1e-4},
            **{"train_steps": 10, "summary_steps": 1, "save_checkpoint_steps": 10},
        },
        **{"task.class": "speech2text", "task.params": task},
        **{"dataset.class": "AudioTFRecordDataset", "dataset.params": {"data_path": str(folder / "train")}},
    }
    (folder / "train.json").write_text(json.dumps(config))
    return folder / "train.json"


def test_it_makes_stocks_updates_and_each_side_transcribes_with_the_others_checkpoint(tmp_path):
    config, stock, fused = write_speech_task(tmp_path), tmp_path / "stock", tmp_path / "fused"
    expected = run("--stock", "--config_paths", config, "--model_dir", stock)
    result = run("--config_paths", config, "--model_dir", fused)
    assert "neurst_plugin.models.SpeechTransformer" in result.output and len(result.losses) == 10
    np.testing.assert_allclose(result.losses, expected.losses, rtol=1e-4)
    assert_close(weights(fused), weights(stock), 1e-3)
    assert tf.train.list_variables(str(fused)) == tf.train.list_variables(str(stock))
    assert (fused / "model_configs.yml").read_text() == (stock / "model_configs.yml").read_text()

    predict = ("--entry", "predict", "--batch_size", 5, "--dtype", "float32")
    predict += ("--search_method", "beam_search", "--minimum_decode_length", 3, "--maximum_decode_length", 8)
    predict += ("--dataset", "AudioTFRecordDataset", "--data_path", tmp_path / "test")
    run("--stock", *predict, "--model_dir", fused, "--output_file", tmp_path / "by-stock")
    assert run(*predict, "--model_dir", stock, "--output_file", tmp_path / "by-us").fused
    transcripts = (tmp_path / "by-us").read_text()
    assert transcripts == (tmp_path / "by-stock").read_text() and len(set(transcripts.splitlines())) > 1
