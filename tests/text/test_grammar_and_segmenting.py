"""The demo's synthetic corpus, and the cutting of over-long lines."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lsaccel.text.grammar import synthetic_pairs, write_synthetic_corpus
from lsaccel.text.reading import read_lines
from lsaccel.text.segmenting import split_to_fit


def test_the_seed_fixes_the_text():
    assert synthetic_pairs(50, seed=1) == synthetic_pairs(50, seed=1) != synthetic_pairs(50, seed=2)


def test_test_sentences_are_unseen(tmp_path):
    write_synthetic_corpus(tmp_path, {"train": 20_000, "test": 2000}, seed=1)
    train, test = (set(read_lines(tmp_path / f"{split}.en")) for split in ("train", "test"))
    assert (len(train), len(test), train & test) == (20_000, 2000, set())


@pytest.mark.parametrize(
    ("english", "german"),
    [
        (r"^An old man ", r"^Ein alter Mann "),
        (r" an old man\.$", r" einen alten Mann\b"),
        (r"^The small (cats|dogs|children) ", r"^Die kleinen (Katzen|Hunde|Kinder) "),
        (r"^Small children ", r"^Kleine Kinder "),
        (r"^Today .* sees ", r"^Heute sieht "),
        (r"^The cats have seen ", r"^Die Katzen haben .* gesehen\.$"),
        (r"^I know that .* must carry ", r"^Ich weiß, dass .* tragen (muss|müssen)\.$"),
        (r"^Can my horse ", r"^Kann mein Pferd .*en\?$"),
    ],
)
def test_german_agrees_and_reorders(english, german):
    matches = [target for source, target in synthetic_pairs(12_000, seed=0) if re.search(english, source)]
    assert matches
    assert all(re.search(german, target) for target in matches)


def test_cuts_prefer_sentences_then_words():
    pieces = ["▁A", "▁dog", ".", "▁It", "▁ran", "▁a", "way", "▁fa", "s", "t"]
    assert split_to_fit(pieces, 5) == [pieces[:3], pieces[3:7], pieces[7:]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["▁a", "b", ".", "。"]), max_size=40), st.integers(1, 12))
def test_cutting_loses_nothing(pieces, limit):
    parts = split_to_fit(pieces, limit)
    assert [piece for part in parts for piece in part] == pieces
    assert all(0 < len(part) <= limit for part in parts)
    assert len(pieces) > limit or len(parts) <= 1
