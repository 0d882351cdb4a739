"""The architectures that the engine can run, by their configuration's `model_type`."""

from __future__ import annotations

import torch

from lsaccel.hf_ext.families.bart import BartFamily, M2M100Family
from lsaccel.hf_ext.families.family import Family
from lsaccel.hf_ext.families.t5 import T5Family

NAMES = "Marian, BART, mBART, M2M100, NLLB, T5, mT5 and Flan-T5"
_FAMILIES: dict[str, Family] = {
    "marian": BartFamily("MarianMTModel", pre_norm=False),
    "bart": BartFamily("BartForConditionalGeneration", pre_norm=False),
    "mbart": BartFamily("MBartForConditionalGeneration", pre_norm=True),
    "m2m_100": M2M100Family("M2M100ForConditionalGeneration", pre_norm=True),
    "t5": T5Family("T5ForConditionalGeneration"),
    "mt5": T5Family("MT5ForConditionalGeneration"),
}


def family_of(model: torch.nn.Module) -> Family | None:
    family = _FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))
    return family if family is not None and isinstance(model, family.model_class) else None
