"""SentencePiece spells a rare character as its bytes. fairseq prints those, as in ``<0xE2><0x82><0xAC>`` for €."""

from __future__ import annotations

import functools
import re

_RUN_OF_BYTES = re.compile("(?<![^ ])(<0x[0-9A-F]{2}>( |$))+")
# A byte that is no part of a character, which Python escapes as a surrogate, is U+FFFD to SentencePiece.
# A control character becomes a space, because a line break or a tab would change the meaning of fairseq's output.
_AS_PIECE = {**dict.fromkeys(range(ord(" ") + 1), "▁"), **dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")}
# `lsaccel prepare` stores a sentence's own ▁ and ▅, which SentencePiece keeps for itself, under these code points.
_STAND_INS = {0xFDD0: "▁", 0xFDD1: "▅"}


def repair() -> None:
    from fairseq.data import data_utils
    from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE

    stock_post_process, stock_decode = data_utils.post_process, SentencepieceBPE.decode

    @functools.wraps(stock_post_process)
    def post_process(sentence: str, symbol: str) -> str:
        if symbol != "sentencepiece":
            return stock_post_process(sentence, symbol)
        return stock_post_process(_RUN_OF_BYTES.sub(_characters, sentence), symbol).translate(_STAND_INS)

    @functools.wraps(stock_decode)
    def decode(bpe: SentencepieceBPE, x: str) -> str:
        return stock_decode(bpe, _RUN_OF_BYTES.sub(_characters, x)).translate(_STAND_INS)

    data_utils.post_process, SentencepieceBPE.decode = post_process, decode


def _characters(run: re.Match[str]) -> str:
    encoded = bytes(int(piece[3:5], 16) for piece in run[0].split())
    return encoded.decode(errors="surrogateescape").translate(_AS_PIECE) + " "
