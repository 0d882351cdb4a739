"""The trainer and a converted model with real kernels and graphs, in every precision."""

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

from lsaccel import hf_ext
from tests.hf_ext.adapters import with_lora
from tests.hf_ext.models import assert_same_gradients, build, collate, features_of, sentences, warnings_in
from tests.hf_ext.runs import UPDATES, assert_same_run, logged, make_trainer

pytestmark = pytest.mark.gpu


def train_both(folder, family, adapt=lambda model: model, **settings):
    trainers = []
    for trainer_class in (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer):
        trainers.append(make_trainer(trainer_class, adapt(build(family)), folder, use_cpu=False, **settings))
        trainers[-1].train()
    return trainers


@pytest.mark.parametrize("family", ["marian", "flan-t5"])
def test_fp32_gives_stocks_losses_and_weights(family, tmp_path, caplog):
    assert_same_run(*train_both(tmp_path, family, gradient_accumulation_steps=2, eval_strategy="epoch"))
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("family", "precision", "optim"),
    [("m2m100", "bf16", "adamw_torch_fused"), ("bart", "fp16", "adamw_torch_fused"), ("bart", "fp16", "adamw_torch")],
)
def test_mixed_precision_follows_stock(family, precision, optim, tmp_path, caplog):
    own, stock = train_both(tmp_path, family, optim=optim, **{precision: True})
    assert logged(own, "learning_rate") == logged(stock, "learning_rate")
    for name in ("loss", "grad_norm"):
        assert logged(own, name) == pytest.approx(logged(stock, name), rel=5e-2)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("family", ["whisper", "speech2text"])
def test_speech_gives_stocks_run_in_fp32_and_follows_it_in_fp16(family, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_same_run(*train_both(tmp_path, family, **features_of(family)))
    AcceleratorState._reset_state(True)
    own, stock = train_both(tmp_path, family, fp16=True, **features_of(family))
    assert logged(own, "loss") == pytest.approx(logged(stock, "loss"), rel=5e-2) and warnings_in(caplog) == []


@pytest.mark.parametrize(("family", "precision"), [("flan-t5", "fp16"), ("m2m100", "bf16")])
def test_lora_in_mixed_precision_follows_stock(family, precision, tmp_path, caplog):
    own, stock = train_both(tmp_path, family, with_lora, **{precision: True})
    for name in ("loss", "grad_norm"):
        assert logged(own, name) == pytest.approx(logged(stock, name), rel=5e-2)
    assert warnings_in(caplog) == []


def test_the_host_never_waits_for_the_gpu_between_two_logs(tmp_path):
    class Forbid(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if 2 <= state.global_step < UPDATES else "default")

    data = [{"input_ids": [5, 6, 2], "labels": [7, 2]}] * 4 * UPDATES
    settings = {"use_cpu": False, "logging_steps": 100, "extras": {"callbacks": [Forbid()], "train_dataset": data}}
    try:
        assert make_trainer(hf_ext.Seq2SeqTrainer, build("marian"), tmp_path, **settings).train().global_step == UPDATES
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_dropout_repeats_after_resuming(tmp_path):
    def trainer(folder, **settings):
        return make_trainer(hf_ext.Seq2SeqTrainer, build("marian", dropout=0.2), folder, use_cpu=False, **settings)

    whole, resumed = trainer(tmp_path, save_strategy="steps", save_steps=4), trainer(tmp_path / "resumed")
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["marian", "flan-t5"])
def test_a_converted_model_trains_and_generates_as_stock(family, caplog):
    model, stock = hf_ext.convert(build(family)).cuda(), build(family).cuda()
    batch = {name: tensor.cuda() for name, tensor in collate(sentences(5)).items()}
    own, expected = model(**batch), stock(**batch)
    torch.testing.assert_close(own.logits, expected.logits, rtol=0, atol=1e-4)
    torch.autograd.backward([own.loss, expected.loss])
    assert_same_gradients(model, stock)
    own, expected = (each.eval().generate(**batch, num_beams=3, max_length=9) for each in (model, stock))
    assert own.tolist() == expected.tolist() and warnings_in(caplog) == []
