"""The researchers' code behind `recipes`, written as for stock fairseq. Importing this registers it there."""

from __future__ import annotations

import copy
from typing import Any

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from fairseq.data import BaseWrapperDataset
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerEncoder, TransformerModel, base_architecture
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from torch.nn import functional

Sample = dict[str, Any]
Result = tuple[torch.Tensor, int, dict[str, Any]]

_FRAMES_A_TOKEN, _FEATURES = 8, 80


class AdapterEncoder(TransformerEncoder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        width = self.embed_tokens.embedding_dim
        down, up = torch.nn.Linear(width, width // 8), torch.nn.Linear(width // 8, width)
        self.adapter = torch.nn.Sequential(down, torch.nn.ReLU(), up)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        output = super().forward(*args, **kwargs)
        return {**output, "encoder_out": [x + self.adapter(x) for x in output["encoder_out"]]}


@register_model("bench_adapter_transformer")
class AdapterModel(TransformerModel):
    @classmethod
    def build_encoder(cls, args: Any, dictionary: Any, embed_tokens: Any) -> AdapterEncoder:
        return AdapterEncoder(args, dictionary, embed_tokens)


register_model_architecture("bench_adapter_transformer", "bench_adapter_transformer")(base_architecture)


class _WithDivergence(LabelSmoothedCrossEntropyCriterion):
    def divergence(self, log_p: torch.Tensor, log_q: torch.Tensor, sample: Sample) -> torch.Tensor:
        """KL(p, q), summed over the target's tokens."""
        by_token = functional.kl_div(log_q, log_p, reduction="none", log_target=True).sum(dim=-1)
        return by_token.masked_fill(sample["target"].eq(self.padding_idx), 0).sum()

    def result(self, loss: torch.Tensor, nll: torch.Tensor, sample: Sample) -> Result:
        sizes = {"ntokens": sample["ntokens"], "nsentences": len(sample["target"]), "sample_size": sample["ntokens"]}
        return loss, sample["ntokens"], {"loss": loss.detach(), "nll_loss": nll.detach(), **sizes}


@register_criterion("bench_r_drop", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class RDrop(_WithDivergence):
    """Calls the model twice, and adds the symmetric divergence of the two outputs."""

    def forward(self, model: Any, sample: Sample, reduce: bool = True) -> Result:
        outputs = [model(**sample["net_input"]) for _ in range(2)]
        (first, nll), (second, _) = (self.compute_loss(model, output, sample) for output in outputs)
        log_p, log_q = (model.get_normalized_probs(output, log_probs=True) for output in outputs)
        both_ways = self.divergence(log_p, log_q, sample) + self.divergence(log_q, log_p, sample)
        return self.result((first + second + both_ways) / 2, nll, sample)


@register_criterion("bench_distillation", dataclass=LabelSmoothedCrossEntropyCriterionConfig)
class Distillation(_WithDivergence):
    """Adds the divergence from a frozen teacher: here the model as it started."""

    teacher: Any = None

    def forward(self, model: Any, sample: Sample, reduce: bool = True) -> Result:
        if self.teacher is None:
            self.__dict__["teacher"] = copy.deepcopy(model).eval().requires_grad_(False)  # no part of the criterion
        with torch.no_grad():
            log_p = self.teacher.get_normalized_probs(self.teacher(**sample["net_input"]), log_probs=True)
        output = model(**sample["net_input"])
        loss, nll = self.compute_loss(model, output, sample)
        log_q = model.get_normalized_probs(output, log_probs=True)
        return self.result(loss + self.divergence(log_p, log_q, sample), nll, sample)


@register_task("bench_own_step", dataclass=TranslationConfig)
class OwnStepTask(TranslationTask):
    """Hides every seventh source word, and runs the backward pass itself."""

    def train_step(
        self, sample: Sample, model: Any, criterion: Any, optimizer: Any, update_num: int, ignore_grad: bool = False
    ) -> Result:
        model.train()
        source = sample["net_input"]["src_tokens"]
        hidden = source.masked_fill(source % 7 == 4 + update_num % 3, self.src_dict.unk())
        loss, size, log = criterion(model, {**sample, "net_input": {**sample["net_input"], "src_tokens": hidden}})
        optimizer.backward(loss * (not ignore_grad))
        return loss, size, log


class _SpokenPairs(BaseWrapperDataset):
    """Sentence pairs whose sources are noise, of as many frames as speech would have."""

    def __init__(self, pairs: Any) -> None:
        super().__init__(pairs)
        self._noise = torch.randn(1 << 12, _FEATURES, generator=torch.Generator().manual_seed(0), device="cpu")

    def collater(self, samples: list[Any]) -> Sample:
        batch = self.dataset.collater(samples)
        if batch:
            inputs = batch["net_input"]
            sentences, length = inputs["src_tokens"].shape
            rows = torch.arange(sentences * length * _FRAMES_A_TOKEN) % len(self._noise)
            inputs["src_tokens"] = self._noise[rows].view(sentences, -1, _FEATURES)
            inputs["src_lengths"] = inputs["src_lengths"] * _FRAMES_A_TOKEN
        return batch


@register_task("bench_speech", dataclass=TranslationConfig)
class SpeechTask(TranslationTask):
    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        super().load_dataset(split, *args, **kwargs)
        self.datasets[split] = _SpokenPairs(self.datasets[split])

    def build_model(self, args: Any, from_checkpoint: bool = False) -> Any:
        args.input_feat_per_channel, args.input_channels = _FEATURES, 1
        args.max_source_positions, args.max_target_positions = self.max_positions()
        return super().build_model(args, from_checkpoint)
