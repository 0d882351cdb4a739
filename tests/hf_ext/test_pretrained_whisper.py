"""The real whisper-tiny, on speech that espeak-ng makes."""

import copy
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import soundfile
import soxr
import torch
import transformers

from lsaccel import hf_ext
from lsaccel.errors import UserError
from tests.hf_ext.models import warnings_in
from tests.hf_ext.runs import make_trainer
from tests.hf_ext.test_pretrained import download

pytestmark = pytest.mark.skipif(shutil.which("espeak-ng") is None, reason="espeak-ng is not installed")
SCRIPT = Path(__file__).parents[2] / "examples" / "huggingface" / "finetune_whisper.py"
SECONDS = 4


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def clips(example, tmp_path_factory):
    return example["synthesise_clips"](tmp_path_factory.mktemp("speech"))


def load():
    folder = download("openai/whisper-tiny")
    processor = transformers.WhisperProcessor.from_pretrained(folder, language="de", task="transcribe")
    return transformers.WhisperForConditionalGeneration.from_pretrained(folder), processor


def test_stocks_loss_gradients_and_transcript(example, clips, tmp_path, caplog):
    stock, processor = load()
    model, batch = copy.deepcopy(stock), example["Collator"](processor)(clips[:1])
    trainer = make_trainer(hf_ext.Seq2SeqTrainer, model, tmp_path)
    losses = [trainer.compute_loss(model, dict(batch)), stock(**batch).loss]
    assert losses[0].item() == pytest.approx(losses[1].item(), abs=1e-4)
    torch.autograd.backward(losses)
    for (name, own), expected in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert not expected.requires_grad or (own.grad - expected.grad).norm() <= 2e-3 * expected.grad.norm(), name

    wave, rate = soundfile.read(clips[0].path, dtype="float32")
    parts = {"tokenizer": processor.tokenizer, "feature_extractor": processor.feature_extractor, "device": "cpu"}
    pipelines = [transformers.pipeline("automatic-speech-recognition", each, **parts) for each in (model, stock)]
    settings = {"language": "de", "num_beams": 2, "max_new_tokens": 16}
    own, expected = (each(soxr.resample(wave, rate, 16000), generate_kwargs=dict(settings)) for each in pipelines)
    assert own == expected and "Bahnhof" in own["text"] and warnings_in(caplog) == []


def test_the_example_lowers_the_word_error_rate_as_stock_does(example, clips, tmp_path, monkeypatch, capsys):
    """The model hears only a few seconds here, which makes it several times cheaper."""
    model, processor = load()
    model.config.max_source_positions = frames = 50 * SECONDS
    model.model.encoder.embed_positions.weight.data = model.model.encoder.embed_positions.weight[:frames].clone()
    processor.feature_extractor = transformers.WhisperFeatureExtractor(chunk_length=SECONDS)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    rows = "".join(f"{clip.path},{clip.text}\n" for clip in clips[::2])
    (tmp_path / "metadata.csv").write_text(f"file_name,transcription\n{rows}", encoding="utf-8")
    flags = f"--model {tmp_path}/model --output_dir {tmp_path}/out --max_steps 4 --generation_max_length 14"
    rates = []
    for trainer in ([], ["--stock"]):
        monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags.split(), str(tmp_path), "--language", "de", *trainer])
        example["main"]()
        rates.append([float(rate) for rate in re.findall(r"WER = ([\d.]+)%", capsys.readouterr().out)])
    assert rates[0] == rates[1] and rates[0][1] < 0.7 * rates[0][0]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("path,text\n", "must name the columns"),
        ("file_name,transcription\nlong.wav,Ja, gut\n", "line 2 .* too many columns"),
        ("file_name,transcription\nabsent.wav,Ja\n", "does not exist"),
        ("file_name,transcription\nlong.wav,Ja\n", "longer than 30 s"),
    ],
)
def test_the_example_refuses_a_bad_table_before_training(table, cause, example, tmp_path):
    soundfile.write(tmp_path / "long.wav", torch.zeros(31_000).numpy(), 1000)
    (tmp_path / "metadata.csv").write_text(table)
    with pytest.raises(UserError, match=cause):
        example["read_clips"](tmp_path)
