"""A converted model's `generate` against transformers' own, in fp32."""

import pytest
import torch
import transformers

from lsaccel import hf_ext
from tests.hf_ext.models import END, FAMILIES, PAD, collate, pair, sentences, warnings_in
from tests.hf_ext.runs import make_trainer
from tests.support.distributions import p_value

SUMMARISING = {
    "num_beams": 4,
    "no_repeat_ngram_size": 2,
    "min_length": 5,
    "length_penalty": 2.0,
    "early_stopping": True,
}


def generators(family, **settings):
    """Random weights would hardly ever end a sentence, so the end token is made likelier."""
    models = pair(family, **settings)
    for model in models:
        model.lm_head.weight.data[END] *= 3
        model.generation_config.update(forced_eos_token_id=None, suppress_tokens=[PAD] if family == "m2m100" else None)
    return hf_ext.convert(models[0]).eval(), models[1].eval()


def assert_same_tokens(model, stock, side="right", **settings):
    batch = collate(sentences(4), side)
    del batch["labels"]
    outputs, options = [], {name: each for name, each in ({"max_length": 12} | settings).items() if each is not None}
    for each in (model, stock):
        torch.manual_seed(0)
        outputs.append(each.generate(**batch, **options))
    assert outputs[0].tolist() == outputs[1].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_and_beam_search_give_stocks_tokens(family, caplog):
    model, stock = generators(family)
    assert_same_tokens(model, stock)
    assert_same_tokens(model, stock, "left", num_beams=3)
    assert_same_tokens(model, stock, **SUMMARISING, forced_bos_token_id=7, forced_eos_token_id=END)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3, "early_stopping": "never", "length_penalty": 0.5},
        {"num_beams": 3, "length_penalty": -1.0, "num_return_sequences": 2},
        {"num_beams": 4, "bad_words_ids": [[token] for token in range(20, 60)], "renormalize_logits": True},
        {"num_beams": 2, "bad_words_ids": [[first, second] for first in range(3, 40) for second in range(3, 71, 2)]},
        {"max_length": None, "max_new_tokens": 6, "min_new_tokens": 4, "suppress_tokens": list(range(3, 30))},
        {"num_beams": 3, "decoder_input_ids": torch.tensor([[END, 5, 6 + index] for index in range(4)])},
        {"num_beams": 2, "pad_token_id": 0, "no_repeat_ngram_size": 1},
        {"max_length": None, "forced_eos_token_id": END},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 1.7, "num_beams": 3},
        {"repetition_penalty": 0.6, "num_beams": 3, "renormalize_logits": True},
        {"begin_suppress_tokens": list(range(2, 50)), "forced_bos_token_id": 7},
        {"eos_token_id": -1, "num_beams": 2},
        {"do_sample": True, "top_k": 1},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_the_usual_settings_act_as_in_stock(settings, caplog):
    assert_same_tokens(*generators("bart"), **settings)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"do_sample": True, "num_beams": 2}, "samples under a beam"),
        ({"encoder_no_repeat_ngram_size": 1, "labels": torch.ones(4, 2)}, "EncoderNoRepeatNGramLogitsProcessor"),
        ({"eos_token_id": [END, 5]}, "several tokens"),
        ({"prefix_allowed_tokens_fn": lambda sentence, ids: [4, 5 + sentence]}, "PrefixConstrainedLogitsProcessor"),
        ({"max_length": 90, "forced_bos_token_id": END}, "forced first tokens"),
    ],
)
def test_anything_else_is_stocks_with_one_warning(settings, reason, caplog):
    model, stock = generators("mbart")
    for _ in range(2):
        assert_same_tokens(model, stock, **settings)
    (warning,) = warnings_in(caplog)
    assert reason in warning


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 0, "temperature": 0.4},
        {"top_k": 6, "top_p": 0.7, "repetition_penalty": 3.0},
        {"top_k": 0, "top_p": 0.7, "temperature": 0.7, "suppress_tokens": list(range(3, 40))},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_samples_have_stocks_distribution_and_a_seed_repeats_them(settings, graph_device, caplog):
    def draw(model, seed, count=600, **changes):
        torch.manual_seed(seed)
        options = settings | changes | {"do_sample": True, "max_length": 3, "num_return_sequences": count}
        return list(map(tuple, model.generate(torch.tensor([[5, 9, END]], device=graph_device), **options).tolist()))

    model, stock = (each.to(graph_device) for each in generators("bart"))
    own = draw(model, 0)
    assert p_value(own, draw(stock, 1)) > 1e-3 > p_value(own, draw(stock, 1, temperature=0.2))
    assert draw(model, 0, 20) == own[:20] != draw(model, 1, 20) and warnings_in(caplog) == []


def test_a_first_token_that_takes_no_position_is_left_to_stock(caplog):
    assert_same_tokens(*generators("m2m100"), decoder_start_token_id=PAD)
    (warning,) = warnings_in(caplog)
    assert "which has no position" in warning


def test_a_models_own_preparation_of_each_step_runs(caplog):
    def always_five(input_ids, **arguments):
        return type(stock).prepare_inputs_for_generation(stock, torch.full_like(input_ids, 5), **arguments)

    model, stock = generators("bart")
    model.prepare_inputs_for_generation = stock.prepare_inputs_for_generation = always_five
    assert_same_tokens(model, stock)
    (warning,) = warnings_in(caplog)
    assert "prepare_inputs_for_generation" in warning


def test_scores_come_from_stocks_search():
    ids = collate(sentences(1))["input_ids"]
    settings = {"num_beams": 2, "max_length": 6, "return_dict_in_generate": True, "output_scores": True}
    own, expected = (each.generate(ids, **settings) for each in generators("t5"))
    torch.testing.assert_close(own.sequences_scores, expected.sequences_scores)


def test_predict_with_generate_follows_the_weights_through_training(tmp_path, caplog):
    results = []
    settings = {"predict_with_generate": True, "generation_num_beams": 2, "generation_max_length": 8, "max_steps": 3}
    for model, trainer_class in zip(pair("marian"), (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer), strict=True):
        trainer = make_trainer(trainer_class, model, tmp_path, **settings, learning_rate=0.03)
        before = trainer.predict(trainer.eval_dataset)
        trainer.train()
        results.append((before, trainer.predict(trainer.eval_dataset)))
    for own, expected in zip(*results, strict=True):
        assert own.predictions.tolist() == expected.predictions.tolist()
        assert own.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)
    assert results[0][0].predictions.tolist() != results[0][1].predictions.tolist() and warnings_in(caplog) == []
