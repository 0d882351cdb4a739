"""Models with peft's LoRA adapters, against peft's own code."""

import copy

import peft
import pytest
import torch

from lsaccel import hf_ext
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.engine.run import loss as engine_loss
from tests.hf_ext.adapters import randomised, with_lora
from tests.hf_ext.models import (
    FAMILIES,
    FEATURE_FAMILIES,
    MORE_FAMILIES,
    assert_same_gradients,
    build,
    collate,
    features_of,
    sentences,
    warnings_in,
)
from tests.hf_ext.runs import UPDATES, assert_same_run, logged, make_trainer
from tests.hf_ext.test_trainer import train_both, whole_steps  # noqa: F401

BATCH = collate(sentences(4))
SOURCE = {name: BATCH[name] for name in ("input_ids", "attention_mask")}
QUERIES_AND_VALUES = {"target_modules": ["q_proj", "v_proj"]}
PATTERNS = {"rank_pattern": {"layers.1.encoder_attn.v_proj": 9, "k_proj": 1}, "alpha_pattern": {"q_proj": 11}}
SETTINGS = {
    "queries and values": ("m2m100", QUERIES_AND_VALUES),
    "patterns": ("bart", PATTERNS | {"use_rslora": True}),
    "every bias": ("marian", QUERIES_AND_VALUES | {"bias": "all"}),
    "some biases": ("mbart", QUERIES_AND_VALUES | {"bias": "lora_only"}),
    "saved modules": ("flan-t5", {"modules_to_save": ["lm_head", "final_layer_norm", "embed_tokens"]}),
    "a saved layer": ("bart", QUERIES_AND_VALUES | {"modules_to_save": ["decoder.layers.1"]}),
    "tables": ("mbart", {"target_modules": ["embed_tokens", "lm_head", "fc2"]}),
    "new tokens": ("m2m100", QUERIES_AND_VALUES | {"trainable_token_indices": [70, 1, 9, 33]}),
    "new tokens of T5": ("t5", {"trainable_token_indices": [5, 66, 20]}),
}


def converted_and_stock(family, **settings):
    model = with_lora(build(family), **settings)
    stock = copy.deepcopy(model)
    assert hf_ext.convert(model) is model
    return model, stock


def assert_same_outputs(model, stock):
    own, expected = (each.eval()(**BATCH).logits for each in (model, stock))
    torch.testing.assert_close(own, expected, rtol=0, atol=1e-4)
    own, expected = (each.generate(**SOURCE, num_beams=2, max_length=6) for each in (model, stock))
    assert own.tolist() == expected.tolist()


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES, *FEATURE_FAMILIES])
def test_ten_updates_give_stocks_losses_and_weights(family, tmp_path, whole_steps, caplog):  # noqa: F811
    assert_same_run(*train_both(tmp_path, lambda: with_lora(build(family)), **features_of(family)))
    assert len(whole_steps) >= UPDATES and warnings_in(caplog) == []


@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_gives_stocks_gradients_and_tokens(name, tmp_path, graph_device, monkeypatch, caplog):
    monkeypatch.setattr(engine_loss, "aligned_width", lambda *_: 64)  # as for a large vocabulary of an odd size
    family, settings = SETTINGS[name]
    model, stock = (with_lora(build(family), **settings).to(graph_device).train() for _ in range(2))
    batch = {key: tensor.to(graph_device) for key, tensor in BATCH.items()}
    trainer = make_trainer(hf_ext.Seq2SeqTrainer, model, tmp_path, use_cpu=graph_device.type == "cpu")
    for fused_loss in (lambda: trainer.compute_loss(model, batch), lambda: hf_ext.convert(model)(**batch).loss):
        losses = fused_loss(), stock(**batch).loss
        torch.testing.assert_close(*losses)
        torch.autograd.backward(losses)
        assert_same_gradients(model, stock)
    own, expected = (each.eval().generate(**batch, num_beams=2, max_length=6) for each in (model, stock))
    assert own.tolist() == expected.tolist() and warnings_in(caplog) == []


def test_layer_drop_and_checkpointing_give_stocks_run(tmp_path, caplog):
    def make_model():
        return with_lora(build("m2m100", encoder_layerdrop=0.3, decoder_layerdrop=0.4))

    assert_same_run(*train_both(tmp_path, make_model, gradient_checkpointing=True, gradient_accumulation_steps=2))
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_backward_pass_has_the_dropout_masks_of_the_forward_pass(recomputes, stand_in_capturer):
    model = with_lora(build("bart"), lora_dropout=0.3, target_modules=r".*(_proj|fc\d|lm_head)").double()
    hf_ext.convert(model, loss_only=True).train()
    if recomputes:
        model.gradient_checkpointing_enable()

    def loss(seed):
        torch.manual_seed(seed)
        return model(**BATCH).loss

    (before := loss(0)).backward()
    trained = [each for each in model.parameters() if each.requires_grad]
    assert loss(0).item() == before.item() != loss(1).item()
    for parameter in trained:
        parameter.data += 1e-7 * parameter.grad
    slope = sum(each.grad.square().sum() for each in trained)
    assert (loss(0) - before).item() / 1e-7 == pytest.approx(slope.item(), rel=1e-4)


def test_adapter_dropout_has_stocks_mean_and_spread():
    model, stock = converted_and_stock("bart", lora_dropout=0.4, lora_alpha=10, target_modules=["fc2", "v_proj"])
    batch = {name: tensor[:1].repeat(400, 1) for name, tensor in BATCH.items()}
    own, expected = (each.train()(**batch).logits.detach() for each in (model, stock))
    assert 0.95 < own.std(0).mean() / expected.std(0).mean() < 1.05
    assert (own.mean(0) - expected.mean(0)).abs().mean() < 0.1 * expected.std(0).mean()


def test_an_adapter_on_the_head_has_dropout_in_the_fused_loss():
    model = hf_ext.convert(with_lora(build("bart"), lora_dropout=0.4, target_modules=["lm_head"]), loss_only=True)
    assert model.train()(**BATCH).loss != model(**BATCH).loss
    assert model.eval()(**BATCH).loss == model(**BATCH).loss


@pytest.mark.parametrize(("base", "bf16"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)])
def test_fp32_adapters_train_over_a_base_in_either_type(base, bf16, tmp_path, caplog):
    own, stock = train_both(tmp_path, lambda: with_lora(build("m2m100").to(base)), bf16=bf16, max_steps=4)
    assert logged(own, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-2)
    assert logged(own, "grad_norm") == pytest.approx(logged(stock, "grad_norm"), rel=5e-2)
    assert {each.dtype for each in own.model.parameters() if each.requires_grad} == {torch.float32}
    assert warnings_in(caplog) == []


def test_adapters_on_the_last_layer_spare_the_others_their_backward_pass(monkeypatch):
    model, _ = converted_and_stock("t5", target_modules=r"decoder.block.1.*\.wo")
    ran, backward = [], FeedForward.backward
    model.train()(**BATCH)  # the rehearsal has backward passes of its own
    monkeypatch.setattr(FeedForward, "backward", lambda *args: ran.append(1) or backward(*args))
    model(**BATCH).loss.backward()
    assert len(ran) == 1


def test_what_is_done_to_adapters_acts_at_once(stand_in_capturer, caplog):
    model, stock = converted_and_stock("t5", modules_to_save=["final_layer_norm"])
    other = peft.LoraConfig(r=2, target_modules=["v", "wi"], task_type="SEQ_2_SEQ_LM")

    def add(each):
        torch.manual_seed(3)
        each.add_adapter("other", other)
        randomised(each).set_adapter("other")

    def rescale(each):
        for module in each.modules():
            if isinstance(module, peft.tuners.lora.LoraLayer):
                module.scale_layer(0.5)

    assert_same_outputs(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        assert_same_outputs(model, stock)
    for change in (
        rescale,
        add,
        lambda each: each.base_model.set_adapter(["default", "other"]),
        lambda each: each.merge_adapter(),
        lambda each: each.unmerge_adapter(),
        lambda each: each.set_adapter("default"),
    ):
        change(model), change(stock)
        assert_same_outputs(model, stock)
    assert_same_outputs(model.merge_and_unload(), stock.merge_and_unload())
    assert warnings_in(caplog) == []


def test_a_trained_adapter_resumes_opens_in_plain_peft_and_leaves_the_base_alone(tmp_path, caplog):
    settings = {"save_strategy": "steps", "save_steps": 6, "predict_with_generate": True, "generation_max_length": 6}
    own, stock = train_both(tmp_path / "first", lambda: with_lora(build("bart")), **settings)
    assert (own.predict(own.eval_dataset).predictions == stock.predict(own.eval_dataset).predictions).all()
    resumed = make_trainer(hf_ext.Seq2SeqTrainer, with_lora(build("bart")), tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-6"))
    resumed.save_model(tmp_path / "saved")
    opened = peft.PeftModel.from_pretrained(build("bart"), tmp_path / "saved")
    torch.testing.assert_close(opened.state_dict(), stock.model.state_dict(), rtol=0, atol=1e-4)
    torch.testing.assert_close(own.model.unload().state_dict(), build("bart").state_dict(), rtol=0, atol=0)
    assert warnings_in(caplog) == []


def test_adapters_that_transformers_adds_itself(tmp_path, caplog):
    def make_model():
        (model := build("t5")).add_adapter(peft.LoraConfig(r=2))
        return randomised(model)

    assert_same_run(*train_both(tmp_path, make_model))
    assert warnings_in(caplog) == []


def test_sentences_with_adapters_of_their_own_run_as_stock(caplog):
    model, stock = (each.eval() for each in converted_and_stock("t5"))
    own, expected = (each(**BATCH, adapter_names=["default", "__base__"] * 2).logits for each in (model, stock))
    assert torch.equal(own, expected) and "adapter_names" in warnings_in(caplog)[0]


def hooked(model):
    next(module for name, module in model.named_modules() if name.endswith("lora_B.default")).register_forward_hook(
        lambda module, inputs, output: 2 * output
    )
    return model


@pytest.mark.parametrize(
    ("adapt", "reason"),
    [
        (lambda model: with_lora(model, use_dora=True), "Dora"),
        (lambda model: with_lora(model, target_modules=["relative_attention_bias"]), "only a table of tokens"),
        (lambda model: with_lora(model, lora_bias=True), "has lora_bias"),
        (lambda model: with_lora(model, target_modules=["k"], target_parameters=["q.weight"]), "ParamWrapper"),
        (lambda model: with_lora(model, target_modules=["embed_tokens"], ensure_weight_tying=True), "share their"),
        (lambda model: hooked(with_lora(model)), "the hook <lambda>"),
        (lambda model: peft.get_peft_model(model, peft.IA3Config(task_type="SEQ_2_SEQ_LM")), "of type IA3"),
        (
            lambda model: peft.get_peft_model(
                model, peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2)
            ),
            "of type PROMPT_TUNING",
        ),
    ],
)
def test_other_adapters_train_as_stock_with_the_reason(adapt, reason, tmp_path, caplog):
    own, stock = train_both(tmp_path, lambda: adapt(build("t5")), max_steps=2)
    assert logged(own, "loss") == pytest.approx(logged(stock, "loss"), rel=1e-6)
    (warning,) = warnings_in(caplog)
    assert reason in warning
