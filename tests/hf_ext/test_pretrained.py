"""Real T5 weights, whose activations are far larger than random ones."""

import copy
import runpy
import sys
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers

from lsaccel import hf_ext
from tests.hf_ext.models import warnings_in
from tests.hf_ext.runs import logged, make_trainer
from tests.support.backends import relative_error

PAIRS = [
    ("The house is wonderful.", "Das Haus ist wunderbar."),
    (
        "Two dogs are playing in the snow behind the old school.",
        "Zwei Hunde spielen hinter der alten Schule im Schnee.",
    ),
    ("Thank you.", "Danke."),
]


def download(name):
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.model", "model.safetensors"])
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{name} cannot be had from the Hugging Face hub: {error}")


def load(name):
    folder = download(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    examples = [tokenizer(f"translate English to German: {source}", text_target=target) for source, target in PAIRS]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dropout_rate=0.0)
    return model, tokenizer, examples


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_stocks_loss_gradients_and_text(name, tmp_path, caplog):
    stock, tokenizer, examples = load(name)
    model, batch = copy.deepcopy(stock), transformers.DataCollatorForSeq2Seq(tokenizer)(examples)
    losses = [
        make_trainer(hf_ext.Seq2SeqTrainer, model, tmp_path).compute_loss(model, dict(batch)),
        stock(**batch).loss,
    ]
    assert losses[0].item() == pytest.approx(
        losses[1].item(), abs=2e-5
    )  # five units in the last place of a logit of 40
    torch.autograd.backward(losses)
    for (key, own), expected in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (own.grad - expected.grad).norm() <= 1e-3 * expected.grad.norm(), key
    own, expected = (each.generate(**batch, num_beams=2, max_length=14) for each in (model, stock))
    assert own.tolist() == expected.tolist() and "Haus" in tokenizer.decode(own[0])
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_fp16_stays_close_to_fp32(name, caplog):
    """Stock's own loss in fp16 is not a number for Flan-T5."""
    exact, tokenizer, examples = load(name)
    batch, losses, gradients = transformers.DataCollatorForSeq2Seq(tokenizer)(examples[:1]), [], []
    for parameter in exact.parameters():
        parameter.requires_grad_(parameter.dim() == 1)  # a CPU is slow to make a matrix's gradient in fp16
    own = hf_ext.convert(copy.deepcopy(exact), loss_only=True)
    for model in (own, exact):
        with torch.autocast("cpu", torch.float16, enabled=model is own):
            losses.append(model.train()(**batch).loss)
        (256 * losses[-1]).backward()
        gradients.append(torch.cat([each.grad for each in model.parameters() if each.requires_grad]))
    assert relative_error(*losses) < 1e-2 and relative_error(*gradients) < 2e-2
    with torch.autocast("cpu", torch.float16):
        assert "Haus" in tokenizer.decode(own.eval().generate(**batch, max_length=8)[0])
    assert warnings_in(caplog) == []


def test_flan_t5_learns_in_bf16_as_stock_does(tmp_path):
    curves = []
    for trainer_class in (hf_ext.Seq2SeqTrainer, transformers.Seq2SeqTrainer):
        model, tokenizer, examples = load("google/flan-t5-small")
        extras = {"data_collator": transformers.DataCollatorForSeq2Seq(tokenizer), "train_dataset": examples[::2]}
        settings = {"max_steps": 3, "learning_rate": 3e-4, "warmup_steps": 0, "bf16": True, "adam_epsilon": 1e-8}
        trainer = make_trainer(trainer_class, model, tmp_path, extras=extras, **settings)
        trainer.train()
        curves.append(logged(trainer, "loss"))
    assert curves[0] == pytest.approx(curves[1], abs=0.03 * curves[1][0]) and curves[0][-1] < 0.8 * curves[0][0]


@pytest.mark.parametrize(("options", "saved"), [([], "model"), (["--lora"], "adapter_model")])
def test_the_example_prints_bleu_before_and_after(options, saved, tmp_path, monkeypatch, capsys):
    for split in ("train", "test"):
        for language, lines in zip(("en", "de"), zip(*PAIRS[:1], strict=True), strict=True):
            (tmp_path / f"{split}.{language}").write_text("\n".join(lines), encoding="utf-8")
    script = Path(__file__).parents[2] / "examples" / "huggingface" / "finetune.py"
    flags = [
        "--model",
        download("google-t5/t5-small"),
        "--output_dir",
        str(tmp_path / "out"),
        "--learning_rate",
        "1e-5",
    ]
    monkeypatch.setattr(sys, "argv", [str(script), str(tmp_path), *flags, *options, "--generation_num_beams", "1"])
    runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    assert "Before: BLEU = 100" in printed and "After:  BLEU = 100" in printed
    assert (tmp_path / "out" / f"{saved}.safetensors").is_file()
