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
# Only what is particular to each of these is tested, since they share the others' code.
MORE_FAMILIES = {
    "pegasus": ("pegasus", _BART | {"scale_embedding": True}),
    "plbart": ("plbart", _BART),
    "blenderbot": ("blenderbot", _BART | {"scale_embedding": True, "encoder_no_repeat_ngram_size": 0}),
    "umt5": ("umt5", _T5 | {"attn_implementation": "eager"}),  # under SDPA, 5.17's decoder is not causal
}
BINS, FRAMES = 7, 22
_TROCR = {"model_type": "trocr", "cross_attention_hidden_size": 10, "is_decoder": True} | _BART
_SMALL = {"hidden_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 11}
_VIT = _SMALL | {"model_type": "vit", "image_size": 6, "patch_size": 2}
_WAV2VEC2 = _SMALL | {
    **{"model_type": "wav2vec2", "conv_dim": (5, 5), "conv_stride": (2, 2), "conv_kernel": (3, 2)},
    **{"num_conv_pos_embeddings": 3, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0, "layerdrop": 0.0},
    **dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout"), 0.0),
}
_MBART = {"model_type": "mbart", "is_decoder": True, "scale_embedding": True} | _BART | {"encoder_layers": 3}
_WHISPER = {"num_mel_bins": BINS, "max_source_positions": FRAMES // 2, "max_target_positions": 40, "bos_token_id": END}
# For each, the name of its input and the shape of one example's.
FEATURE_FAMILIES = {
    "whisper": ("input_features", (BINS, FRAMES)),
    "speech2text": ("input_features", (FRAMES, BINS)),
    "trocr": ("pixel_values", (3, 6, 6)),
    "trocr-sinusoids": ("pixel_values", (3, 6, 6)),
    "donut": ("pixel_values", (3, 6, 6)),
    "wav2vec2-mbart": ("input_values", (2 * FRAMES,)),
}
_FEATURE_MODELS = {
    "whisper": ("whisper", _BART | _WHISPER | {"scale_embedding": True, "begin_suppress_tokens": None}),
    "speech2text": ("speech_to_text", _BART | {"input_feat_per_channel": BINS, "conv_channels": 6}),
    "trocr": ("vision-encoder-decoder", {"encoder": _VIT, "decoder": _TROCR}),
    "trocr-sinusoids": (
        "vision-encoder-decoder",
        {"encoder": _VIT, "decoder": _TROCR | {"use_learned_position_embeddings": False, "layernorm_embedding": False}},
    ),
    "donut": ("vision-encoder-decoder", {"encoder": _VIT, "decoder": _MBART}),
    "wav2vec2-mbart": ("speech-encoder-decoder", {"encoder": _WAV2VEC2, "decoder": _MBART}),
}
_CLASSES = {
    "input_ids": transformers.AutoModelForSeq2SeqLM,
    "pixel_values": transformers.AutoModelForImageTextToText,
}


def build(family, **settings):
    model_type, sizes = copy.deepcopy((FAMILIES | MORE_FAMILIES | _FEATURE_MODELS)[family])
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": END}
    if "decoder" in sizes:
        sizes["decoder"] |= tokens | {"add_cross_attention": True}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **tokens | sizes | settings)
    source = FEATURE_FAMILIES.get(family, ["input_ids"])[0]
    model = _CLASSES.get(source, transformers.AutoModelForSpeechSeq2Seq).from_config(config)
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


def collator_for(family):
    """Makes a sentence's source into the family's kind of input, as long as the sentence is where there is a mask."""
    if family not in FEATURE_FAMILIES:
        return collate
    name, shape = FEATURE_FAMILIES[family]

    def collate_features(examples):
        sources = [each["input_ids"] for each in examples]
        values = np.stack([np.random.default_rng(ids).standard_normal(shape, np.float32) for ids in sources])
        batch = {name: torch.from_numpy(values), "labels": collate(examples)["labels"]}
        if name != "pixel_values":
            batch["attention_mask"] = torch.tensor([[i < 10 + len(ids) for i in range(max(shape))] for ids in sources])
            batch["attention_mask"] = batch["attention_mask"].long()
        return batch

    return collate_features


def features_of(family):
    """The trainer's settings for the family's kind of input."""
    return {"remove_unused_columns": False, "extras": {"data_collator": collator_for(family)}}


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
