"""From logits to each hypothesis' best next tokens: temperature, log-softmax, bans, penalties and top-k."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lsaccel.ops.contract import CHUNK, Backend, Call, InOut, Int, Out, Tensor, ceil_div, expect, kernel
from lsaccel.ops.decoding.tables import MOST_TOKENS, PREFIX_WIDTH, Rules, Tables

_THREADS = 256
_SLICE = 32 * _THREADS  # logits for each block
_MOST_RANKED = 256  # for a larger top-k it is quicker to hand on every logit
_LOWEST = np.finfo(np.float32).min


class Candidates(NamedTuple):
    """For each slice of each row's logits."""

    statistics: Tensor  # [rows, slices, 2]: the largest logit, and the sum of exp(logit - largest)
    values: Tensor  # [rows, slices, count]: the best allowed logits, then minus infinity
    tokens: Tensor | None = None  # [rows, slices, count]; without them, `values` has every logit in its own column


def best_tokens(backend: Backend, logits: Tensor, vocabulary: int, tables: Tables, rules: Rules) -> Candidates:
    """`logits` has whole chunks of columns, of which the first `vocabulary` count."""
    rows, stride = _checked(backend, logits, vocabulary)
    plain_statistics = None
    if rules.repetition_penalty != 1 and rules.beam > 1:
        plain = Rules(rules.beam, rules.end, temperature=rules.temperature)
        plain_statistics = best_tokens(backend, logits, vocabulary, tables, plain).statistics
    # Under a beam, a row can supply every hypothesis that goes on, and one that ends.
    slices, count = ceil_div(vocabulary, _SLICE), rules.beam + 1 if rules.sampling is None else rules.sampling.top_k
    is_ranked = rules.sampling is None or 0 < count <= _MOST_RANKED
    shape = rows, slices, count if is_ranked else _SLICE
    args = (
        *(logits, tables.index, tables.entries, tables.ancestry, tables.links, tables.slots, tables.sentences),
        *(tables.prefixes, tables.banned, plain_statistics, Out((rows, slices, 2), "float32")),
        *(Out(shape, "float32"), Out(shape, "int32") if is_ranked else None),
        *map(Int, (stride, vocabulary, rules.beam, shape[2], *backend.shape(tables.ancestry)[1:])),
        *map(Int, (backend.shape(tables.prefixes)[1], len(rules.banned), backend.shape(tables.banned)[1])),
        *map(Int, (rules.banned_once[0], len(rules.banned_once[1]), rules.end)),
        *map(Int, (-1 if rules.last_token is None else rules.last_token, rules.min_tokens, rules.no_repeat_ngram)),
        *map(Int, (rules.free_forcing, rules.renormalise, rules.penalised[0])),
        *map(float, (rules.penalised[1], rules.temperature, rules.repetition_penalty)),
    )
    variant = kernel("decoding/candidates.cu", "best_tokens", backend.dtype(logits), THREADS=_THREADS)
    return Candidates(*backend.run(Call(variant, (rows, slices), _THREADS, args, _best_reference)))


def mix_probabilities(
    backend: Backend, logits: Tensor, vocabulary: int, entries: Tensor, mixed: Tensor, add: bool, temperature: float
) -> None:
    """Keeps in float32 `mixed` the log of the sum of an ensemble's probabilities. The first model does not `add`."""
    rows, stride = _checked(backend, logits, vocabulary)
    expect(backend, "mixed", mixed, (rows, stride), "float32")
    args = (logits, entries, InOut(mixed), Int(stride), Int(vocabulary), Int(add), float(temperature))
    variant = kernel("decoding/candidates.cu", "mix_probabilities", backend.dtype(logits), THREADS=_THREADS)
    backend.run(Call(variant, (rows,), _THREADS, args, _mix_reference))


def _checked(backend: Backend, logits: Tensor, vocabulary: int) -> tuple[int, int]:
    rows, stride = backend.shape(logits)
    if stride % CHUNK or stride < vocabulary:
        raise ValueError(f"logits for {vocabulary} tokens need a multiple of {CHUNK} columns, but have {stride}")
    return rows, stride


def _banned_after(history: Any, sequences: Any, ngram: int) -> Any:
    """The tokens that may not follow `history`."""
    context = np.concatenate([np.full(sequences.shape[1], -2), history])[len(history) + 1 :]
    found = sequences[((sequences[:, :-1] == context) | (sequences[:, :-1] < 0)).all(axis=1), -1]
    if not 0 < ngram <= len(history):
        return found
    ngrams = np.lib.stride_tricks.sliding_window_view(history, ngram)
    return np.concatenate([found, ngrams[(ngrams[:, :-1] == history[len(history) - ngram + 1 :]).all(axis=1), -1]])


@np.errstate(invalid="ignore", over="ignore")
def _best_reference(
    logits: Any,
    index: Any,
    entries: Any,
    ancestry: Any,
    links: Any,
    slots: Any,
    sentences: Any,
    prefixes: Any,
    banned: Any,
    plain_statistics: Any,
    statistics: Any,
    values: Any,
    tokens: Any,
    stride: int,
    vocabulary: int,
    beam: int,
    count: int,
    most_rows: int,
    steps: int,
    prefix_stride: int,
    bans: int,
    ban_width: int,
    special_step: int,
    special_bans: int,
    end: int,
    last_token: int,
    least_tokens: int,
    ngram: int,
    free_forcing: int,
    renormalise: int,
    penalised: int,
    penalty: float,
    temperature: float,
    repetition_penalty: float,
) -> None:
    step = int(index[0])
    statistics[...], values[...], bans = 0, -np.inf, bans + special_bans * (step == special_step)
    if tokens is not None:
        tokens[...] = -1
    for row in np.flatnonzero(entries[: len(logits)] >= 0):
        number = slots[row // beam]
        in_prefix = step < sentences[number, PREFIX_WIDTH]
        forced = prefixes[number, step] if in_prefix else -1
        if step + 1 >= sentences[number, MOST_TOKENS] and last_token >= 0:
            forced = last_token
        plain = logits[row, :vocabulary].astype(np.float32) * (np.float32(1) / np.float32(temperature))
        ruled, history = plain.copy(), links[ancestry[step % 2, row, : step + 1], 0]
        if repetition_penalty != 1 and forced < 0:
            zero = 0 if plain_statistics is None else _log_sum_exp(*plain_statistics[row].T)
            scores = ruled[history] - zero
            ruled[history] = zero + np.where(scores < 0, scores * repetition_penalty, scores / repetition_penalty)
        if penalised >= 0:
            ruled[penalised] -= penalty
        if forced >= 0:
            ruled[:forced] = ruled[forced + 1 :] = -np.inf
        else:
            ruled[_banned_after(history, banned[:bans], ngram)] = -np.inf
            if not in_prefix and step < least_tokens and end >= 0:
                ruled[end] = -np.inf
        summed = ruled if renormalise or (forced >= 0 and free_forcing) else plain
        for part, first in enumerate(range(0, vocabulary, _SLICE)):
            top = np.fmax.reduce(summed[first : first + _SLICE], initial=_LOWEST)
            statistics[row, part] = top, np.exp(summed[first : first + _SLICE] - top).sum()
            if tokens is not None:
                best = _best(ruled[first : first + _SLICE], count) + first
                values[row, part, : len(best)], tokens[row, part, : len(best)] = ruled[best], best
        if tokens is None:
            values[row].flat[:vocabulary] = ruled


def _log_sum_exp(tops: Any, sums: Any) -> Any:
    return tops.max() + np.log((sums * np.exp(tops - tops.max())).sum())


def _best(values: Any, count: int) -> Any:
    """The indices of at most `count` values above minus infinity, best first."""
    least = -np.partition(-values, count - 1)[count - 1] if count < len(values) else _LOWEST
    found = np.flatnonzero(values >= np.fmax(least, _LOWEST))
    return found[np.argsort(-values[found], kind="stable")[:count]]


@np.errstate(invalid="ignore", over="ignore")
def _mix_reference(
    logits: Any, entries: Any, mixed: Any, stride: int, vocabulary: int, add: int, temperature: float
) -> None:
    live = np.flatnonzero(entries[: len(logits)] >= 0)
    shifted = logits[live, :vocabulary] / temperature
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    mixed[live, :vocabulary] = np.logaddexp(mixed[live, :vocabulary], shifted) if add else shifted
    mixed[live, vocabulary : CHUNK * ceil_div(vocabulary, CHUNK)] = -np.inf
