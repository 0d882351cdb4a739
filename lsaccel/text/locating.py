"""Find the files that translating needs beside a checkpoint."""

from collections.abc import Container
from pathlib import Path

from sentencepiece import SentencePieceProcessor

from lsaccel.errors import UserError
from lsaccel.text.progress import remark
from lsaccel.text.vocabulary import MODEL_FILE


def find_checkpoint(path: Path) -> Path:
    """The file itself or, in a folder, the best checkpoint and failing that the last."""
    candidates = (path, path / "checkpoint_best.pt", path / "checkpoint_last.pt")
    found = next((candidate for candidate in candidates if candidate.is_file()), None)
    if found is None:
        fault = "holds neither checkpoint_best.pt nor checkpoint_last.pt" if path.is_dir() else "does not exist"
        raise UserError(f"{path} {fault}")
    return found


def find_data_folder(checkpoint: Path, recorded: Path) -> Path:
    """The folder with the checkpoint's dictionaries, given the path that training was started with.

    That path may be relative to a folder that is not the current one, or may have moved with the checkpoint.
    """
    above = checkpoint.resolve().parents
    candidates = [
        above[0],
        *(folder / recorded for folder in above),
        recorded,
        *(folder / recorded.name for folder in above[:3]),
    ]
    for candidate in candidates:
        if any(candidate.glob("dict.*.txt")):
            remark(f"using {checkpoint} with the vocabulary in {candidate}")
            return candidate
    raise UserError(f"{checkpoint} was trained on {recorded}, which is not there now. Pass that folder as --data")


def load_pieces(model: Path | None, data: Path, dictionary: Container[str]) -> SentencePieceProcessor:
    if model is None:
        model = data / MODEL_FILE
        if not model.is_file():
            raise UserError(f"{data} has no {MODEL_FILE}. Pass the one that split its text as --sentencepiece-model")
    try:
        pieces = SentencePieceProcessor(model_proto=model.read_bytes())
    except (RuntimeError, ValueError):
        pieces = None
    if not pieces:
        raise UserError(f"{model} is not a SentencePiece model")
    # Another model's pieces would all be looked up as <unk>, and translated into fluent nonsense. A source-only
    # dictionary lacks the other language's pieces, so the bar is low.
    known = sum(pieces.id_to_piece(index) in dictionary for index in range(len(pieces)))
    if known < len(pieces) / 10:
        raise UserError(f"{model} does not match the dictionary in {data}: they share only {known} pieces")
    return pieces
