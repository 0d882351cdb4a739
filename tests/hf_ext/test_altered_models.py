"""What a user changes in a model, or in transformers' classes, runs as it does in stock."""

import functools
import inspect

import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.bart import modeling_bart
from transformers.models.t5 import modeling_t5

from lsaccel import hf_ext
from lsaccel.engine.checks import provenance, releases
from lsaccel.hf_ext.runner import runner_for
from tests.hf_ext.models import VOCABULARY, assert_same_gradients, build, collate, pair, sentences, warnings_in
from tests.hf_ext.runs import assert_same_run, make_trainer
from tests.support.alterations import change_class, make_weight_a_buffer, patch, prune_weight
from tests.support.mutation import edited

KEYS = "model.decoder.layers.1.encoder_attn.k_proj"
CHANGES = {
    "pruned product": ("bart", lambda m: prune_weight(m.get_submodule(KEYS)), "k_proj has a weight that is not"),
    "pruned head": ("flan-t5", lambda m: prune_weight(m.lm_head), "lm_head has a weight that is not"),
    "constant": ("bart", lambda m: make_weight_a_buffer(m.get_submodule(KEYS)), "k_proj has a weight that is not"),
    "another class": ("bart", lambda m: change_class(m.get_submodule(KEYS)), "k_proj is a Squashing"),
    "wrapped head": ("t5", lambda m: setattr(m, "lm_head", torch.nn.Sequential(m.lm_head)), "lm_head is a Sequential"),
    "another norm": ("t5", lambda m: setattr(m.decoder, "final_layer_norm", torch.nn.LayerNorm(18)), "is a LayerNorm"),
}


def assert_same_gradients_with_a_warning(model, stock, reason, caplog):
    losses = []
    for each in (model, stock):
        each.zero_grad()
        losses.append(each(**collate(sentences(3))).loss)
        losses[-1].backward()
    torch.testing.assert_close(*losses)
    assert_same_gradients(model, stock)
    (warning,) = warnings_in(caplog)
    assert reason in warning


def converted_and_stock(family):
    """The first has already run on the engine."""
    model, stock = pair(family)
    hf_ext.convert(model)(**collate(sentences(3))).loss.backward()
    return model, stock


@pytest.mark.parametrize("name", CHANGES)
def test_the_trainer_gives_stocks_run(name, tmp_path, caplog):
    (family, change, reason), trainers = CHANGES[name], []
    for trainer_class in (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer):
        change(model := build(family))
        trainers.append(make_trainer(trainer_class, model, tmp_path))
        trainers[-1].train()
    assert_same_run(*trainers)
    (warning,) = warnings_in(caplog)
    assert reason in warning


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_first_update_runs(name, caplog):
    family, change, reason = CHANGES[name]
    model, stock = converted_and_stock(family)
    change(model)
    change(stock)
    assert_same_gradients_with_a_warning(model, stock, reason, caplog)


@pytest.mark.parametrize(
    ("family", "owner", "name", "reason"),
    [
        ("bart", modeling_bart.BartAttention, "forward", "BartAttention.forward was patched"),
        ("bart", modeling_bart.BartEncoder, "forward", "BartEncoder.forward was patched"),
        ("bart", modeling_bart.BartForConditionalGeneration, "forward", "Generation.forward was patched"),
        ("bart", torch.nn.LayerNorm, "forward", "LayerNorm.forward was patched"),
        ("t5", modeling_t5.T5Attention, "compute_bias", "T5Attention.compute_bias was patched"),
    ],
)
def test_a_patch_of_one_of_stocks_classes_runs(family, owner, name, reason, monkeypatch, caplog):
    patch(monkeypatch, owner, name)
    model, stock = pair(family)
    assert_same_gradients_with_a_warning(hf_ext.convert(model), stock, reason, caplog)


def test_an_attention_function_of_the_users_own_runs(monkeypatch, caplog):
    def sharper(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, 3 * query, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sharper", sharper)
    model, stock = converted_and_stock("bart")
    for each in (model, stock):
        each.set_attn_implementation("sharper")
    assert_same_gradients_with_a_warning(model, stock, "its attention, sharper, is not", caplog)


def test_any_bias_of_a_stacked_product_may_be_absent(tmp_path, caplog):
    trainers = []
    for trainer_class in (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer):
        model = build("bart")
        for name, module in model.named_modules():
            if name.endswith(("k_proj", "layers.0.self_attn.q_proj")):
                module.bias = None
        trainers.append(make_trainer(trainer_class, model, tmp_path))
        trainers[-1].train()
    assert_same_run(*trainers)
    assert warnings_in(caplog) == []


def test_a_patched_name_of_a_module_runs(monkeypatch, caplog):
    model, stock = converted_and_stock("bart")
    weights = torch.linspace(0.1, 3, VOCABULARY)
    monkeypatch.setattr(modeling_bart, "CrossEntropyLoss", functools.partial(torch.nn.CrossEntropyLoss, weights))
    assert_same_gradients_with_a_warning(model, stock, "modeling_bart.CrossEntropyLoss was patched", caplog)


@pytest.mark.parametrize("side", ["Encoder", "Decoder"])
def test_an_edit_in_one_stack_runs_and_leaves_the_other_fused(side, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LSACCEL_NO_REHEARSAL", "")
    model, stock = pair("bart")
    forward = inspect.unwrap(getattr(modeling_bart, f"Bart{side}Layer").forward)
    with edited(forward, tmp_path, "hidden_states = 0.1 * hidden_states"):
        reason = f"Bart{side}Layer.forward was edited"
        assert_same_gradients_with_a_warning(hf_ext.convert(model), stock, reason, caplog)
    assert f"leaves the {side.lower()} and the loss" in warnings_in(caplog)[0]
    runner = runner_for(model)
    assert runner.is_rehearsed and list(runner._stages) == [
        model.model.decoder if side == "Encoder" else model.model.encoder
    ]


def test_an_edited_comment_costs_nothing(tmp_path, caplog):
    with edited(inspect.unwrap(modeling_bart.BartAttention.forward), tmp_path, "# a note"):
        converted_and_stock("bart")
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("statement", "fused"),
    [("assert hidden_states is not None", True), ("hidden_states = 1.01 * hidden_states", False)],
)
def test_the_rehearsal_judges_code_of_no_known_release(statement, fused, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LSACCEL_NO_REHEARSAL", "")
    monkeypatch.setattr(releases, "_is_as_recorded", lambda *_: None)
    monkeypatch.setattr(provenance, "unknown_code", set())
    monkeypatch.setitem(releases._manifest("transformers"), "versions", [])
    model, stock = (each.eval() for each in pair("bart"))
    with edited(inspect.unwrap(modeling_bart.BartEncoderLayer.forward), tmp_path, statement), torch.no_grad():
        found, wanted = (each(**collate(sentences(3))).loss for each in (hf_ext.convert(model), stock))
    torch.testing.assert_close(found, wanted)
    assert runner_for(model).is_rehearsed and (warnings_in(caplog) == []) == fused
