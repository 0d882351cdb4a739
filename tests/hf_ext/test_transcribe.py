"""`generate` for speech and images against transformers' own, in fp32."""

import pytest
import torch
import transformers

from lsaccel import hf_ext
from lsaccel.engine.decoding import DecodingCache
from tests.hf_ext.adapters import with_lora
from tests.hf_ext.models import (
    BINS,
    END,
    FEATURE_FAMILIES,
    FRAMES,
    MORE_FAMILIES,
    PAD,
    collator_for,
    features_of,
    pair,
    sentences,
    warnings_in,
)
from tests.hf_ext.runs import make_trainer

# Whisper's own order: text, the end, and then the start, languages, tasks, other marks and times.
WHISPER_END = 40
SPECIAL = {
    **{"decoder_start_token_id": 41, "lang_to_id": {"<|en|>": 42, "<|de|>": 43, "<|fr|>": 44}},
    **{"task_to_id": {"translate": 45, "transcribe": 46}, "prev_sot_token_id": 47, "no_timestamps_token_id": 49},
    **{"is_multilingual": True, "eos_token_id": WHISPER_END, "pad_token_id": WHISPER_END, "max_length": 12},
}


def whispers():
    models = pair("whisper")
    for model in models:
        model.proj_out.weight.data[WHISPER_END] *= 2
        model.model.encoder.conv2.weight.data *= 5  # so that clips differ
        model.generation_config = transformers.GenerationConfig(
            **SPECIAL, suppress_tokens=[*range(0, 40, 3), *range(41, 49)], begin_suppress_tokens=[*range(15, 41)]
        )
    return hf_ext.convert(models[0]).eval(), models[1].eval()


def clips(count=4, frames=FRAMES):
    return torch.randn(count, BINS, frames, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", [*MORE_FAMILIES, *list(FEATURE_FAMILIES)[1:]])
def test_greedy_and_beam_search_give_stocks_tokens(family, caplog):
    model, stock = (each.eval() for each in pair(family))
    batch = collator_for(family)(sentences(3))
    del batch["labels"]
    hf_ext.convert(model)
    for beams in (1, 3):
        settings = {
            "num_beams": beams,
            "max_length": 7,
            "suppress_tokens": [PAD],
            "eos_token_id": END,
            "forced_eos_token_id": END,
        }
        assert model.generate(**batch, **settings).tolist() == stock.generate(**batch, **settings).tolist()
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"language": ["de", "en", "fr", "de"], "task": "translate", "num_beams": 3},
        {"language": "de", "prompt_ids": torch.tensor([47, 5, 8]), "num_beams": 2, "no_repeat_ngram_size": 1},
    ],
    ids=["detected language", "given languages", "prompt"],
)
def test_short_clips_get_stocks_tokens_from_the_engines_search(settings, caplog):
    own, expected = (each.generate(clips(), suppress_tokens=[*range(41, 71)], **settings) for each in whispers())
    assert own.tolist() == expected.tolist() and warnings_in(caplog) == []
    assert len(set(map(tuple, own.tolist()))) > 1


@pytest.mark.parametrize(
    ("frames", "settings"),
    [
        (FRAMES, {"num_beams": 2}),
        (3 * FRAMES, {"condition_on_prev_tokens": True}),
        (2 * FRAMES, {"logprob_threshold": -3.0, "no_speech_threshold": 0.5, "temperature": (0.0, 0.5)}),
    ],
    ids=["short", "long", "fallback"],
)
def test_timestamps_are_stocks_on_the_engines_decoder_step(frames, settings, monkeypatch, caplog):
    steps, step = [], DecodingCache.step
    monkeypatch.setattr(DecodingCache, "step", lambda *args: (steps.append(1), step(*args))[1])
    mask, results = (torch.arange(frames) < torch.tensor([[frames], [frames - 9], [frames]])).long(), []
    for model in whispers():
        torch.manual_seed(0)
        options = {"attention_mask": mask, "return_timestamps": True, "return_segments": True, "language": "en"}
        output = model.generate(clips(3, frames), **options, **settings)
        times = [[(float(each["start"]), float(each["end"])) for each in clip] for clip in output["segments"]]
        results.append((output["sequences"].tolist(), times))
    assert results[0] == results[1] and steps
    assert all("the search in" in warning for warning in warnings_in(caplog))


def test_adapters_act_in_replayed_searches_and_steps(graph_device, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    models = [with_lora(each, target_modules=["q_proj", "v_proj"]).to(graph_device).eval() for each in whispers()]
    for settings in ({"suppress_tokens": [*range(41, 71)], "num_beams": 2}, {"return_timestamps": True}):
        with torch.inference_mode():
            own, expected = (each.generate(clips(2).to(graph_device), **settings) for each in models)
        assert own.tolist() == expected.tolist()
    (warning,) = warnings_in(caplog)
    assert "WhisperTimeStampLogitsProcessor" in warning


def test_predict_with_generate_transcribes_as_stock_does(tmp_path, caplog):
    results = []
    for model, trainer_class in zip(whispers(), (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer), strict=True):
        model.generation_config.suppress_tokens = [*range(41, 71)]
        trainer = make_trainer(trainer_class, model, tmp_path, predict_with_generate=True, **features_of("whisper"))
        results.append(trainer.predict(trainer.eval_dataset))
    assert results[0].predictions.tolist() == results[1].predictions.tolist() and warnings_in(caplog) == []
    assert results[0].metrics["test_loss"] == pytest.approx(results[1].metrics["test_loss"], rel=1e-4)
