"""Tiny models of every family at odd sizes, and sentences for them."""

import copy

import numpy as np
import torch
import transformers

VOCABULARY, PAD, END = 71, 1, 2
_BART = {
    "d_model": 18,
    **{"encoder_layers": 2, "encoder_attention_heads": 3, "encoder_ffn_dim": 21},
    **{"decoder_layers": 3, "decoder_attention_heads": 2, "decoder_ffn_dim": 13},
    **{"dropout": 0.0, "attention_dropout": 0.0, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0},
    **{"max_position_embeddings": 40, "init_std": 0.2},
}
_T5 = {
    **{"d_model": 18, "d_kv": 5, "num_heads": 3, "d_ff": 21, "num_layers": 3, "num_decoder_layers": 2},
    **{"dropout_rate": 0.0, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 10},
}
FAMILIES = {
    "marian": (
        "marian",
        _BART | {"activation_function": "swish", "scale_embedding": True, "decoder_start_token_id": PAD},
    ),
    "bart": ("bart", _BART),
    "mbart": ("mbart", _BART | {"scale_embedding": True}),
    "m2m100": ("m2m_100", _BART),
    "t5": ("t5", _T5 | {"decoder_start_token_id": PAD}),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", _T5),
}


def build(family, **settings):
    model_type, sizes = FAMILIES[family]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": END}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **tokens | sizes | settings)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        for vector in (each for each in model.parameters() if each.dim() == 1):
            vector += 0.1 * torch.randn_like(vector)
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(0, 0.3)
        if family in ("flan-t5", "mt5"):  # as in their published checkpoints
            model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    return model


def pair(family, **settings):
    model = build(family, **settings)
    return model, copy.deepcopy(model)


def sentences(count, longest=12, seed=0):
    generator = np.random.default_rng(seed)

    def sentence():
        return [*generator.integers(3, VOCABULARY, generator.integers(1, longest)).tolist(), END]

    return [{"input_ids": sentence(), "labels": sentence()} for _ in range(count)]


def collate(examples, side="right"):
    def padded(rows, value):
        width = max(map(len, rows))
        gaps = [[value] * (width - len(row)) for row in rows]
        left = side == "left" and value != -100
        return torch.tensor([gap + row if left else row + gap for row, gap in zip(rows, gaps, strict=True)])

    ids = padded([each["input_ids"] for each in examples], PAD)
    labels = padded([each["labels"] for each in examples], -100)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


def collate_with_decoder_input(examples):
    """As `DataCollatorForSeq2Seq` does when it knows the model, which stock's label smoothing needs."""
    batch = collate(examples)
    previous = batch["labels"].roll(1, dims=1)
    previous[:, 0] = END
    return batch | {"decoder_input_ids": previous.masked_fill(previous == -100, PAD)}


def assert_same_gradients(model, stock, tolerance=2e-5):
    scale = max(each.grad.abs().max() for each in stock.parameters() if each.grad is not None)
    for (name, own), expected in zip(model.named_parameters(), stock.parameters(), strict=True):
        assert (own.grad is None) == (expected.grad is None), name
        if own.grad is not None:
            assert (own.grad - expected.grad).abs().max() <= tolerance * scale, name


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "lsaccel" and record.levelno >= 30]
