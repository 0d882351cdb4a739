"""Turn sentences into a fairseq dictionary's ids and back, through a SentencePiece model."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from lsaccel.errors import UserError

# fairseq's dictionary starts with these four, in this order, and its files list only what follows them.
SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(4)

# SentencePiece keeps two characters for itself, to mark spaces and unknowns. In a sentence, each is replaced by a
# code point that Unicode sets aside for such use.
STAND_INS = {"▁": "\ufdd0", "▅": "\ufdd1"}


def load_model(path: Path) -> SentencePieceProcessor:
    try:
        model = SentencePieceProcessor(model_proto=path.read_bytes())
    except (RuntimeError, ValueError):
        model = None
    if not model:
        raise UserError(f"{path} is not a SentencePiece model")
    return model


def read_dictionary(path: Path) -> list[str]:
    """The symbols of a fairseq dictionary file, in the order of their ids. fairseq's own reader imports torch."""
    symbols = list(SPECIAL_SYMBOLS)
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        entry = line.decode(errors="replace").rstrip().removesuffix(" #fairseq:overwrite")
        symbol, space, count = entry.rpartition(" ")
        if not space or not count.lstrip("-").isdecimal():
            raise UserError(f"{path}, line {number} is not a dictionary entry: a piece, a space and a count")
        symbols.append(symbol)
    return symbols


def check_model_fits(model: SentencePieceProcessor, symbols: Iterable[str], model_path: Path, folder: Path) -> None:
    """Another corpus's model cuts text into other pieces, which would be translated into fluent nonsense."""
    pieces = set(model.id_to_piece(list(range(len(model)))))
    entries = set(symbols)
    shared = len(pieces & entries)
    # A dictionary for one language rightly lacks the other's pieces, and any may hold tags and unknown characters.
    # What gives another corpus away is that each side has many word beginnings that the other lacks.
    foreign = sum(entry.startswith("▁") for entry in entries - pieces)
    words = sum(entry.startswith("▁") for entry in entries)
    if shared < len(pieces) / 10 or (foreign > words / 20 and shared < 0.95 * len(pieces)):
        raise UserError(
            f"{model_path} does not match the dictionary in {folder}: only {shared} of its {len(pieces)} pieces "
            "are there"
        )


class Tokenizer:
    """One language's side of a vocabulary."""

    def __init__(self, model: SentencePieceProcessor, symbols: Sequence[str]) -> None:
        self.model, self.symbols = model, symbols
        pieces = model.id_to_piece(list(range(len(model))))
        self.longest_piece = max(map(len, pieces))
        self._indices = {symbol: index for index, symbol in enumerate(symbols)}
        self._same_ids = pieces == list(symbols[: len(pieces)])
        self._stand_ins = {
            character: stand_in
            for character, stand_in in STAND_INS.items()
            if model.decode(model.encode(stand_in)) == stand_in
        }

    def encode(self, sentences: list[str], threads: int = -1) -> list[list[int]]:
        """Ids without an end mark. By default, on all cores."""
        for character, stand_in in self._stand_ins.items():
            sentences = [sentence.replace(character, stand_in) for sentence in sentences]
        if self._same_ids:
            return self.model.encode(sentences, num_threads=threads)
        encoded = self.model.encode(sentences, out_type=str, num_threads=threads)
        return [[self._indices.get(piece, UNK) for piece in pieces] for pieces in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        text = self.model.decode_pieces([self.symbols[index] for index in ids]) or ""
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)
        return text
