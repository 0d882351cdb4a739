"""`--eval-bleu` as `lsaccel translate` would score it: on decoded text, with the target language's tokenizer.

The search and the text of a batch are here. `scores.py` sums what is counted over batches, ranks and language pairs.
"""

from __future__ import annotations

import json
import logging
import re
import unicodedata
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask
from sacrebleu.metrics.bleu import BLEUScore

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import multilingual, paths
from lsaccel.fairseq_ext.classes import altered, patched_function
from lsaccel.fairseq_ext.generation import scores, settings
from lsaccel.fairseq_ext.generation.search import search

logger = logging.getLogger("fairseq.tasks.translation")

_SPACES = re.compile(r"[\s\x00-\x1f\x7f]+")
# An unknown piece is spelled differently in a hypothesis and in a reference, so that it never matches.
_UNKNOWN_WORD = ("UNKNOWNTOKENINHYP", "UNKNOWNTOKENINREF")  # as in stock
_UNKNOWN_PIECE = ("▁⁇▁", "\ufffc")  # as SentencePiece writes it, and as one character of the reference's word


class _Validation:
    """What a task needs to translate and score its validation batches."""

    def __init__(self, task: Any) -> None:
        self._is_multilingual = multilingual.is_multilingual(task)
        self._cfg = cfg = task.args if self._is_multilingual else task.cfg
        self._search = json.loads(cfg.eval_bleu_args or "{}")
        settings.check_length_penalty(self._search.get("lenpen", 1), "lenpen in --eval-bleu-args")
        self._dictionary = task.target_dictionary
        self._subwords = _subword_scheme(self._dictionary, cfg.eval_bleu_remove_bpe)
        pairs = task.lang_pairs if self._is_multilingual else [f"{cfg.source_lang}-{cfg.target_lang}"]
        self.scores = scores.Scores(
            dict(zip(pairs, task.target_langs if self._is_multilingual else [cfg.target_lang], strict=True)),
            tokenize="none" if cfg.eval_tokenized_bleu else self._search.get("tokenize"),
            chrf=self._search.get("chrf", self._is_multilingual),
            by_pair=self._is_multilingual,
        )
        self.counts: np.ndarray | None = None  # of the last batch, until `valid_step` takes them

    def score(self, task: Any, generator: Any, sample: dict[str, Any], model: Any) -> np.ndarray:
        if self._subwords == "sentencepiece" and not {"max_len_a", "max_len_b"} & self._search.keys():
            settings.cap_each_sentence(generator, self._dictionary)  # as `lsaccel translate` does
        targets = sample["target"].cpu().numpy()
        # A batch mixes language pairs, so each sentence takes the decoder's tag from its own reference.
        tags = int(self._is_multilingual and multilingual.has_decoder_tag(task))
        best = _best_hypotheses(task, generator, sample, model, sample["target"][:, :1] if tags else None)
        hypotheses = [self._text(task, ids[tags:], is_reference=False) for ids in best]

        def reference(row: int) -> str:
            return self._text(task, targets[row][targets[row] != self._dictionary.pad()][tags:], is_reference=True)

        if self._cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", reference(0))
        pairs = multilingual.pairs_in(sample) if self._is_multilingual else np.zeros(len(targets), int)
        self.counts = self.scores.count(hypotheses, pairs, reference, key=targets.tobytes())
        return self.counts

    def _text(self, task: Any, ids: np.ndarray, is_reference: bool) -> str:
        is_pieces = self._subwords == "sentencepiece"
        unknown = (_UNKNOWN_PIECE if is_pieces else _UNKNOWN_WORD)[is_reference]
        text = self._dictionary.string(torch.from_numpy(ids), self._subwords, unk_string=unknown)
        if is_pieces:  # byte pieces can spell what `lsaccel translate` never writes, such as a line break
            text = unicodedata.normalize("NFC", _SPACES.sub(" ", text).strip())
        return task.tokenizer.decode(text) if getattr(task, "tokenizer", None) else text


def _subword_scheme(dictionary: Dictionary, named: str | None) -> str | None:
    """How to join the dictionary's symbols into words. `--eval-bleu-remove-bpe` with no value names `@@ `."""
    if named not in (None, "@@ "):
        return named
    symbols = [str(symbol) for symbol in dictionary.symbols]
    continued, beginnings = sum(each.endswith("@@") for each in symbols), sum(each[:1] == "▁" for each in symbols)
    # A few such symbols in a dictionary of whole words are only odd words.
    if max(continued, beginnings) < len(symbols) / 1000:
        return named
    return "sentencepiece" if beginnings > continued else "@@ "


def _best_hypotheses(
    task: Any, generator: Any, sample: dict[str, Any], model: Any, prefix: torch.Tensor | None
) -> list[np.ndarray]:
    obstacle = altered(task, ["inference_step"], FairseqTask, multilingual.Task) or altered(
        generator, ["generate", "_generate"], SequenceGenerator
    )
    with torch.no_grad():
        found = None if obstacle else search(generator, sample, prefix, attention=False)
    if found is None:
        beams = task.inference_step(generator, [model], sample, prefix_tokens=prefix)
        return [beam[0]["tokens"].cpu().numpy() for beam in beams]
    tokens, lengths = found.packed_tokens.cpu().numpy(), found.host_lengths  # in one transfer
    starts = lengths.sum(axis=1).cumsum() - lengths.sum(axis=1)
    return [tokens[start : start + length] for start, length in zip(starts, lengths[:, 0], strict=True)]


def _validation_of(task: Any) -> _Validation:
    if "_lsaccel_validation" not in vars(task):
        task._lsaccel_validation = _Validation(task)
    return task._lsaccel_validation


def _needs_our_search(task: Any) -> bool:
    """A subclass of the multilingual task may have brought an `--eval-bleu` of its own."""
    wanted = multilingual.is_multilingual(task) and getattr(task.args, "eval_bleu", False)
    return wanted and task.training and not hasattr(task, "_inference_with_bleu")


def wrap_build_model(stock_build: Callable[..., Any]) -> Callable[..., Any]:
    def build_model(task: Any, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = stock_build(task, cfg, from_checkpoint)
        if _needs_our_search(task):
            if task.args.lang_tok_replacing_bos_eos:
                raise UserError("--eval-bleu cannot search with --lang-tok-replacing-bos-eos. Leave out one of them")
            given = {**json.loads(task.args.eval_bleu_args or "{}"), "keep_inference_langtok": True}
            task.sequence_generator = task.build_generator([model], Namespace(**given))
        # Before training, so that a missing tokenizer is reported now. A model that is only loaded needs none.
        validates = _needs_our_search(task) or (isinstance(task, TranslationTask) and task.cfg.eval_bleu)
        if validates and not from_checkpoint:
            _validation_of(task)
        return model

    return build_model


def wrap_inference_with_bleu(stock_inference: Callable[..., Any]) -> Callable[..., Any]:
    def _inference_with_bleu(task: Any, generator: Any, sample: dict[str, Any], model: Any) -> BLEUScore:
        if reason := patched_function(stock_inference):
            paths.left_to_stock("validation's BLEU", "a transfer for each sentence", reason)
            return stock_inference(task, generator, sample, model)
        return scores.bleu_of(_validation_of(task).score(task, generator, sample, model)[0])

    return _inference_with_bleu


def wrap_valid_step(stock_step: Callable[..., Any]) -> Callable[..., Any]:
    def valid_step(task: Any, sample: dict[str, Any], model: Any, criterion: Any) -> Any:
        loss, sample_size, log = stock_step(task, sample, model, criterion)
        if _needs_our_search(task):
            _validation_of(task).score(task, task.sequence_generator, sample, model)
        validation = vars(task).get("_lsaccel_validation")
        if validation is not None and validation.counts is not None:
            validation.scores.add_to_log(log, validation.counts)
            validation.counts = None
        return loss, sample_size, log

    return valid_step


def wrap_reduce_metrics(stock_reduce: Callable[..., None]) -> Callable[..., None]:
    def reduce_metrics(task: Any, logging_outputs: list[dict[str, Any]], criterion: Any) -> None:
        stock_reduce(task, logging_outputs, criterion)
        if (validation := vars(task).get("_lsaccel_validation")) is not None:
            validation.scores.reduce(logging_outputs)

    return reduce_metrics


def wrap_string(stock_string: Callable[..., str]) -> Callable[..., str]:
    def string(dictionary: Any, tensor: Any, *args: Any, **kwargs: Any) -> str:
        is_sentence = torch.is_tensor(tensor) and tensor.dim() == 1 and not patched_function(stock_string)
        return stock_string(dictionary, tensor.tolist() if is_sentence else tensor, *args, **kwargs)

    return string
