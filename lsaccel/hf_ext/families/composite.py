"""`VisionEncoderDecoderModel` and `SpeechEncoderDecoderModel`: any encoder, as stock, before a decoder like BART's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from lsaccel.engine.checks.obstacle import Obstacle
from lsaccel.hf_ext.families.bart import BartFamily
from lsaccel.hf_ext.families.family import Source


class CompositeFamily(BartFamily):
    """`source_names` are the names under which the model takes its encoder's input, and any mask."""

    def __init__(self, class_name: str, source_names: tuple[str, ...], decoder_name: str, pre_norm: bool) -> None:
        super().__init__(class_name, pre_norm)
        self.source_names, self._decoder_name = source_names, decoder_name

    @property
    def stock_files(self) -> tuple[str, ...]:
        return self.model_class.__module__, getattr(transformers, self._decoder_name).__module__

    def stacks(self, model: PreTrainedModel) -> Sequence[PreTrainedModel]:
        return (model.decoder.model.decoder,)

    def wrappers(self, model: PreTrainedModel) -> Sequence[torch.nn.Module]:
        return model.decoder, model.decoder.model

    def head(self, model: PreTrainedModel) -> torch.nn.Module:
        return model.decoder.get_output_embeddings()

    def called_modules(self, model: PreTrainedModel) -> Sequence[torch.nn.Module]:
        return [module for module in model.children() if module is not model.decoder]

    def front(self, model: PreTrainedModel, inputs: Mapping[str, Any]) -> Source:
        given = {name: inputs[name] for name in self.source_names if inputs.get(name) is not None}
        mask = {"attention_mask": given.pop("attention_mask")} if "attention_mask" in given else {}
        if len(given) != 1:
            raise Obstacle("it is not given exactly one input for its encoder")
        return self.attended(model, model.encoder(*given.values(), **mask)[0], mask.get("attention_mask"))

    def attended(self, model: PreTrainedModel, encoded: torch.Tensor, mask: torch.Tensor | None) -> Source:
        if hasattr(model, "enc_to_dec_proj"):
            encoded = model.enc_to_dec_proj(encoded)
        return Source.of(encoded, mask if "attention_mask" in self.source_names else None, model.encoder)
