"""fairseq's two ways to join SentencePiece's pieces write characters, not bytes."""

import pytest
from fairseq.data import data_utils
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE


@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        ("▁5 <0xE2> <0x82> <0xAC> ▁each", "5€ each"),
        ("▁ <0xF0> <0x9F> <0x98> <0x80>", "😀"),
        ("▁a <0xE2> <0x82> ▁b", "a\ufffd\ufffd b"),  # as SentencePiece writes a broken character
        ("▁a <0x0A> b", "a b"),  # a line break would put later translations on the wrong line
        ("▁ < 0 x E 2 >", "<0xE2>"),  # text that only looks like a byte piece
    ],
)
def test_byte_pieces_become_characters(pieces, text):
    assert data_utils.post_process(pieces, "sentencepiece") == text
    assert SentencepieceBPE.decode(None, pieces) == text
