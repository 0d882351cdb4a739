"""A converted model, in the user's own loop, against an unconverted copy."""

import copy
import pickle

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState

from lsaccel.errors import UserError
from lsaccel.hf_ext import convert
from lsaccel.optim import FusedAdam
from tests.hf_ext.models import FAMILIES, PAD, assert_same_gradients, build, collate, pair, sentences, warnings_in

every_family = pytest.mark.parametrize("family", FAMILIES)


def close(own, expected, tolerance=2e-5):
    torch.testing.assert_close(own, expected, rtol=0, atol=tolerance * max(1, float(expected.detach().abs().max())))


def runs_on_the_engine(model, batch, **options):
    """Stock's layers would call their linear modules. A patch of `forward` would itself leave the layers to stock."""
    calls, original = [], torch.nn.Linear._call_impl
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.nn.Linear, "_call_impl", lambda self, x: (calls.append(self), original(self, x))[1])
        model(**batch, **options)
    return all(module is model.lm_head for module in calls)


@every_family
@pytest.mark.parametrize("side", ["right", "left"])
def test_training_gives_stocks_outputs_and_gradients(family, side, caplog):
    model, stock = pair(family)
    assert convert(model) is model
    batch = collate(sentences(5), side)
    own, expected = model(**batch), stock(**batch, use_cache=False)
    assert type(own) is type(expected) and list(own) == list(expected)
    close(own.loss, expected.loss)
    close(own.logits, expected.logits)
    real = batch["attention_mask"].bool()
    close(own.encoder_last_hidden_state[real], expected.encoder_last_hidden_state[real])
    for output in (own, expected):
        (output.loss + output.logits.square().mean()).backward()
    assert_same_gradients(model, stock)
    assert runs_on_the_engine(model, batch) and warnings_in(caplog) == []


@pytest.mark.parametrize("family", ["marian", "m2m100", "t5"])
def test_loss_only_gives_stocks_loss_and_gradients_and_no_logits(family, caplog):
    model, stock = pair(family)
    batch = collate(sentences(5))
    own, expected = convert(model, loss_only=True)(**batch), stock(**batch)
    close(own.loss, expected.loss)
    for output in (own, expected):
        output.loss.backward(retain_graph=True)
        output.loss.backward()
    assert_same_gradients(model, stock)
    assert list(own) == ["loss"] and warnings_in(caplog) == []
    close(model.eval()(**batch).logits, stock.eval()(**batch).logits)


@every_family
def test_evaluation_gives_stocks_values_at_every_position(family, caplog):
    model, stock = (each.eval() for each in pair(family))
    batch = collate(sentences(4))
    batch["decoder_attention_mask"] = (batch["labels"] != -100).long()
    with torch.no_grad():
        own, expected = convert(model)(**batch, return_dict=False), stock(**batch, use_cache=False, return_dict=False)
        for got, wanted in zip(own, expected, strict=True):
            close(got, wanted)
        assert runs_on_the_engine(model, batch) and warnings_in(caplog) == []


@pytest.mark.parametrize("family", ["marian", "t5"])
def test_a_call_without_labels_still_returns_its_cache(family):
    model, stock = (each.eval() for each in pair(family))
    batch = collate(sentences(3))
    inputs = (batch["input_ids"], batch["attention_mask"], batch["input_ids"][:, :3])
    own, expected = convert(model)(*inputs), stock(*inputs)
    assert list(own) == list(expected) and len(own) == 3
    close(own.logits, expected.logits)


def test_junk_under_the_mask_changes_nothing():
    model, batch = convert(build("bart")), collate(sentences(4))
    junk = batch | {"input_ids": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, 9)}
    assert torch.equal(model(**batch).logits, model(**junk).logits)


@pytest.mark.parametrize("family", ["m2m100", "t5"])
def test_sentences_longer_than_the_configured_positions(family, caplog):
    model, stock = pair(family)
    batch = collate(sentences(2, longest=150, seed=3))
    assert batch["input_ids"].shape[1] > 60
    close(convert(model)(**batch).loss, stock(**batch).loss)
    assert warnings_in(caplog) == []


def test_bad_ids_and_lengths_are_refused_by_name():
    model = convert(build("bart"))
    with pytest.raises(UserError, match="has 40 positions"):
        model(**collate(sentences(2, longest=150, seed=3)))
    batch = collate(sentences(2))
    batch["input_ids"][0, 0] = 71
    with pytest.raises(UserError, match="id 71 is outside the vocabulary"):
        model(**batch)


def with_gap(model, batch):
    batch["attention_mask"][:, 0], batch["attention_mask"][:, 1:3] = 1, torch.tensor([0, 1])


def with_hook(model, batch):
    model.get_encoder().layers[0].fc1.register_forward_hook(lambda module, args, output: 2 * output)


def with_other_module(model, batch):
    layer = model.get_decoder().layers[1]
    layer.fc2 = torch.nn.Sequential(layer.fc2, torch.nn.Tanh())


def with_embeddings(model, batch):
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (with_gap, "a gap inside a sentence"),
        (with_hook, "the hook <lambda>"),
        (with_other_module, "layers.1.fc2 is a Sequential"),
        (with_embeddings, "inputs_embeds"),
        (lambda model, batch: batch.update(output_hidden_states=True), "output_hidden_states"),
        (lambda model, batch: model.get_encoder().layers[0].eval(), "some of its layers are in training mode"),
    ],
)
def test_what_the_engine_lacks_runs_as_stock_with_one_warning(change, reason, caplog):
    model, stock = pair("bart")
    convert(model)(**collate(sentences(3)))
    outputs = []
    for each in (model, stock):
        batch = collate(sentences(3))
        change(each, batch)
        outputs.append([each(**batch) for _ in range(2)][-1])
    assert list(outputs[0]) == list(outputs[1])
    close(outputs[0].logits, outputs[1].logits)
    (warning,) = warnings_in(caplog)
    assert reason in warning


@pytest.mark.parametrize("size", [1, 3e4])
def test_t5_in_fp16_has_room_for_a_stream_beyond_its_range(size, caplog):
    (model, exact), batch = pair("flan-t5"), collate(sentences(3))
    for name, weight in (*model.named_parameters(), *exact.named_parameters()):
        weight.data *= size if name.endswith(("wo.weight", ".o.weight")) else 1
    expected = exact(**batch, output_hidden_states=True)
    assert (expected.decoder_hidden_states[-2].abs().max() > 2**16) == (size > 1)
    with torch.autocast("cpu", torch.float16):
        own = convert(model)(**batch)
    (256 * torch.stack([own.loss, expected.loss])).sum().backward()
    close(own.loss, expected.loss, 2e-3)
    assert_same_gradients(model, exact, 2e-2)
    assert warnings_in(caplog) == []


def test_train_and_zero_grad_reach_modules_that_changed_since_the_last_call():
    model = convert(build("t5")).train()
    model.zero_grad()
    model.adapter = torch.nn.Linear(1, 1).eval()
    model.adapter.weight.grad = torch.ones(1, 1)
    model.train().zero_grad()
    assert model.adapter.training and model.adapter.weight.grad is None


def test_another_architecture_is_left_as_it_is(caplog):
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    model = transformers.BlenderbotSmallForConditionalGeneration(
        transformers.BlenderbotSmallConfig(vocab_size=11, **sizes, **heads)
    )
    before = set(vars(model))
    assert convert(model) is model and set(vars(model)) == before
    (warning,) = warnings_in(caplog)
    assert "BlenderbotSmallForConditionalGeneration is not among" in warning


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_converted_and_has_its_own_weights(duplicate):
    model, batch = convert(build("t5")), collate(sentences(3))
    before = model(**batch).loss
    copied = duplicate(model)
    copied(**batch).loss.backward()
    torch.optim.SGD(copied.parameters(), 0.01).step()
    assert all(parameter.grad is None for parameter in model.parameters())
    assert copied(**batch).loss < before == model(**batch).loss and runs_on_the_engine(copied, batch)


@every_family
def test_saved_models_open_in_plain_transformers(family, tmp_path):
    model, batch = convert(build(family)), collate(sentences(3))
    optimizer = FusedAdam(model.parameters())
    model(**batch).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and loaded.config.architectures == [type(model).__name__]
    assert len(list(loaded.parameters())) == len(list(model.parameters()))
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_dropout_has_stocks_effect_and_follows_the_seed():
    model, stock = pair("t5", dropout_rate=0.3)
    batch = collate(sentences(2, longest=5) * 200)

    def output(each, seed):
        torch.manual_seed(seed)
        return each(**batch)

    own, expected = output(convert(model), 1), output(stock, 1)
    assert torch.equal(own.logits, output(model, 1).logits) and not torch.equal(own.logits, output(model, 2).logits)
    assert own.logits.std().item() == pytest.approx(expected.logits.std().item(), rel=0.05)
    states = own.encoder_last_hidden_state[batch["input_ids"] != PAD]
    assert (states == 0).float().mean().item() == pytest.approx(0.3, abs=0.02)


def test_accelerate_with_bf16(caplog):
    results = []
    for model in (convert(build("mbart")), build("mbart")):
        AcceleratorState._reset_state(True)
        accelerator = Accelerator(mixed_precision="bf16", cpu=True)
        output = accelerator.prepare(model)(**collate(sentences(5)))
        accelerator.backward(output.loss)
        results.append((model, output))
    AcceleratorState._reset_state(True)
    (model, own), (stock, expected) = results
    assert own.logits.dtype == expected.logits.dtype and warnings_in(caplog) == []
    close(own.loss, expected.loss, 1e-2)
    assert_same_gradients(model, stock, 5e-2)
    duplicate = copy.deepcopy(model)
    duplicate.lm_head.weight.data.zero_()
    assert duplicate(**collate(sentences(5))).loss != own.loss == model(**collate(sentences(5))).loss
