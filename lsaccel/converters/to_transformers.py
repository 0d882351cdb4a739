"""A folder that transformers opens with its `Auto` classes: the built-in model that computes what fairseq's does."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from lsaccel.converters.trained import TrainedModel
from lsaccel.errors import UserError
from lsaccel.text.pieces import BOS, EOS, PAD

# (pre-norm, a norm after the embeddings) -> model type. The two with that norm learn their positions.
# Marian is post-norm too, but has other sinusoids than fairseq, and drops a table of ours whenever it is saved.
_MODEL_TYPES = {(True, False): "m2m_100", (True, True): "mbart", (False, False): "fsmt", (False, True): "bart"}
_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "tanh", "linear", "swish")},
    **{"gelu_accurate": "gelu_new", "gelu_fast": "gelu_new", "relu_squared": "relu2"},
}
_TOKEN_IDS = {"bos_token_id": BOS, "pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": EOS}
_LONGEST_TRANSLATION = 512
_OPENING = """\
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSeq2SeqLM.from_pretrained(".")


"""
_ONE_PAIR = """\
def translate(sentences):
    outputs = model.generate(**tokenizer(sentences, padding=True, return_tensors="pt"))
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)
"""
_MULTILINGUAL = """\
def translate(sentences, source_lang, target_lang):
    source_tag, target_tag = TAGS[source_lang, target_lang]
    inputs = tokenizer([f"{source_tag or ''} {sentence}" for sentence in sentences], padding=True, return_tensors="pt")
    outputs = model.generate(**inputs, forced_bos_token_id=target_tag and tokenizer.convert_tokens_to_ids(target_tag))
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)
"""


def write(trained: TrainedModel, folder: Path) -> None:
    transformers.utils.logging.disable_progress_bar()
    model = transformers.AutoModelForSeq2SeqLM.from_config(_configuration(trained))
    _copy_weights(trained, model)
    model.generation_config = transformers.GenerationConfig(
        num_beams=5,  # these are `lsaccel translate`'s search
        early_stopping=True,
        min_length=2,
        max_length=min(_LONGEST_TRANSLATION, trained.model.max_decoder_positions()),
        suppress_tokens=[PAD],
        **_TOKEN_IDS,
    )
    model.save_pretrained(folder)
    _write_tokenizer(trained, folder)
    example = _OPENING + (_MULTILINGUAL if trained.languages else _ONE_PAIR)
    (folder / "README.md").write_text(trained.describe("transformers", example), encoding="utf-8")

    source, target = (torch.tensor([ids]) for ids in trained.probe())
    with torch.no_grad():
        saved = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        logits = saved(input_ids=source, decoder_input_ids=target.roll(1), use_cache=False).logits
    trained.check("transformers", logits.log_softmax(-1).gather(2, target[..., None]).flatten().tolist())


def _configuration(trained: TrainedModel) -> transformers.PreTrainedConfig:
    def refusal(reason: str) -> UserError:
        return UserError(f"no model of transformers can express {trained.name}: {reason}")

    def of_both_sides(name: str) -> Any:
        encoder, decoder = (trained.setting(f"{side}_{name}") for side in ("encoder", "decoder"))
        if encoder != decoder:
            flag = name.replace("_", "-")
            raise refusal(f"--encoder-{flag} and --decoder-{flag} differ")
        return encoder

    if trained.source_symbols != trained.target_symbols:
        raise refusal("its two languages have different dictionaries. CTranslate2 can take it")
    if (activation := str(trained.setting("activation_fn"))) not in _ACTIVATIONS:
        raise refusal(f"it has --activation-fn {activation}")
    pre_norm, embedding_norm = bool(of_both_sides("normalize_before")), bool(trained.setting("layernorm_embedding"))
    if of_both_sides("learned_pos") and not embedding_norm:
        raise refusal("it has learned positions without --layernorm-embedding. CTranslate2 can take it")
    model_type, size = _MODEL_TYPES[pre_norm, embedding_norm], len(trained.target_symbols)
    settings = {
        "d_model": of_both_sides("embed_dim"),
        "activation_function": _ACTIVATIONS[activation],
        "scale_embedding": not trained.setting("no_scale_embedding"),
        "tie_word_embeddings": bool(trained.setting("share_all_embeddings")),
        "max_position_embeddings": min(trained.model.max_positions()),
        **{name: trained.setting(name) or 0.0 for name in ("dropout", "attention_dropout", "activation_dropout")},
        **_TOKEN_IDS,
    }
    for side in ("encoder", "decoder"):
        settings[f"{side}_layers"] = len(getattr(trained.model, side).layers)
        settings[f"{side}_ffn_dim"] = trained.setting(f"{side}_ffn_embed_dim")
        settings[f"{side}_attention_heads"] = trained.setting(f"{side}_attention_heads")
        settings[f"{side}_layerdrop"] = float(trained.setting(f"{side}_layerdrop") or 0)
    if model_type == "fsmt":
        settings.update(src_vocab_size=size, tgt_vocab_size=size, langs=list(trained.direction))
    else:
        settings.update(vocab_size=size)
    return transformers.AutoConfig.for_model(model_type, **settings)


def _copy_weights(trained: TrainedModel, model: Any) -> None:
    """transformers has kept fairseq's names for these models' weights."""
    weights = dict(trained.model.named_parameters(remove_duplicate=False))
    weights["shared.weight"] = weights["decoder.embed_tokens.weight"]
    weights["lm_head.weight"] = weights["decoder.output_projection.weight"]
    for side in ("encoder", "decoder"):
        positions = getattr(trained.model, side).embed_positions
        table = positions.weight if isinstance(positions, torch.nn.Embedding) else positions.weights
        weights[f"{side}.embed_positions.weight"] = table[: model.config.max_position_embeddings + PAD + 1]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            weight = weights.get(name.removeprefix("model."))
            if weight is None or weight.shape != parameter.shape:
                raise UserError(
                    f"no model of transformers can express {trained.name}: {type(model).__name__} is the nearest, "
                    f"and needs a {name} of shape {list(parameter.shape)}"
                )
            parameter.copy_(weight)


def _write_tokenizer(trained: TrainedModel, folder: Path) -> None:
    """Marian's tokenizer runs SentencePiece itself and takes any ids for its pieces, so it gives exactly ours."""
    pieces, vocabulary = folder / "source.spm", folder / "vocab.json"
    pieces.write_bytes(trained.sentencepiece)
    (folder / "target.spm").write_bytes(trained.sentencepiece)
    ids = {symbol: index for index, symbol in enumerate(trained.target_symbols)}
    vocabulary.write_text(json.dumps(ids), encoding="utf-8")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # which tokenizing never calls
        tokenizer = transformers.MarianTokenizer(
            str(pieces),
            str(folder / "target.spm"),
            str(vocabulary),
            bos_token=trained.target_symbols[BOS],
            model_max_length=min(trained.model.max_positions()),
            extra_special_tokens=list(map(trained.tag, trained.languages.langs)) if trained.languages else [],
            clean_up_tokenization_spaces=False,
        )
    tokenizer.save_pretrained(folder)
