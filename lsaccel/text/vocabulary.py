"""Learn a joint SentencePiece vocabulary whose ids are also fairseq's."""

import io
import random
import re
from collections.abc import Iterable
from typing import Any

import sentencepiece

from lsaccel.errors import UserError

MODEL_FILE = "sentencepiece.model"

# fairseq's dictionary starts with these four, in this order, and its files list only what follows them.
SPECIAL_IDS: dict[str, Any] = {"bos_id": 0, "pad_id": 1, "eos_id": 2, "unk_id": 3}

# SentencePiece holds all that it learns from in memory, so a large corpus is sampled.
_SAMPLE_SENTENCES = 400_000
# SentencePiece's BPE trainer aborts the process on a word of over 65,535 characters.
_LONGEST_SENTENCE = 4096


def sample_sentences(sentences: Iterable[str], size: int = _SAMPLE_SENTENCES) -> list[str]:
    """A repeatable uniform sample, with every character of the text in it."""
    generator = random.Random(0)
    sample: list[str] = []
    first_uses: list[str] = []
    characters: set[str] = set()
    seen = 0
    for sentence in sentences:
        sentence = sentence[:_LONGEST_SENTENCE]
        if not characters.issuperset(sentence):
            characters.update(sentence)
            first_uses.append(sentence)
            continue
        seen += 1
        if seen <= size:
            sample.append(sentence)
        elif (slot := int(generator.random() * seen)) < size:
            sample[slot] = sentence
    return first_uses + sample


def learn_vocabulary(sentences: list[str], size: int, character_coverage: float, origin: str) -> bytes:
    """A serialised BPE model of exactly `size` pieces, the special ones included."""
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=max(size, len(SPECIAL_IDS) + 1),  # below this, its error does not say what is wrong
            hard_vocab_limit=False,
            character_coverage=character_coverage,
            max_sentence_length=4 * _LONGEST_SENTENCE,
            minloglevel=2,
            **SPECIAL_IDS,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"a vocabulary of {size} is too small for {origin}: the characters alone need {needed[1]}. "
                "Raise --vocab-size"
            ) from None
        raise UserError(f"SentencePiece could not learn a vocabulary from {origin}: {error}") from None
    learned = len(sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()))
    if learned < size:
        raise UserError(
            f"a vocabulary of {size} is too large for {origin}: the text has only {learned} pieces. "
            f"Pass --vocab-size {learned} or less"
        )
    return model.getvalue()
