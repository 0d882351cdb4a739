"""A trained Transformer as the converters read it, and the check that a converted one computes the same."""

from __future__ import annotations

import contextlib
import dataclasses
import unicodedata
from pathlib import Path
from typing import Any

import torch
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from fairseq.models.transformer import TransformerModel
from sentencepiece import SentencePieceNormalizer, set_min_log_level

from lsaccel.errors import UserError
from lsaccel.languages import Multilingual, read_multilingual
from lsaccel.text.ensemble import load_ensemble
from lsaccel.text.pieces import EOS, SPECIAL_SYMBOLS
from lsaccel.text.reading import clean

# Neither library has a layer for these settings of fairseq's.
_INEXPRESSIBLE = (
    *("no_token_positional_embeddings", "no_cross_attention", "cross_self_attention", "adaptive_softmax_cutoff"),
    *("adaptive_input", "scale_attn", "scale_fc", "scale_heads", "scale_resids", "lang_tok_replacing_bos_eos"),
)
_CHARACTERS = range(1, 0x30000)  # no later one is a space or has another spelling
_PROBE_LENGTH = 12
_TOLERANCE = 2e-3  # in log-probability, which two fp32 implementations of one model meet with room to spare


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    name: Path  # of the checkpoint, for messages
    model: TransformerModel
    source_symbols: list[str]
    target_symbols: list[str]
    sentencepiece: bytes  # a model that reads raw text as `lsaccel translate` does
    direction: tuple[str, str]  # the only one, or a multilingual model's first
    languages: Multilingual | None

    @classmethod
    def load(cls, folder: Path, name: Path) -> TrainedModel:
        """From a folder that `lsaccel export --folder` would write."""
        languages = read_multilingual(folder)
        source, target = languages.lang_pairs[0].split("-") if languages else (None, None)
        if not any(folder.glob("dict.*.txt")):
            raise UserError(f"{name} is not a translation model. Export it with --folder")
        if not any(folder.glob("*.model")):
            raise UserError(f"{name} has no SentencePiece model in its data folder. Pass it as --sentencepiece-model")
        ensemble = load_ensemble([folder / "model.pt"], data=folder, languages=(source, target))
        model, task = ensemble.models[0].float().eval().requires_grad_(False), ensemble.task
        if not isinstance(model, TransformerModel):
            raise UserError(f"{name} is a {type(model).__name__}, and only fairseq's Transformer can be converted")
        for setting in _INEXPRESSIBLE:
            if getattr(model.args, setting, None):
                raise UserError(f"{name} was trained with --{setting.replace('_', '-')}, which the format lacks")
        return cls(
            name,
            model,
            list(ensemble.source.symbols),
            list(ensemble.target.symbols),
            _reading_raw_text(ensemble.sentencepiece_model.read_bytes()),
            (source or task.cfg.source_lang, ensemble.target_lang),
            languages,
        )

    def setting(self, name: str) -> Any:
        return getattr(self.model.args, name, None)

    def tag(self, language: str) -> str:
        assert self.languages is not None
        return get_lang_tok(language, self.languages.lang_tok_style)

    def tags(self, source: str, target: str) -> tuple[str | None, str | None]:
        """The tags that the source and the translation begin with."""
        if self.languages is None:
            return None, None
        in_source = {"src": source, "tgt": target}.get(self.languages.encoder_langtok or "")
        return in_source and self.tag(in_source), self.tag(target) if self.languages.decoder_langtok else None

    def describe(self, library: str, example: str) -> str:
        """The folder's README, with a program that translates.

        A multilingual model's `example` may use `TAGS`, which has what `tags` gives for each pair.
        """
        summary = "It translates from `{}` to `{}`.".format(*self.direction)
        if self.languages is not None:
            pairs = [tuple(pair.split("-")) for pair in self.languages.lang_pairs]
            summary = "Its source and its translation must begin with the tags in `TAGS`, where those are not `None`."
            table = "".join(f"    {pair}: {self.tags(*pair)},\n" for pair in pairs).replace("'", '"')
            example = example.replace("\n\n\ndef ", f"\nTAGS = {{\n{table}}}\n\n\ndef ", 1)
        return f"# Translation model for {library}\n\n{summary}\n\nIn this folder:\n\n```python\n{example}```\n"

    def probe(self) -> tuple[list[int], list[int]]:
        """A source and a target of arbitrary ids, each with its end mark."""
        generator = torch.Generator().manual_seed(0)
        length = min(_PROBE_LENGTH, *self.model.max_positions()) - 1
        source, target = (
            [*torch.randint(len(SPECIAL_SYMBOLS), len(symbols), (length,), generator=generator).tolist(), EOS]
            for symbols in (self.source_symbols, self.target_symbols)
        )
        return source, target

    def check(self, library: str, log_probabilities: list[float]) -> None:
        """Refuses a converted model whose scores for the probe's target are not fairseq's."""
        source, target = (torch.tensor([ids]) for ids in self.probe())
        logits = self.model(source, torch.tensor([source.shape[1]]), target.roll(1))[0]
        wanted = logits.log_softmax(-1).gather(2, target[..., None]).flatten()
        difference = float((wanted - torch.tensor(log_probabilities)).abs().max())
        if not difference <= _TOLERANCE:
            raise UserError(
                f"{library} cannot express {self.name}: converted, its log-probabilities are up to {difference:.3g} "
                "from fairseq's, so the model has a part that the converter does not know"
            )


def _reading_raw_text(model: bytes) -> bytes:
    """`lsaccel prepare` composes accents and unifies spaces ahead of SentencePiece. Elsewhere its model must do so."""
    with contextlib.suppress(RuntimeError):  # which a model without rules raises
        if SentencePieceNormalizer(model_proto=model).Decompile():  # it has rules of its own, as under NFKC
            return model
    rules: dict[str, str] = {}
    for character in map(chr, _CHARACTERS):
        cleaned = clean(character) or " "
        spellings = (character, unicodedata.normalize("NFD", character))
        rules.update((spelling, cleaned) for spelling in spellings if spelling != cleaned)
    set_min_log_level(2)  # or it reports on building the rules
    # Protocol buffers merge when they are joined, and the second message holds only these rules.
    return model + SentencePieceNormalizer(norm_map=list(rules.items())).serialized_model_proto()
