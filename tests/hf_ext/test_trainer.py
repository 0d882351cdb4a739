"""lsaccel's `Seq2SeqTrainer` against transformers' own, with dropout off."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers

from lsaccel import hf_ext
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.optim import FusedAdam
from tests.hf_ext.models import FAMILIES, PAD, build, collate, collate_with_decoder_input, sentences, warnings_in
from tests.hf_ext.runs import UPDATES, assert_same_run, logged, make_trainer

TRAINERS = (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer)
SMOOTHED = {"label_smoothing_factor": 0.1, "extras": {"data_collator": collate_with_decoder_input}}


@pytest.fixture
def whole_steps(monkeypatch):
    calls, original = [], TrainingStep.__call__
    monkeypatch.setattr(TrainingStep, "__call__", lambda *args: (calls.append(1), original(*args))[1])
    return calls


def train_both(folder, make_model, subclass=lambda base: base, **settings):
    trainers = []
    for trainer_class in TRAINERS:
        trainers.append(make_trainer(subclass(trainer_class), make_model(), folder, **settings))
        trainers[-1].train()
    return trainers


@pytest.mark.parametrize("family", FAMILIES)
def test_ten_updates_give_stocks_losses_and_weights(family, tmp_path, whole_steps, caplog):
    own, stock = train_both(tmp_path, lambda: build(family), eval_strategy="steps", eval_steps=5)
    assert_same_run(own, stock)
    assert len(whole_steps) == UPDATES + 4 and warnings_in(caplog) == []
    assert isinstance(own.optimizer.optimizer, FusedAdam)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("bart", {"gradient_accumulation_steps": 3}),
        ("flan-t5", {"gradient_accumulation_steps": 3, "eval_strategy": "epoch", **SMOOTHED}),
        ("bart", {"max_grad_norm": 0.0, "lr_scheduler_type": "cosine", "optim": "adamw_torch"}),
        ("marian", {"max_grad_norm": 0.05, "logging_nan_inf_filter": False, **SMOOTHED}),
        ("flan-t5", {"gradient_checkpointing": True}),
        ("bart", {"optim": "sgd", "learning_rate": 0.1, "dataloader_num_workers": 1}),
        ("t5", {"train_sampling_strategy": "group_by_length", "include_num_input_tokens_seen": "non_padding"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_arguments_act_as_in_stock(family, settings, tmp_path, whole_steps, caplog):
    own, stock = train_both(tmp_path, lambda: build(family), **settings)
    assert_same_run(own, stock)
    assert own.state.num_input_tokens_seen == stock.state.num_input_tokens_seen
    assert len(whole_steps) >= UPDATES and warnings_in(caplog) == []


def test_replayed_graphs_give_stocks_run(tmp_path, stand_in_capturer):
    settings = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 4}
    assert_same_run(*train_both(tmp_path, lambda: build("t5"), **settings))


@pytest.mark.parametrize("family", ["marian", "m2m100", "flan-t5"])
def test_bf16_follows_stocks_bf16(family, tmp_path, whole_steps):
    own, stock = train_both(tmp_path, lambda: build(family), bf16=True)
    assert logged(own, "loss") == pytest.approx(logged(stock, "loss"), rel=2e-2)
    assert len(whole_steps) == UPDATES and {each.dtype for each in own.model.parameters()} == {torch.float32}


def test_layer_drop_leaves_out_the_layers_that_stock_does(tmp_path, whole_steps):
    rates = {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4}
    assert_same_run(*train_both(tmp_path, lambda: build("m2m100", **rates)))
    assert len(whole_steps) == UPDATES


def frozen():
    model = build("bart")
    model.model.encoder.requires_grad_(False)
    model.model.decoder.layers[1].self_attn.k_proj.requires_grad_(False)
    return model


def resized():
    model = build("marian")
    model.resize_token_embeddings(139)
    return model


@pytest.mark.parametrize(
    "make_model",
    [frozen, resized, lambda: build("marian", share_encoder_decoder_embeddings=False, decoder_vocab_size=80)],
    ids=["frozen", "resized", "two vocabularies"],
)
def test_altered_models(make_model, tmp_path, whole_steps):
    assert_same_run(*train_both(tmp_path, make_model))
    assert len(whole_steps) == UPDATES


def test_embeddings_resized_between_two_runs(tmp_path, whole_steps):
    trainers = train_both(tmp_path, lambda: build("bart"))
    for index, trainer_class in enumerate(TRAINERS):
        model = trainers[index].model
        model.resize_token_embeddings(90, mean_resizing=False)
        with torch.no_grad():
            model.lm_head.weight[71:] = 0.01
        trainers[index] = make_trainer(trainer_class, model, tmp_path)
        trainers[index].train()
    assert_same_run(*trainers)
    assert len(whole_steps) == 2 * UPDATES


def test_a_new_head_between_two_runs(tmp_path, whole_steps):
    trainers = train_both(tmp_path, lambda: build("t5"), max_steps=1)
    for index, trainer_class in enumerate(TRAINERS):
        model = trainers[index].model
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach() / 2)
        trainers[index] = make_trainer(trainer_class, model, tmp_path)
        trainers[index].train()
    assert_same_run(*trainers)
    assert len(whole_steps) == 1 + UPDATES


def test_a_hook_on_a_gradient_runs(tmp_path, whole_steps, caplog):
    def make_model():
        model = build("bart")
        model.lm_head.weight.register_hook(lambda gradient: gradient.triu())
        return model

    assert_same_run(*train_both(tmp_path, make_model))
    assert len(whole_steps) == UPDATES and warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("flag", "plugin", "reason"),
    [
        ("is_deepspeed_enabled", {"deepspeed_plugin": SimpleNamespace(zero_stage=3)}, "ZeRO-3"),
        ("is_fsdp_enabled", {"fsdp_plugin": SimpleNamespace(fsdp_version=1)}, "the first FSDP"),
        ("is_quantized", {}, "quantised"),
    ],
)
def test_other_kinds_of_sharding_and_quantisation_are_left_alone(flag, plugin, reason, tmp_path, monkeypatch, caplog):
    """None of these starts on a CPU, so what transformers sets for each stands in for it."""
    model, stock_init = build("t5"), transformers.Seq2SeqTrainer.__init__

    def init(trainer, **arguments):
        stock_init(trainer, **arguments)
        setattr(trainer if plugin else model, flag, True)
        for name, settings in plugin.items():
            monkeypatch.setattr(type(trainer.accelerator.state), name, settings, raising=False)

    monkeypatch.setattr(transformers.Seq2SeqTrainer, "__init__", init)
    trainer = make_trainer(hf_ext.Seq2SeqTrainer, model, tmp_path)
    (warning,) = warnings_in(caplog)
    assert reason in warning and "forward" not in vars(model.encoder)
    assert type(trainer.create_optimizer()) is torch.optim.AdamW


def test_torch_compile_keeps_the_whole_step(tmp_path, whole_steps, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # the arguments set it for the whole process
    stock = make_trainer(TRAINERS[1], build("marian"), tmp_path)
    stock.train()
    own = make_trainer(TRAINERS[0], build("marian"), tmp_path, torch_compile=True, torch_compile_backend="eager")
    own.train()
    assert_same_run(own, stock)
    assert len(whole_steps) == UPDATES and hasattr(own.model_wrapped, "_orig_mod")
    batch = collate(sentences(2))
    assert own.model_wrapped(**batch).loss.item() == pytest.approx(stock.model(**batch).loss.item(), rel=1e-4)


def test_model_init(tmp_path, whole_steps):
    assert_same_run(*train_both(tmp_path, lambda: None, extras={"model_init": lambda: build("t5")}))
    assert len(whole_steps) == UPDATES


def test_a_callback_sees_clipped_gradients_and_may_change_them(tmp_path):
    norms = []

    class Halve(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            norms.append(math.hypot(*(each.grad.norm() for each in model.parameters())))
            model.lm_head.weight.grad /= 2

    assert_same_run(*train_both(tmp_path, lambda: build("bart"), max_grad_norm=0.1, extras={"callbacks": [Halve()]}))
    assert norms == pytest.approx([0.1] * 2 * UPDATES, rel=1e-4)


def with_own_loss(base):
    class Trainer(base):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            first, second = model(**inputs), model(**inputs)
            return first.loss + second.logits.log_softmax(-1).square().mean()

    return Trainer


def with_penalty(base):
    class Trainer(base):
        def compute_loss(self, model, inputs, **options):
            return self.model.lm_head.weight.square().mean() + super().compute_loss(model, inputs, **options)

    return Trainer


@pytest.mark.parametrize(("subclass", "steps"), [(with_own_loss, 0), (with_penalty, 18)])
def test_compute_loss_overridden(subclass, steps, tmp_path, whole_steps, caplog):
    assert_same_run(*train_both(tmp_path, lambda: build("mbart"), subclass, gradient_accumulation_steps=2))
    assert len(whole_steps) == steps and warnings_in(caplog) == []


def test_compute_loss_func(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits.mT, labels, reduction="sum") / num_items_in_batch

    extras = {"compute_loss_func": loss, "data_collator": collate_with_decoder_input}
    assert_same_run(*train_both(tmp_path, lambda: build("t5"), extras=extras))


def test_a_subclass_of_the_model_keeps_its_forward(tmp_path, caplog):
    class Doubled(transformers.BartForConditionalGeneration):
        def forward(self, input_ids, attention_mask, labels):
            return {"loss": 2 * super().forward(input_ids, attention_mask, labels=labels).loss}

    def make_model():
        model = build("bart")
        model.__class__ = Doubled
        return model

    assert_same_run(*train_both(tmp_path, make_model))
    (warning,) = warnings_in(caplog)
    assert "Doubled has a forward method of its own" in warning


def test_a_batch_without_labels_is_logged_as_stock_logs_it(tmp_path):
    data = sentences(40)
    for example in data[8:12]:
        example["labels"] = [-100, -100]
    settings = {"train_sampling_strategy": "sequential", "extras": {"train_dataset": data}}
    assert_same_run(*train_both(tmp_path, lambda: build("bart"), **settings))


@pytest.mark.parametrize(("first", "second"), [TRAINERS, TRAINERS[::-1]], ids=["by stock", "from stock"])
def test_checkpoints_resume_across_the_two_trainers(first, second, tmp_path):
    whole = make_trainer(first, build("flan-t5"), tmp_path, save_strategy="steps", save_steps=4)
    whole.train()
    resumed = make_trainer(second, build("flan-t5"), tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert_same_run(resumed, whole)


def test_resuming_with_dropout_repeats_the_run(tmp_path):
    whole = make_trainer(TRAINERS[0], build("bart", dropout=0.2), tmp_path, save_strategy="steps", save_steps=4)
    whole.train()
    resumed = make_trainer(TRAINERS[0], build("bart", dropout=0.2), tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["marian", "m2m100", "flan-t5"])
def test_the_best_checkpoint_is_loaded_and_saved_whole(family, tmp_path):
    every_five = {"eval_strategy": "steps", "eval_steps": 5, "save_strategy": "steps", "save_steps": 5}
    worst = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = make_trainer(TRAINERS[0], build(family), tmp_path, **every_five, **worst)
    trainer.train()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(max(logged(trainer, "eval_loss")[:2]), rel=1e-6)
    trainer.save_model(tmp_path / "final")
    loaded = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "final")
    assert len(list(loaded.parameters())) == len(list(trainer.model.parameters()))
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


def test_a_hook_that_comes_with_training_runs(tmp_path, whole_steps, caplog):
    class AddHook(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            if state.global_step == 4:
                model.encoder.embed_tokens.register_forward_hook(doubled)

    def doubled(module, args, output):
        return 2 * output

    assert_same_run(*train_both(tmp_path, lambda: build("t5"), extras={"callbacks": [AddHook()]}))
    (warning,) = warnings_in(caplog)
    assert "the hook doubled" in warning and len(whole_steps) == 4


def test_the_plain_trainer(tmp_path, whole_steps, caplog):
    classes = hf_ext.Trainer, transformers.Trainer
    trainers = [make_trainer(each, build("t5"), tmp_path, eval_strategy="epoch") for each in classes]
    for trainer in trainers:
        trainer.train()
    assert_same_run(*trainers)
    assert len(whole_steps) == UPDATES + 4 and warnings_in(caplog) == []
    assert sum("on fused kernels, with the optimizer fused too" in line for line in caplog.messages) == 1


def test_autograd_grad_on_the_trainers_loss(tmp_path, whole_steps):
    def by_autograd_grad(base):
        class Trainer(base):
            def training_step(self, model, inputs, items):
                loss, parameters = self.compute_loss(model.train(), inputs), list(model.parameters())
                for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                    parameter.grad = gradient
                return loss.detach()

        return Trainer

    assert_same_run(*train_both(tmp_path, lambda: build("bart"), by_autograd_grad))
    assert len(whole_steps) == UPDATES


def test_a_base_class_after_ours_keeps_its_loss(tmp_path, caplog):
    other = with_penalty(transformers.Seq2SeqTrainer)

    def mixed(base):
        return other if base is transformers.Seq2SeqTrainer else type("Mixed", (base, other), {})

    assert_same_run(*train_both(tmp_path, lambda: build("t5"), mixed))
    (warning,) = warnings_in(caplog)
    assert "compute_loss" in warning


def test_a_model_that_is_put_in_later_is_fused_too(tmp_path, whole_steps):
    trainer = make_trainer(TRAINERS[0], build("t5"), tmp_path)
    trainer.model = trainer.model_wrapped = build("bart")
    trainer.train()
    assert len(whole_steps) == UPDATES


def with_spare_columns(examples):
    return collate(examples) | {"length": torch.arange(len(examples)), "id": ["a"] * len(examples)}


def with_labels_under_the_mask(examples):
    batch = collate(examples)
    real = batch["labels"] != -100
    return batch | {"labels": batch["labels"].where(real, PAD), "decoder_attention_mask": real.long()}


@pytest.mark.parametrize("family", ["bart", "t5"])
@pytest.mark.parametrize("collator", [with_spare_columns, with_labels_under_the_mask])
def test_batches_as_people_make_them_keep_the_whole_step(family, collator, tmp_path, whole_steps, caplog):
    assert_same_run(*train_both(tmp_path, lambda: build(family), extras={"data_collator": collator}))
    assert len(whole_steps) == UPDATES and warnings_in(caplog) == []


def test_training_after_an_evaluation_in_inference_mode(tmp_path, stand_in_capturer):
    trainers = [make_trainer(each, build("bart"), tmp_path, eval_strategy="steps", eval_steps=5) for each in TRAINERS]
    for trainer in trainers:
        with torch.inference_mode():
            trainer.evaluate()
        trainer.train()
    assert_same_run(*trainers)
