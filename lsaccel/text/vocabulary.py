"""Learn a joint SentencePiece vocabulary whose ids are also fairseq's, or find an existing one."""

import contextlib
import io
import re
from dataclasses import dataclass
from pathlib import Path

import sentencepiece
from sentencepiece import SentencePieceProcessor

from lsaccel.errors import UserError
from lsaccel.languages import closest
from lsaccel.text.pieces import BOS, EOS, PAD, SPECIAL_SYMBOLS, STAND_INS, UNK, read_dictionary
from lsaccel.text.reading import clean

MODEL_FILE = "sentencepiece.model"

# SentencePiece's BPE trainer aborts the process on a word of over 65,535 characters.
LONGEST_SENTENCE = 4096
# There is room for the 256 byte pieces if this many pieces of several characters remain.
_FEWEST_MERGED_PIECES = 128
# The trainer cuts the names of its own pieces out of the text, and so never sees their characters.
_PIECE_NAME = re.compile(r"<(?=(unk|/?s|pad|0x[0-9A-F]{2})>)")


@dataclass(frozen=True)
class VocabularySettings:
    size: int = 8000
    character_coverage: float = 1.0
    normalization: str = "nfc"  # or "nfkc"
    byte_fallback: bool = True
    reserved: tuple[str, ...] = ()  # symbols that are always one piece

    def __post_init__(self) -> None:
        for symbol in self.reserved:
            if _PIECE_NAME.match(symbol):
                raise UserError(f"{symbol} cannot be reserved: the vocabulary has its own use for it")
            if clean(symbol) != symbol or not re.fullmatch(r"[^ ▁▅]+", symbol):
                raise UserError(f"{symbol!r} cannot be reserved: a symbol is one word, such as <BT>")


def learn_vocabulary(sentences: list[str], settings: VocabularySettings, origin: str) -> bytes:
    """A serialised BPE model of exactly `settings.size` pieces, the special ones included."""
    size = settings.size
    if settings.normalization != "nfkc":
        sentences = list(map(_in_plain_sight, sentences))
    with_bytes = None
    if settings.byte_fallback:
        with contextlib.suppress(UserError):  # if the cause is not the byte pieces, it is reported below
            with_bytes = _train(sentences, settings, True, origin)
    if with_bytes and _merged_pieces(with_bytes) >= _FEWEST_MERGED_PIECES:
        model = with_bytes
    else:
        model = _train(sentences, settings, False, origin)
        if with_bytes and len(model) < size:
            model = with_bytes
    if len(model) < size:
        raise UserError(
            f"a vocabulary of {size} is too large for {origin}: the text has only {len(model)} pieces. "
            f"Pass --vocab-size {len(model)} or less"
        )
    return model.serialized_model_proto()


def _in_plain_sight(sentence: str) -> str:
    """The sentence, changed so that the trainer counts all its characters."""
    for character, stand_in in STAND_INS.items():
        sentence = sentence.replace(character, stand_in)
    return _PIECE_NAME.sub("< ", sentence) if "<" in sentence else sentence


def _merged_pieces(model: SentencePieceProcessor) -> int:
    ids = range(len(SPECIAL_SYMBOLS), len(model))
    return sum(len(model.id_to_piece(index)) > 1 and not model.is_byte(index) for index in ids)


def _train(
    sentences: list[str], settings: VocabularySettings, byte_fallback: bool, origin: str
) -> SentencePieceProcessor:
    """A model of up to `settings.size` pieces."""
    model = io.BytesIO()
    fewest = len(SPECIAL_SYMBOLS) + len(settings.reserved) + 1  # below this, the trainer's error does not say why
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type="bpe",
            vocab_size=max(settings.size, fewest),
            hard_vocab_limit=False,
            character_coverage=settings.character_coverage,
            # The reader has already composed the text.
            normalization_rule_name="nmt_nfkc" if settings.normalization == "nfkc" else "identity",
            user_defined_symbols=list(dict.fromkeys(settings.reserved)),
            byte_fallback=byte_fallback,
            max_sentence_length=5 * LONGEST_SENTENCE,
            minloglevel=2,
            bos_id=BOS,
            pad_id=PAD,
            eos_id=EOS,
            unk_id=UNK,
        )
    except (RuntimeError, ValueError) as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"a vocabulary of {settings.size} is too small for {origin}: the characters alone need {needed[1]}. "
                "Raise --vocab-size, or leave out the rarest with --character-coverage 0.9995"
            ) from None
        raise UserError(f"SentencePiece could not learn a vocabulary from {origin}: {error}") from None
    return SentencePieceProcessor(model_proto=model.getvalue())


def dictionary_languages(folder: Path) -> list[str]:
    return sorted(path.name[len("dict.") : -len(".txt")] for path in folder.glob("dict.*.txt"))


def find_dictionary(folder: Path, language: str) -> Path:
    """The language's dictionary under any spelling, or the one that all languages there share."""
    languages = dictionary_languages(folder)
    paths = [folder / f"dict.{spelling}.txt" for spelling in languages]
    if not paths:
        raise UserError(f"{folder} has no dict.*.txt. Give a folder that `lsaccel prepare` or `lsaccel export` wrote")
    if (index := closest(language, languages)) is not None:
        return paths[index]
    first = read_dictionary(paths[0])
    if len(paths) > 1 and all(read_dictionary(path) == first for path in paths[1:]):
        return paths[0]
    raise UserError(f"{folder} has no dictionary for {language}, only for {' and '.join(languages)}")
