"""The architectures that the engine can run, by their configuration's `model_type`."""

from __future__ import annotations

import torch

from lsaccel.hf_ext.families.bart import BartFamily
from lsaccel.hf_ext.families.composite import CompositeFamily
from lsaccel.hf_ext.families.family import Family
from lsaccel.hf_ext.families.speech import Speech2TextFamily, WhisperFamily
from lsaccel.hf_ext.families.t5 import T5Family

NAMES = (
    "Marian, BART, mBART, PLBart, Pegasus, Blenderbot, M2M100, NLLB, T5, mT5, UMT5, Flan-T5, Whisper, Speech2Text, "
    "and a TrOCR or mBART decoder behind an encoder of images or speech"
)
_IMAGES = "VisionEncoderDecoderModel", ("pixel_values",)
_SPEECH = "SpeechEncoderDecoderModel", ("inputs", "input_values", "input_features", "attention_mask")
_FAMILIES: dict[str, Family] = {
    "marian": BartFamily("MarianMTModel", pre_norm=False),
    "bart": BartFamily("BartForConditionalGeneration", pre_norm=False),
    "mbart": BartFamily("MBartForConditionalGeneration", pre_norm=True),
    "plbart": BartFamily("PLBartForConditionalGeneration", pre_norm=False),
    "pegasus": BartFamily("PegasusForConditionalGeneration", pre_norm=True),
    "blenderbot": BartFamily("BlenderbotForConditionalGeneration", pre_norm=True),
    "m2m_100": BartFamily("M2M100ForConditionalGeneration", pre_norm=True),
    "t5": T5Family("T5ForConditionalGeneration"),
    "mt5": T5Family("MT5ForConditionalGeneration"),
    "umt5": T5Family("UMT5ForConditionalGeneration"),
    "whisper": WhisperFamily("WhisperForConditionalGeneration", pre_norm=True),
    "speech_to_text": Speech2TextFamily("Speech2TextForConditionalGeneration", pre_norm=True),
    # A model that is made of two others goes by its decoder's type too.
    "vision-encoder-decoder trocr": CompositeFamily(*_IMAGES, "TrOCRForCausalLM", pre_norm=False),
    "vision-encoder-decoder mbart": CompositeFamily(*_IMAGES, "MBartForCausalLM", pre_norm=True),
    "speech-encoder-decoder trocr": CompositeFamily(*_SPEECH, "TrOCRForCausalLM", pre_norm=False),
    "speech-encoder-decoder mbart": CompositeFamily(*_SPEECH, "MBartForCausalLM", pre_norm=True),
}


def family_of(model: torch.nn.Module) -> Family | None:
    config = getattr(model, "config", None)
    name = getattr(config, "model_type", "")
    family = _FAMILIES.get(name) or _FAMILIES.get(f"{name} {getattr(getattr(config, 'decoder', 0), 'model_type', '')}")
    return family if family is not None and isinstance(model, family.model_class) else None
