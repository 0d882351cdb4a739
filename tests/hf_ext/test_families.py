"""The families that share BART's or T5's description, and those whose source is speech or an image."""

import numpy as np
import pytest
import torch

from lsaccel import hf_ext
from lsaccel.engine.graphs.slots import Slot
from lsaccel.engine.run.passes import SourcePass
from tests.hf_ext.models import (
    FEATURE_FAMILIES,
    MORE_FAMILIES,
    assert_same_gradients,
    build,
    collator_for,
    features_of,
    pair,
    sentences,
    warnings_in,
)
from tests.hf_ext.runs import UPDATES, assert_same_run, logged, make_trainer
from tests.hf_ext.test_trainer import train_both, whole_steps  # noqa: F401

every_family = pytest.mark.parametrize("family", [*MORE_FAMILIES, *FEATURE_FAMILIES])
WHISPER = features_of("whisper")
SPEC_AUGMENT = {"apply_spec_augment": True, "mask_time_length": 3, "mask_feature_prob": 0.3, "mask_feature_length": 2}


@every_family
def test_ten_updates_give_stocks_losses_and_weights(family, tmp_path, whole_steps, caplog):  # noqa: F811
    assert_same_run(*train_both(tmp_path, lambda: build(family), **features_of(family)))
    assert len(whole_steps) >= UPDATES and warnings_in(caplog) == []


@pytest.mark.parametrize("family", ["whisper", "speech2text", "trocr", "wav2vec2-mbart"])
@pytest.mark.parametrize("training", [True, False])
def test_a_converted_model_gives_stocks_logits_and_gradients(family, training, caplog):
    model, stock = (each.train(training) for each in pair(family))
    batch = collator_for(family)(sentences(4))
    own, expected = hf_ext.convert(model)(**batch), stock(**batch)
    torch.testing.assert_close(own.logits, expected.logits, rtol=0, atol=1e-4)
    for output in (own, expected):
        output.loss.backward()
    assert_same_gradients(model, stock)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (SPEC_AUGMENT, {"gradient_checkpointing": True}),
        ({"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4}, {"eval_strategy": "steps", "eval_steps": 5}),
    ],
    ids=["SpecAugment and checkpointing", "LayerDrop"],
)
def test_whispers_options_act_as_in_stock(config, settings, tmp_path, stand_in_capturer, caplog):
    assert_same_run(*train_both(tmp_path, lambda: build("whisper", **config), **WHISPER, **settings))
    assert warnings_in(caplog) == []


def test_graphs_get_no_spare_rows_for_clips_until_a_batch_has_more(tmp_path, stand_in_capturer, monkeypatch):
    limits, start = [], Slot.__init__
    monkeypatch.setattr(Slot, "__init__", lambda *args: (limits.append(args[2][0]), start(*args))[1])
    trainer = make_trainer(hf_ext.Seq2SeqTrainer, build("whisper"), tmp_path)
    for count in (8, 11):  # of 11 frames each, in capacities that are multiples of 32
        trainer.compute_loss(trainer.model, collator_for("whisper")(sentences(count))).backward()
    assert limits[-2:] == [96, 160]


def test_a_frozen_encoder_has_no_backward_pass(tmp_path, monkeypatch):
    def frozen():
        model = build("whisper")
        model.freeze_encoder()
        model.model.encoder.conv1.register_forward_hook(lambda module, inputs, output: output.requires_grad_())
        return model

    jobs, start = [], SourcePass.__init__
    monkeypatch.setattr(SourcePass, "__init__", lambda *args: (jobs.append(args[2]), start(*args))[1])
    assert_same_run(*train_both(tmp_path, frozen, **WHISPER))
    assert jobs and not any(job.encoder_runs_backward() for job in jobs)


def test_a_hook_on_a_convolution_runs_and_keeps_the_fused_step(tmp_path, whole_steps, caplog):  # noqa: F811
    def hooked():
        model = build("whisper")
        model.model.encoder.conv1.register_forward_hook(lambda module, inputs, output: 2 * output)
        return model

    assert_same_run(*train_both(tmp_path, hooked, **WHISPER))
    assert len(whole_steps) >= UPDATES and warnings_in(caplog) == []


def test_whisper_in_fp8_and_bf16_follows_fp32(tmp_path, fp8_products):
    losses = []
    for bf16, fp8 in ((False, False), (True, False), (True, True)):
        model = build("whisper", d_model=32, encoder_attention_heads=2, encoder_ffn_dim=48, decoder_ffn_dim=16)
        settings = WHISPER | {"extras": WHISPER["extras"] | {"fp8": fp8}, "bf16": bf16, "max_steps": 3}
        trainer = make_trainer(hf_ext.Seq2SeqTrainer, model, tmp_path, **settings)
        trainer.train()
        losses.append(logged(trainer, "loss"))
        assert bool(fp8_products) == fp8
    np.testing.assert_allclose(losses[1:], [losses[0]] * 2, rtol=0.03)


def test_features_of_another_length_get_stocks_error():
    batch = collator_for("whisper")(sentences(2))
    with pytest.raises(ValueError, match="Whisper expects the mel input features"):
        hf_ext.convert(build("whisper"))(batch["input_features"][:, :, :-2], labels=batch["labels"])
