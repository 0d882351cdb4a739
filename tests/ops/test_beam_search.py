"""Whole searches over made-up logits: the references against a plain beam search, and the kernels against them."""

import math

import pytest
import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.decoding.beams import close_step, open_step, trace_back
from lsaccel.ops.decoding.candidates import best_tokens, mix_probabilities
from lsaccel.ops.decoding.history import extend_ancestry
from lsaccel.ops.decoding.sampling import draw_token
from lsaccel.ops.decoding.tables import FINISHED, REMAINING, Rules, Sampling, Stop, Tables

END, STATES = 2, 11
PREFIXES = [[-1, -1], [5, -1], [4, 3]]


def make_logits(vocabulary, dtype, seed=0):
    """The next token's logits follow from the last token and the step. Columns past the vocabulary hold NaN."""
    logits = 2 * torch.randn(STATES, vocabulary + -vocabulary % 8, generator=torch.Generator().manual_seed(seed))
    logits[:, END] += math.log(vocabulary) / 2
    logits[:, 3:6] += math.log(vocabulary) / 2
    logits[:, vocabulary:] = math.nan
    return logits.to(dtype)


def search(backend, models, vocabulary, rules, caps, prefixes=None):
    """Each sentence's (tokens, score), best first. Sentence i starts from token i % vocabulary."""
    batch, beam, steps, device = len(caps), rules.beam, max(caps), backend.torch_device
    rows, width = batch * beam, max(map(len, rules.bans), default=1)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def junk(*shape, dtype=torch.int32):
        return torch.full(shape, 1 << 20, dtype=dtype, device=device)

    tables = Tables(
        ints([[0, 0, 0 if prefixes is None else 2, cap, 0] for cap in caps]),
        *(ints(prefixes or [[0]] * batch), ints([[-1] * (width - len(ban)) + [*ban] for ban in rules.bans] or [[0]])),
        *(ints([0, batch, 0, batch]), ints(range(batch))),
        ints([[0, row // beam % vocabulary] if row % beam == 0 else [-1, -1] for row in range(rows)]),
        *(torch.zeros(rows, device=device), junk(rows), junk(1), junk(batch), *(junk(rows) for _ in range(4))),
        *(junk(rows, 2), junk(2, rows, steps), junk(rows * steps, 2), junk(rows * steps, dtype=torch.float32)),
        *(junk(rows, 3), junk(rows, 2, dtype=torch.float32)),
    )
    slots = batch
    for step in range(steps):
        remaining = int(tables.progress[REMAINING])  # as in the engine, the launches follow it a step late
        open_step(backend, tables, slots, beam)
        used = slice(slots * beam)
        extend_ancestry(backend, tables.index, tables.parents[used], tables.entries[used], tables.ancestry)
        logits, *others = (model.to(device)[(tables.ids[used] + 3 * step) % STATES] for model in models)
        if others:
            mixed = torch.full(logits.shape, math.nan, device=device)
            for number, each in enumerate([logits, *others]):
                mix_probabilities(backend, each, vocabulary, tables.entries, mixed, number > 0, 1.0)
            logits = mixed
        candidates = best_tokens(backend, logits, vocabulary, tables, rules)
        if rules.sampling is not None:
            candidates = draw_token(backend, candidates, tables, rules.sampling, torch.tensor([7], device=device))
        close_step(backend, candidates, tables, rules)
        slots = max(remaining, 1)
    assert not tables.progress[REMAINING]
    places = [s * beam + i for s, count in enumerate(tables.sentences[:, FINISHED].tolist()) for i in range(count)]
    traced = ints([[*tables.endings[place].tolist(), 0, number * steps] for number, place in enumerate(places)])
    totals = tables.ending_scores[places, 0]
    tokens, token_scores = trace_back(backend, traced.view(-1, 5), totals, len(places) * steps, tables)
    found = [[] for _ in caps]
    for place, (_, _, length, _, first), total in zip(places, traced.tolist(), totals.tolist(), strict=True):
        assert float(token_scores[first : first + length].sum()) == pytest.approx(total, abs=1e-4)
        found[place // beam].append((tokens[first : first + length].tolist(), float(tables.ending_scores[place, 1])))
    return [sorted(own, key=lambda hypothesis: -hypothesis[1]) for own in found]


def next_scores(models, vocabulary, rules, history, cap, prefix):
    step = len(history) - 1
    logits = torch.stack([model[(history[-1] + 3 * step) % STATES, :vocabulary].double() for model in models])
    scores = (logits / rules.temperature).softmax(dim=1).mean(dim=0).log()
    seen, zero = list(set(history)), 0 if rules.beam > 1 else logits[0].logsumexp(dim=0)
    raw = scores[seen] + zero
    scores[seen] = torch.where(raw < 0, raw * rules.repetition_penalty, raw / rules.repetition_penalty) - zero
    scores[rules.penalised[0]] -= rules.penalised[1]
    forced = prefix[step] if step < len(prefix) else -1
    forced = rules.last_token if step + 1 == cap and rules.last_token is not None else forced
    n = rules.no_repeat_ngram
    seen = [history[first : first + n] for first in range(len(history) - n + 1)] if n else []
    if forced >= 0:
        scores[torch.arange(vocabulary) != forced] = -math.inf
    else:
        for *before, token in [
            *(rules.bans if step == rules.banned_once[0] else rules.banned),
            *seen,
            *[(END,)] * (len(prefix) <= step < rules.min_tokens),
        ]:
            if not before or history[-len(before) :] == before:
                scores[token] = -math.inf
    return scores.log_softmax(dim=0) if rules.renormalise or (forced >= 0 and rules.free_forcing) else scores


def plain_search(models, vocabulary, rules, first, cap, prefix):
    going, finished, beam = [([first], 0.0)], [], rules.beam
    for length in range(1, cap + 1):
        totals = torch.cat([next_scores(models, vocabulary, rules, ids, cap, prefix) + total for ids, total in going])
        best = [i for i in totals.argsort(descending=True, stable=True)[: 2 * beam].tolist() if totals[i] > -math.inf]
        candidates = [([*going[i // vocabulary][0], i % vocabulary], float(totals[i])) for i in best]
        ends = [length == cap or (ids[-1] == END and length > rules.prompt) for ids, _ in candidates]
        divisor = max(length - rules.prompt, 1) ** rules.length_penalty
        finished += [
            (ids[1:], total / divisor) for (ids, total), end in zip(candidates[:beam], ends, strict=False) if end
        ]
        finished = finished[:beam] if rules.stop == Stop.FIRST_FINISHED else finished
        finished = sorted(finished, key=lambda hypothesis: -hypothesis[1])[:beam]
        going = [candidate for candidate, end in zip(candidates, ends, strict=True) if not end][:beam]
        if rules.stop == Stop.IMPOSSIBLE and rules.length_penalty > 0:
            divisor = (cap - rules.prompt) ** rules.length_penalty
        if not going or (
            len(finished) == beam and (rules.stop <= Stop.ENOUGH or going[0][1] / divisor <= finished[-1][1])
        ):
            break
    return finished


def assert_same(found, wanted):
    assert [[ids for ids, _ in own] for own in found] == [[ids for ids, _ in own] for own in wanted]
    scores = [[score for own in each for _, score in own] for each in (found, wanted)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


CASES = {
    "fairseq": (21, Rules(3, END, last_token=END, min_tokens=4, banned=((1,),), penalised=(3, 0.7), temperature=1.3)),
    "greedy": (21, Rules(1, END, Stop.ENOUGH)),
    "enough": (21, Rules(3, END, Stop.ENOUGH, 2.0, last_token=END, free_forcing=True, no_repeat_ngram=2)),
    "unlikely": (21, Rules(3, END, Stop.UNLIKELY, 1.5, banned=((4, 5), (3,), (5, 4, 4)), renormalise=True)),
    "impossible": (21, Rules(2, END, Stop.IMPOSSIBLE, 1.0, prompt=1, no_repeat_ngram=1)),
    "penalty on logits": (21, Rules(1, END, min_tokens=8, repetition_penalty=1.2, banned_once=(2, (3, 4, 5)))),
    "penalty under a beam": (8203, Rules(2, END, min_tokens=5, repetition_penalty=0.5)),
    "wider than the vocabulary": (6, Rules(9, END, last_token=END)),
    "two slices": (8203, Rules(2, END, last_token=END, penalised=(8200, -9.0), banned=((8200, 8200), (4,)))),
}


@pytest.mark.parametrize("case", CASES)
def test_searches_are_those_of_a_plain_beam_search(case, kernel_backend):
    (vocabulary, rules), caps = CASES[case], [9, 3, 6]
    models = [make_logits(vocabulary, torch.float16)]
    wanted = [plain_search(models, vocabulary, rules, first, caps[first], PREFIXES[first]) for first in range(3)]
    for backend in (ReferenceBackend(), kernel_backend):
        assert_same(search(backend, models, vocabulary, rules, caps, PREFIXES), wanted)


@pytest.mark.parametrize(
    ("vocabulary", "sampling"), [(8203, Sampling()), (8203, Sampling(9, 0.8)), (21, Sampling(top_p=0.6))], ids=str
)
def test_the_kernel_draws_what_the_reference_does(vocabulary, sampling, kernel_backend):
    models, rules = [make_logits(vocabulary, torch.float16)], Rules(1, END, banned=((4,),), sampling=sampling)
    wanted = search(ReferenceBackend(), models, vocabulary, rules, [3, 1, 2])
    assert_same(search(kernel_backend, models, vocabulary, rules, [3, 1, 2]), wanted)
    assert wanted != search(ReferenceBackend(), models, vocabulary, rules._replace(sampling=None), [3, 1, 2])


def test_each_way_of_stopping_finds_better_hypotheses_than_the_one_before():
    models = [make_logits(21, torch.float32)]
    found = [search(ReferenceBackend(), models, 21, Rules(3, END, stop), [12] * STATES) for stop in Stop]
    totals = [sum(score for own in each for _, score in own) for each in found]
    assert totals[0] < totals[1] < totals[2] < totals[3]


def test_an_ensemble_takes_the_mean_of_probabilities(kernel_backend):
    models, rules = [make_logits(21, torch.float16, seed) for seed in range(3)], Rules(2, END)
    wanted = [plain_search(models, 21, rules, 0, 4, [])]
    for backend in (ReferenceBackend(), kernel_backend):
        assert_same(search(backend, models, 21, rules, [4]), wanted)


def test_ties_nan_and_infinity(kernel_backend):
    logits = torch.zeros(STATES, 16, dtype=torch.float16)
    logits[1, 9], logits[2, 9], logits[:, 0] = math.nan, math.inf, -math.inf
    for backend in (ReferenceBackend(), kernel_backend):
        found = search(backend, [logits], 16, Rules(3, 15), [2, 2, 2])
        assert_same(found, [[([1, token], -math.log(15)) for token in (1, 2, 3)], [], []])


def test_more_sentences_than_a_block_has_threads_finish_in_any_order(kernel_backend):
    models, rules, caps = [make_logits(21, torch.float16)], Rules(1, END), [1] * 125 + [2, 1, 1, 3, 1, 2, 3]
    wanted = [plain_search(models, 21, rules, number % 21, cap, []) for number, cap in enumerate(caps)]
    assert_same(search(kernel_backend, models, 21, rules, caps), wanted)
