"""The book-keeping of beam search: which hypotheses go on, which are finished, and which sentences are done."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lsaccel.cuda.kernel import Kernel
from lsaccel.ops.contract import Backend, Call, InOut, Int, Out, Tensor, ceil_div
from lsaccel.ops.decoding.candidates import Candidates
from lsaccel.ops.decoding.tables import (
    FINISHED,
    MOST_TOKENS,
    NEXT_ENTRY,
    NEXT_INDEX,
    REMAINING,
    SLOTS,
    SOURCE_BEGIN,
    SOURCE_END,
    Rules,
    Stop,
    Tables,
)

_THREADS = 128
MOST_BEAM = 2048  # a sentence's block keeps three floats a hypothesis in shared memory


def _kernel(entry: str) -> Kernel:
    return Kernel("decoding/beams.cu", entry, (("THREADS", _THREADS),))


def open_step(backend: Backend, tables: Tables, slots: int, beam: int) -> None:
    """Moves the unfinished sentences, of which there are at most `slots`, to the front, and fills in their rows."""
    read = (tables.progress, tables.survivors, tables.choices, tables.choice_totals, tables.sentences)
    written = (tables.index, tables.slots, tables.ids, tables.positions, tables.parents, tables.entries, tables.sources)
    args = (*read, tables.choice_entries, *map(InOut, (*written, tables.links, tables.totals)), Int(beam))
    backend.run(Call(_kernel("open_step"), (slots,), _THREADS, args, functools.partial(_open_reference, slots)))


def close_step(backend: Backend, candidates: Candidates, tables: Tables, rules: Rules) -> None:
    """Chooses among each sentence's candidates."""
    rows, slices, count = backend.shape(candidates.values)
    chosen = (tables.progress, tables.survivors, tables.choices, tables.choice_totals, tables.choice_entries)
    args = (
        *(*candidates, tables.index, tables.slots, tables.entries, tables.totals),
        *map(InOut, (*chosen, tables.sentences, tables.endings, tables.ending_scores)),
        *map(Int, (rules.beam, slices, count, rules.end, rules.stop, rules.prompt)),
        float(rules.length_penalty),
    )
    backend.run(Call(_kernel("close_step"), (rows // rules.beam,), _THREADS, args, _close_reference, 12 * rules.beam))


def trace_back(
    backend: Backend,
    hypotheses: Tensor,
    final_totals: Tensor,
    tokens: int,
    tables: Tables,
    weights: Tensor | None = None,
    columns: Tensor | None = None,
) -> list[Tensor]:
    """Spells out finished hypotheses: their ids and log-probabilities, `[tokens]`, and with `weights` their attention.

    A row of `hypotheses` is one of `tables.endings`, then its sentence and its first place in the result.
    `weights` is `[entries, keys]`, and `columns [sentences, width]` says which key each column of the result shows.
    """
    count = backend.shape(hypotheses)[0]
    keys, width = (0, 0) if weights is None else (backend.shape(weights)[1], backend.shape(columns)[1])
    args = (
        *(hypotheses, final_totals, tables.links, tables.totals, weights, columns),
        *(Out((tokens,), "int64"), Out((tokens,), "float32")),
        None if weights is None else Out((tokens, width), backend.dtype(weights)),
        *map(Int, (count, keys, width)),
    )
    return backend.run(Call(_kernel("trace_back"), (ceil_div(32 * count, _THREADS),), _THREADS, args, _trace_reference))


def _open_reference(
    slot_count: int,
    progress: Any,
    survivors: Any,
    choices: Any,
    choice_totals: Any,
    sentences: Any,
    choice_entries: Any,
    index: Any,
    slots: Any,
    ids: Any,
    positions: Any,
    parents: Any,
    entries: Any,
    sources: Any,
    links: Any,
    totals: Any,
    beam: int,
) -> None:
    old = np.flatnonzero(survivors[: progress[SLOTS]] >= 0)
    for table in (ids, positions, parents, entries):
        table[: slot_count * beam] = -1
    index[0], slots[:slot_count], sources[: slot_count * beam] = progress[NEXT_INDEX], -1, 0
    slots[: len(old)] = survivors[old]
    chosen = (old[:, None] * beam + np.arange(beam)).ravel()
    rows = np.flatnonzero(choices[chosen, 0] >= 0)
    chosen, new = chosen[rows], progress[NEXT_ENTRY] + rows
    parents[rows], ids[rows] = choices[chosen].T
    positions[rows], entries[rows] = index[0], new
    sources[rows] = sentences[slots[rows // beam], SOURCE_BEGIN : SOURCE_END + 1]
    links[new, 0], links[new, 1], totals[new] = ids[rows], choice_entries[chosen], choice_totals[chosen]


@np.errstate(invalid="ignore", over="ignore", divide="ignore")
def _close_reference(
    statistics: Any,
    values: Any,
    tokens: Any,
    index: Any,
    slots: Any,
    entries: Any,
    totals: Any,
    progress: Any,
    survivors: Any,
    choices: Any,
    choice_totals: Any,
    choice_entries: Any,
    sentences: Any,
    endings: Any,
    ending_scores: Any,
    beam: int,
    slices: int,
    count: int,
    end: int,
    stop: int,
    prompt: int,
    length_penalty: float,
) -> None:
    step, rows = int(index[0]), len(values)
    top = statistics[:, :, :1].max(axis=1, keepdims=True)
    log_sum = np.log((statistics[:, :, 1:] * np.exp(statistics[:, :, :1] - top)).sum(axis=1, keepdims=True))
    so_far = np.where(entries[:rows] < 0, np.float32(-np.inf), totals[entries[:rows]])
    scores = (values - top - log_sum + so_far[:, None, None]).reshape(rows // beam, -1)
    progress[NEXT_INDEX], progress[SLOTS], survivors[: len(scores)] = step + 1, len(scores), -1
    divisor = np.float32(max(step + 1 - prompt, 1) ** length_penalty)
    for slot in np.flatnonzero(slots[: len(scores)] >= 0):
        number, first, kept = slots[slot], slot * beam, 0
        sentence, own = sentences[number], slice(number * beam, (number + 1) * beam)
        choices[first : first + beam] = -1
        for rank, candidate in enumerate(np.argsort(-scores[slot], kind="stable")[: 2 * beam]):
            total, row = scores[slot, candidate], first + candidate // (slices * count)
            token = tokens[row].flat[candidate % (slices * count)]
            if kept == beam or not total > -np.inf:
                break
            if step + 1 < sentence[MOST_TOKENS] and (token != end or step < prompt):
                to, kept = first + kept, kept + 1
                choices[to], choice_totals[to], choice_entries[to] = (row, token), total, entries[row]
            elif rank < beam:
                place = sentence[FINISHED]
                if place < beam:
                    sentence[FINISHED] += 1
                else:
                    place = beam - 1 - ending_scores[own, 1][::-1].argmin()
                    if stop == Stop.FIRST_FINISHED or not total / divisor > ending_scores[own][place, 1]:
                        continue
                endings[own][place] = entries[row], token, step + 1
                ending_scores[own][place] = total, total / divisor
        done = kept == 0 or sentence[FINISHED] == beam
        if kept and done and stop >= Stop.UNLIKELY:
            longest = stop == Stop.IMPOSSIBLE and length_penalty > 0
            hoped = np.float32(float(sentence[MOST_TOKENS] - prompt) ** length_penalty) if longest else divisor
            done = not choice_totals[first] / hoped > ending_scores[own, 1].min()
        survivors[slot] = -1 if done else number
        progress[NEXT_ENTRY] += beam
        progress[REMAINING] -= done


def _trace_reference(
    hypotheses: Any,
    final_totals: Any,
    links: Any,
    totals: Any,
    weights: Any,
    columns: Any,
    tokens: Any,
    token_scores: Any,
    attention: Any,
    count: int,
    most_keys: int,
    width: int,
) -> None:
    (entry, token, left, sentence, offset), total = hypotheses.T, final_totals
    while (going := left > 0).any():
        entry, token, left, sentence, offset, total = (x[going] for x in (entry, token, left, sentence, offset, total))
        place = offset + left - 1
        tokens[place], token_scores[place] = token, total - totals[entry]
        if weights is not None:
            attention[place] = np.where(columns[sentence] < 0, 0, weights[entry[:, None], columns[sentence]])
        total, left, (token, entry) = totals[entry], left - 1, links[entry].T
