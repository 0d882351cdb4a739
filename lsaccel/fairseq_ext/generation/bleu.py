"""`--eval-bleu` with stock's result, but without its transfer for each sentence and tensor for each token."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks import FairseqTask
from sacrebleu.metrics import BLEU

from lsaccel.fairseq_ext.classes import altered
from lsaccel.fairseq_ext.generation.search import search

logger = logging.getLogger("fairseq.tasks.translation")

_MOST_REFERENCES = 20_000  # whose n-grams are kept for the next validation, at about 10 KB each
_references: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], BLEU]] = weakref.WeakKeyDictionary()


def wrap_string(stock_string: Callable[..., str]) -> Callable[..., str]:
    def string(dictionary: Any, tensor: Any, *args: Any, **kwargs: Any) -> str:
        is_sentence = torch.is_tensor(tensor) and tensor.dim() == 1
        return stock_string(dictionary, tensor.tolist() if is_sentence else tensor, *args, **kwargs)

    return string


def wrap_inference_with_bleu(stock_inference: Callable[..., Any]) -> Callable[..., Any]:
    def _inference_with_bleu(task: Any, generator: Any, sample: dict[str, Any], model: Any) -> Any:
        obstacle = altered(task, ["inference_step"], FairseqTask) or altered(
            generator, ["generate", "_generate"], SequenceGenerator
        )
        with torch.no_grad():
            found = None if obstacle else search(generator, sample, attention=False)
        if found is None:
            return stock_inference(task, generator, sample, model)
        tokens, lengths = found.packed_tokens.cpu().numpy(), found.host_lengths
        starts = lengths.sum(axis=1).cumsum() - lengths.sum(axis=1)
        best = [tokens[start : start + length] for start, length in zip(starts, lengths[:, 0], strict=True)]
        hypotheses, targets = [_text(task, ids, "HYP") for ids in best], sample["target"].cpu().numpy()
        if task.cfg.eval_bleu_print_samples:
            logger.info("example hypothesis: %s", hypotheses[0])
            logger.info("example reference: %s", _text(task, targets[0][targets[0] != task.tgt_dict.pad()], "REF"))
        return _scorer(task, targets).corpus_score(hypotheses, None)

    return _inference_with_bleu


def _text(task: Any, ids: np.ndarray, side: str) -> str:
    """Stock spells an unknown token as one word, and differently on the two sides, so that it never matches."""
    text = task.tgt_dict.string(
        torch.from_numpy(ids), task.cfg.eval_bleu_remove_bpe, unk_string=f"UNKNOWNTOKENIN{side}"
    )
    return task.tokenizer.decode(text) if task.tokenizer else text


def _scorer(task: Any, targets: np.ndarray) -> BLEU:
    known, key = _references.setdefault(task, {}), (len(targets), targets.tobytes())
    if key in known:
        return known[key]
    references = [_text(task, ids[ids != task.tgt_dict.pad()], "REF") for ids in targets]
    scorer = BLEU(tokenize="none" if task.cfg.eval_tokenized_bleu else None, references=[references])
    if sum(count for count, _ in known) + len(targets) <= _MOST_REFERENCES:
        known[key] = scorer
    return scorer
