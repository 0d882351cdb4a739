"""The `ls_` names: fused forms of stock's Transformer architectures, its label-smoothed criterion and its Adam.

`muon` is registered here too.
"""

from __future__ import annotations

from typing import Any

from fairseq import models, optim
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterionConfig
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel
from fairseq.models.transformer_lm import TransformerLanguageModel
from fairseq.optim.adam import FairseqAdam, FairseqAdamConfig

from lsaccel.fairseq_ext.criterion import LSLabelSmoothedCrossEntropyCriterion
from lsaccel.fairseq_ext.model import linear_attention
from lsaccel.fairseq_ext.model.convert import fuse_model
from lsaccel.fairseq_ext.trainer.muon import LSMuon, MuonConfig


class _FusedModel:
    @classmethod
    def build_model(cls, args: Any, task: Any) -> Any:
        model = super().build_model(args, task)  # type: ignore[misc]
        return fuse_model(linear_attention.replace_self_attention(model, args))


class LSTransformerModel(_FusedModel, TransformerModel):
    """Stock's `transformer` on fused layers."""

    @classmethod
    def add_args(cls, parser: Any) -> None:
        super().add_args(parser)
        linear_attention.add_arguments(parser)


class LSBARTModel(_FusedModel, BARTModel):
    """Stock's `bart` on fused layers."""


class LSTransformerLanguageModel(_FusedModel, TransformerLanguageModel):
    """Stock's `transformer_lm` on fused layers."""


class LSAdam(FairseqAdam):
    """Stock's Adam under lsaccel's name. The trainer puts `FusedOptimizer` in its place wherever that can run."""


_MODELS = {"transformer": LSTransformerModel, "bart": LSBARTModel, "transformer_lm": LSTransformerLanguageModel}


def register() -> None:
    for name, model in _MODELS.items():
        config = linear_attention.LanguageModelConfig if model is LSTransformerLanguageModel else None
        models.register_model(f"ls_{name}", dataclass=config)(model)
        for architecture in models.ARCH_MODEL_INV_REGISTRY[name]:
            set_sizes = models.ARCH_CONFIG_REGISTRY[architecture]
            if set_sizes.__module__.startswith("fairseq.") and f"ls_{architecture}" not in models.ARCH_MODEL_REGISTRY:
                models.register_model_architecture(f"ls_{name}", f"ls_{architecture}")(set_sizes)
    register_criterion("ls_label_smoothed_cross_entropy", dataclass=LabelSmoothedCrossEntropyCriterionConfig)(
        LSLabelSmoothedCrossEntropyCriterion
    )
    optim.register_optimizer("ls_adam", dataclass=FairseqAdamConfig)(LSAdam)
    if "muon" not in optim.OPTIMIZER_REGISTRY:  # a fork of fairseq keeps its own
        optim.register_optimizer("muon", dataclass=MuonConfig)(LSMuon)
