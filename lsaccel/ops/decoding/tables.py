"""The rules of a search, and the tables in which it keeps its state on the device."""

from __future__ import annotations

import enum
from typing import NamedTuple

from lsaccel.ops.contract import Tensor

# Columns of `Tables.sentences`, and of `Tables.progress`.
SOURCE_BEGIN, SOURCE_END, PREFIX_WIDTH, MOST_TOKENS, FINISHED = range(5)
NEXT_INDEX, SLOTS, NEXT_ENTRY, REMAINING = range(4)


class Stop(enum.IntEnum):
    """When a sentence with `beam` finished hypotheses is done."""

    FIRST_FINISHED = 0  # at once, and the first to finish are the ones kept
    ENOUGH = 1  # at the end of that step; from here on, a better hypothesis replaces the worst
    UNLIKELY = 2  # when the best open hypothesis, at its present length, scores no more than the worst
    IMPOSSIBLE = 3  # when it could not score more at any length


class Sampling(NamedTuple):
    """Tokens that tie with the last one kept are kept too."""

    top_k: int = 0  # only so many of the likeliest tokens, unless it is 0
    top_p: float = 1.0  # and of those, only as many as it takes to reach this share of the probability


class Rules(NamedTuple):
    """How a toolkit scores hypotheses and ends them. Ties go to the earlier hypothesis, then to the lower id."""

    beam: int  # with `sampling`, the number of independent samples
    end: int  # -1 for none
    stop: Stop = Stop.FIRST_FINISHED
    length_penalty: float = 1.0  # a finished hypothesis scores its log-probability / length ** length_penalty
    min_tokens: int = 0  # the end token is banned until there are so many, except within the prefixes' columns
    last_token: int | None = None  # forced at a sentence's cap; without one, hypotheses are cut there
    free_forcing: bool = False  # a forced token scores 0, and not its log-probability
    prompt: int = 0  # leading tokens of the prefixes that neither end a hypothesis nor count towards its length
    no_repeat_ngram: int = 0
    banned: tuple[tuple[int, ...], ...] = ()  # sequences whose last token may not follow the others
    temperature: float = 1.0
    penalised: tuple[int, float] = (-1, 0.0)  # a token, and what is taken from its log-probability
    renormalise: bool = False  # the allowed tokens' probabilities sum to one
    banned_once: tuple[int, tuple[int, ...]] = (-1, ())  # a step, and tokens that are banned only there
    # Multiplies the negative score of a token that a hypothesis already has, and divides its positive one.
    # Under a beam the scores are log-probabilities, and otherwise logits.
    repetition_penalty: float = 1.0
    sampling: Sampling | None = None

    @property
    def bans(self) -> list[tuple[int, ...]]:
        return [*self.banned, *((token,) for token in self.banned_once[1])]


class Tables(NamedTuple):
    """All are int32 but the totals and scores, which are float32. Each may be longer than its use.

    Unfinished sentences fill the first slots, and slot s has the rows from `s * beam` on. Each token of each
    hypothesis has an entry, which links to the one before, so hypotheses share their beginnings.
    """

    sentences: Tensor  # [sentences, 5]
    prefixes: Tensor  # [sentences, width]: forced tokens, or -1
    banned: Tensor  # [sequences, width]: `Rules.bans`, each led by as many -1 as it takes
    progress: Tensor  # [4]: the next step, the last step's slots, the first free entry, and unfinished sentences
    # What the last step chose, by its slots and rows.
    survivors: Tensor  # [slots]: the sentence, or -1 if it is done
    choices: Tensor  # [rows, 2]: the row to continue, or -1, and the token
    choice_totals: Tensor  # [rows]
    choice_entries: Tensor  # [rows]: the entry of the row to continue
    # The present step, as in `blocks.decoding.Step`.
    index: Tensor
    slots: Tensor  # [slots]: the sentence, or -1
    ids: Tensor
    positions: Tensor
    parents: Tensor
    entries: Tensor
    sources: Tensor
    ancestry: Tensor
    # The past.
    links: Tensor  # [entries, 2]: the token, and the entry before it
    totals: Tensor  # [entries]: the log-probability so far
    endings: Tensor  # [sentences * beam, 3]: a finished hypothesis' last entry, last token and length
    ending_scores: Tensor  # [sentences * beam, 2]: its log-probability, and its score
