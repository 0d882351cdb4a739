"""The search that `lsaccel translate` and validation share."""

from __future__ import annotations

from typing import Any

from fairseq.data import Dictionary
from fairseq.search import BeamSearch, Sampling

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.length_cap import Capped, CappedSampling, PerSentenceCap

# fairseq's default stops every translation at 200 pieces, however long its source is.
MAX_LEN_A, MAX_LEN_B = 2, 30
# A score is divided by its length to this power, in fp32, where 1,024 to the 13th overflows.
_LARGEST_PENALTY = 12


def cap_each_sentence(generator: Any, dictionary: Dictionary) -> bool:
    """Caps a translation by its own source's length. False for a search that can only cap by batch."""
    generator.max_len_a, generator.max_len_b = cap = MAX_LEN_A, MAX_LEN_B
    search: Any = getattr(generator, "search", None)
    if type(search) is BeamSearch:
        generator.search = search = PerSentenceCap(dictionary, *cap)
    elif type(search) is Sampling:
        generator.search = search = CappedSampling(dictionary, *cap, search.sampling_topk, search.sampling_topp)
    if isinstance(search, Capped):
        generator.should_set_src_lengths = True
    return isinstance(search, Capped)


def check_length_penalty(value: object, name: str = "--lenpen") -> None:
    if not (isinstance(value, int | float) and abs(value) <= _LARGEST_PENALTY):
        raise UserError(
            f"{name} must be a number from -{_LARGEST_PENALTY} to {_LARGEST_PENALTY}, not {value}: "
            "it is a power of the length. The usual values are 0.6 to 2"
        )
