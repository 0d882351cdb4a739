"""Validation's BLEU and chrF for each language pair, from counts that add up over batches and ranks."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.logging import metrics
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.metrics.bleu import BLEUScore

from lsaccel.scoring import bleu_metric

_KEY = "_translation_counts"  # fairseq prints no statistic that begins with an underscore
# A pair's row has the two lengths and BLEU's four matches and totals, then chrF's three counts for each of six orders.
_BLEU_COLUMNS, _COLUMNS = 10, 28
_MOST_REFERENCES = 20_000  # whose n-grams are kept for the next validation, at about 10 KB each
_CHRF_WEIGHT = 5  # chrF's n-grams of a reference take this many times the memory of BLEU's
_REMEDY = """add "tokenize": "char" to --eval-bleu-args"""


class Scores:
    def __init__(self, target_langs: Mapping[str, str], tokenize: str | None, chrf: bool, by_pair: bool) -> None:
        """`target_langs` has each pair's target language. Without `by_pair`, stock's own code reports BLEU."""
        self._pairs, self._chrf, self._by_pair = list(target_langs), chrf, by_pair
        self._bleu_for = [
            functools.partial(bleu_metric, language, tokenize, remedy=_REMEDY) for language in target_langs.values()
        ]
        for make in self._bleu_for:
            make()  # fails now if a tokenizer is missing
        self._kept: dict[tuple[bytes, int, bytes], tuple[BLEU, CHRF | None]] = {}
        self._room = _MOST_REFERENCES // (1 + _CHRF_WEIGHT * chrf)

    def count(
        self, hypotheses: Sequence[str], pairs: np.ndarray, reference: Callable[[int], str], key: bytes
    ) -> np.ndarray:
        """A row for each language pair. `pairs` has each sentence's, and `key` stands for the batch's references."""
        counts = np.zeros((len(self._pairs), _COLUMNS))
        for pair in np.unique(pairs).tolist():
            rows = np.flatnonzero(pairs == pair).tolist()
            name = (key, pair, pairs.tobytes())
            if (scorers := self._kept.get(name)) is None:
                references = list(map(reference, rows))
                scorers = self._bleu_for[pair](references), CHRF(references=[references]) if self._chrf else None
                if len(rows) <= self._room:
                    self._kept[name], self._room = scorers, self._room - len(rows)
            own = [hypotheses[row] for row in rows]
            score = scorers[0].corpus_score(own, None)
            counts[pair, :_BLEU_COLUMNS] = [score.sys_len, score.ref_len, *score.counts, *score.totals]
            if scorers[1] is not None:  # sacreBLEU has no public way to chrF's counts
                counts[pair, _BLEU_COLUMNS:] = np.sum(scorers[1]._extract_corpus_statistics(own, None), axis=0)
        return counts

    def add_to_log(self, log: dict[str, Any], counts: np.ndarray) -> None:
        if self._by_pair or self._chrf:
            log[_KEY] = torch.from_numpy(counts)

    def reduce(self, logs: Sequence[Mapping[str, Any]]) -> None:
        """Logs `bleu` and `chrf`, which are means over the pairs, and for several pairs `bleu_de-en` and so on."""
        counted = [log[_KEY].cpu().numpy() for log in logs if _KEY in log]
        if not counted:
            return
        metrics.log_scalar(_KEY, sum(counted))
        wanted = {"bleu": (_bleu, self._by_pair), "chrf": (_chrf, self._chrf)}
        for name, score in ((name, score) for name, (score, is_wanted) in wanted.items() if is_wanted):
            metrics.log_derived(name, functools.partial(_mean, score, slice(None)))
            for row, pair in enumerate(self._pairs if self._by_pair else ()):
                metrics.log_derived(f"{name}_{pair}", functools.partial(_mean, score, slice(row, row + 1)))


def bleu_of(counts: np.ndarray) -> BLEUScore:
    lengths, matches, totals = (part.astype(int).tolist() for part in np.split(counts[:_BLEU_COLUMNS], [2, 6]))
    return BLEU.compute_bleu(matches, totals, lengths[0], lengths[1], smooth_method="exp")


def _bleu(counts: np.ndarray) -> float:
    return bleu_of(counts).score


def _chrf(counts: np.ndarray) -> float:
    return CHRF()._compute_score_from_stats(counts[_BLEU_COLUMNS:].tolist()).score


def _mean(score: Callable[[np.ndarray], float], pairs: slice, meters: Mapping[str, Any]) -> float:
    return round(statistics.fmean(map(score, meters[_KEY].sum[pairs])), 2)
