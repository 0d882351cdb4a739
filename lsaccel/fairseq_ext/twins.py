"""The `ls_` names: a twin of each of stock's Transformer architectures, and of its label-smoothed criterion."""

from __future__ import annotations

from typing import Any

from fairseq import models
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel
from fairseq.models.transformer_lm import TransformerLanguageModel

from lsaccel.fairseq_ext.criterion import LSLabelSmoothedCrossEntropyCriterion
from lsaccel.fairseq_ext.model import fuse_model


class _Twin:
    @classmethod
    def build_model(cls, args: Any, task: Any) -> Any:
        return fuse_model(super().build_model(args, task))  # type: ignore[misc]


class LSTransformerModel(_Twin, TransformerModel):
    """Stock's `transformer` on fused layers."""


class LSBARTModel(_Twin, BARTModel):
    """Stock's `bart` on fused layers."""


class LSTransformerLanguageModel(_Twin, TransformerLanguageModel):
    """Stock's `transformer_lm` on fused layers."""


_TWINS = {"transformer": LSTransformerModel, "bart": LSBARTModel, "transformer_lm": LSTransformerLanguageModel}


def register() -> None:
    for name, twin in _TWINS.items():
        models.register_model(f"ls_{name}", dataclass=models.MODEL_DATACLASS_REGISTRY.get(name))(twin)
        for architecture in models.ARCH_MODEL_INV_REGISTRY[name]:
            set_sizes = models.ARCH_CONFIG_REGISTRY[architecture]
            if set_sizes.__module__.startswith("fairseq.") and f"ls_{architecture}" not in models.ARCH_MODEL_REGISTRY:
                models.register_model_architecture(f"ls_{name}", f"ls_{architecture}")(set_sizes)
    register_criterion("ls_label_smoothed_cross_entropy", dataclass=LabelSmoothedCrossEntropyCriterionConfig)(
        LSLabelSmoothedCrossEntropyCriterion
    )
