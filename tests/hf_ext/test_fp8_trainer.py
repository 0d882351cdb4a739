"""The trainer's `fp8=True`, with FP8 forced on at a tiny size."""

import pytest

from lsaccel import hf_ext
from lsaccel.errors import UserError
from tests.hf_ext.adapters import with_lora
from tests.hf_ext.models import build
from tests.hf_ext.runs import logged, make_trainer

SIZES = {
    "marian": {"d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 16},
    "flan-t5": {"d_model": 32, "d_kv": 16, "d_ff": 48},
}


@pytest.mark.parametrize("family", SIZES)
def test_losses_follow_those_of_16_bits(family, tmp_path, fp8_products):
    losses = []
    for fp8 in (False, True):
        model = build(family, **SIZES[family])
        trainer = make_trainer(hf_ext.Seq2SeqTrainer, model, tmp_path, bf16=True, max_steps=3, extras={"fp8": fp8})
        trainer.train()
        losses.append(logged(trainer, "loss"))
        assert ((64, 32) in fp8_products) == fp8  # the projection's gradient, less the vocabulary's tail
    assert losses[1] != losses[0] and losses[1] == pytest.approx(losses[0], rel=0.03)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj", "fc1"], ["out_proj", "fc2", "lm_head"]])
def test_products_with_adapters_stay_in_16_bits_among_the_others(targets, tmp_path, fp8_products):
    norms = []
    for fp8 in (False, True):
        model = with_lora(build("marian", **SIZES["marian"]), target_modules=targets)
        trainer = make_trainer(hf_ext.Seq2SeqTrainer, model, tmp_path, bf16=True, max_steps=1, extras={"fp8": fp8})
        trainer.train()
        norms += logged(trainer, "grad_norm")
    assert fp8_products and norms[1] == pytest.approx(norms[0], rel=0.1)


def test_a_model_with_an_adapter_on_every_product_is_refused(tmp_path):
    trainer = make_trainer(hf_ext.Seq2SeqTrainer, with_lora(build("bart")), tmp_path, bf16=True, extras={"fp8": True})
    with pytest.raises(UserError, match="FP8 would change nothing"):
        trainer.train()


def test_fp32_and_a_model_that_is_not_fused_are_refused(tmp_path):
    trainer = make_trainer(hf_ext.Seq2SeqTrainer, build("bart"), tmp_path, extras={"fp8": True})
    with pytest.raises(UserError, match="fp16 or bf16"):
        trainer.train()
    with pytest.raises(UserError, match="fp8=True needs the fused model"):
        make_trainer(hf_ext.Seq2SeqTrainer, build("bart", activation_function="mish"), tmp_path, extras={"fp8": True})
