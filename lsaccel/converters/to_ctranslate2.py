"""A folder that CTranslate2 serves, with the SentencePiece model beside it."""

from __future__ import annotations

from pathlib import Path

import ctranslate2
from ctranslate2.converters import fairseq as from_fairseq
from ctranslate2.specs import TransformerDecoderSpec, TransformerEncoderSpec, TransformerSpec
from ctranslate2.specs.common_spec import Activation

from lsaccel.converters.trained import TrainedModel
from lsaccel.errors import UserError
from lsaccel.text.vocabulary import MODEL_FILE

_ACTIVATIONS = {
    "relu": Activation.RELU,
    "gelu": Activation.GELU,
    "gelu_accurate": Activation.GELUTanh,
    "gelu_fast": Activation.GELUTanh,
    "swish": Activation.SWISH,
    "tanh": Activation.Tanh,
}
_OPENING = """\
import ctranslate2
import sentencepiece

translator = ctranslate2.Translator(".")
pieces = sentencepiece.SentencePieceProcessor("sentencepiece.model")


"""
_ONE_PAIR = """\
def translate(sentences):
    results = translator.translate_batch(pieces.encode(sentences, out_type=str), beam_size=5)
    return [pieces.decode(result.hypotheses[0]) for result in results]
"""
_MULTILINGUAL = """\
def translate(sentences, source_lang, target_lang):
    source_tags, target_tags = ([tag] if tag else [] for tag in TAGS[source_lang, target_lang])
    sources = [source_tags + sentence for sentence in pieces.encode(sentences, out_type=str)]
    results = translator.translate_batch(sources, [target_tags] * len(sources), beam_size=5)
    return [pieces.decode(result.hypotheses[0][len(target_tags) :]) for result in results]
"""


def write(trained: TrainedModel, folder: Path) -> None:
    spec = _describe(trained)
    spec.validate()
    spec.optimize()
    spec.save(str(folder))
    (folder / MODEL_FILE).write_bytes(trained.sentencepiece)
    example = _OPENING + (_MULTILINGUAL if trained.languages else _ONE_PAIR)
    (folder / "README.md").write_text(trained.describe("CTranslate2", example), encoding="utf-8")

    source, target = trained.probe()  # CTranslate2 adds the end marks itself
    result = ctranslate2.Translator(str(folder), compute_type="float32", intra_threads=1).score_batch(
        [[trained.source_symbols[index] for index in source[:-1]]],
        [[trained.target_symbols[index] for index in target[:-1]]],
    )
    trained.check("CTranslate2", result[0].log_probs)


def _describe(trained: TrainedModel) -> TransformerSpec:
    encoder, decoder, activation = trained.model.encoder, trained.model.decoder, str(trained.setting("activation_fn"))
    if activation not in _ACTIVATIONS:
        raise UserError(f"{trained.name} has --activation-fn {activation}, which CTranslate2 lacks")
    if decoder.project_in_dim is not None or decoder.project_out_dim is not None:
        raise UserError(f"{trained.name} has decoder embeddings of another width than its layers: CTranslate2 has none")
    encoder_spec, decoder_spec = (
        kind(
            len(stack.layers),
            stack.layers[0].self_attn.num_heads,
            pre_norm=stack.layers[0].normalize_before,
            no_final_norm=stack.layer_norm is None,
            activation=_ACTIVATIONS[activation],
            layernorm_embedding=stack.layernorm_embedding is not None,
        )
        for kind, stack in ((TransformerEncoderSpec, encoder), (TransformerDecoderSpec, decoder))
    )
    from_fairseq.set_transformer_encoder(encoder_spec, encoder)
    from_fairseq.set_transformer_decoder(decoder_spec, decoder)
    spec = TransformerSpec(encoder_spec, decoder_spec)
    spec.register_source_vocabulary(trained.source_symbols)
    spec.register_target_vocabulary(trained.target_symbols)
    spec.config.decoder_start_token, spec.config.add_source_eos = spec.config.eos_token, True
    return spec
