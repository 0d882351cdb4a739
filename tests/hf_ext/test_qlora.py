"""A base that bitsandbytes loaded in 4 bits, against bitsandbytes' own products."""

import peft
import pytest
import torch
import transformers

from lsaccel import hf_ext
from tests.hf_ext.adapters import with_lora
from tests.hf_ext.models import assert_same_gradients, build, collate, features_of, sentences, warnings_in
from tests.hf_ext.runs import UPDATES, assert_same_run, logged
from tests.hf_ext.test_trainer import train_both, whole_steps  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:bitsandbytes")
BATCH = collate(sentences(4))
# Matrices of several blocks of 64, and more than 256 blocks in the widest, so that its scales have two groups.
WIDE = {"d_model": 64, "encoder_ffn_dim": 320, "encoder_attention_heads": 4}


def quantised(folder, family, kind="nf4", double=True, dtype=torch.float32, sizes=None, **settings):
    model = build(family, **sizes or {})
    model.save_pretrained(folder / "base")
    options = {"quant_type": kind, "use_double_quant": double, "compute_dtype": dtype}
    options = {f"bnb_4bit_{name}": value for name, value in options.items()}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options, **settings)
    model = type(model).from_pretrained(folder / "base", quantization_config=config, dtype=dtype, device_map="cpu")
    for module in model.modules():  # on some CPUs stock would otherwise repack its weights, and round them again
        module.support_avx512bf16_for_cpu = False
    return model


@pytest.mark.parametrize(
    ("family", "kind", "double", "sizes"),
    [("bart", "nf4", True, WIDE), ("flan-t5", "fp4", False, {}), ("whisper", "nf4", False, {})],
)
def test_ten_updates_give_stocks_losses_and_weights(family, kind, double, sizes, tmp_path, whole_steps, caplog):  # noqa: F811
    def make_model():
        return with_lora(peft.prepare_model_for_kbit_training(quantised(tmp_path, family, kind, double, sizes=sizes)))

    own, stock = train_both(tmp_path, make_model, **features_of(family))
    assert_same_run(own, stock)
    assert len(whole_steps) >= UPDATES and warnings_in(caplog) == []
    assert sum(each.dtype == torch.uint8 for each in own.model.parameters()) > 20


def test_a_converted_model_with_a_4_bit_head_replays_generates_and_merges(tmp_path, stand_in_capturer, caplog):
    settings = {"kind": "fp4", "llm_int8_skip_modules": []}
    model, stock = (with_lora(quantised(tmp_path, "flan-t5", **settings)).train() for _ in range(2))
    assert model.lm_head.weight.dtype == torch.uint8
    losses = hf_ext.convert(model)(**BATCH).loss, stock(**BATCH).loss
    torch.testing.assert_close(*losses)
    torch.autograd.backward(losses)
    assert_same_gradients(model, stock)
    for change in (lambda each: each.eval(), lambda each: each.merge_and_unload()):
        own, expected = (change(each).generate(**BATCH, num_beams=2, max_length=6) for each in (model, stock))
        assert own.tolist() == expected.tolist()
    assert stand_in_capturer.replays and warnings_in(caplog) == []


def test_bf16_passes_its_rehearsal_and_follows_stock(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("LSACCEL_NO_REHEARSAL", "")

    def make_model():
        return with_lora(quantised(tmp_path, "t5", dtype=torch.bfloat16))

    own, stock = train_both(tmp_path, make_model, bf16=True, max_steps=3)
    assert logged(own, "loss") == pytest.approx(logged(stock, "loss"), rel=2e-2) and warnings_in(caplog) == []


def test_a_product_that_is_only_partly_in_4_bits_runs_as_stock(tmp_path, caplog):
    model = quantised(tmp_path, "t5", llm_int8_skip_modules=["lm_head", "encoder.block.0.layer.0.SelfAttention.k"])
    hf_ext.convert(model)
    (warning,) = warnings_in(caplog)
    assert "only some of the projections that share an input are in 4 bits" in warning
