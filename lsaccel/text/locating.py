"""Find a model's checkpoints, and the files that translating needs beside them."""

import os
from pathlib import Path

from lsaccel.errors import UserError
from lsaccel.text.progress import remark

_CHECKPOINT_NAMES = ("checkpoint_best.pt", "checkpoint_last.pt", "model.pt")
DATA_FILES = ("train*.bin", "valid*.bin", "test*.bin", "*.idx", "sentencepiece*.model", "dict.txt", "dict.*.txt")


def find_checkpoints(path: Path) -> list[Path]:
    """One checkpoint, or an ensemble's, which are written `a.pt:b.pt` as in fairseq."""
    members = [path] if os.path.exists(path) else [Path(name) for name in str(path).split(os.pathsep) if name]
    return [find_checkpoint(member) for member in members or [path]]


def find_checkpoint(path: Path) -> Path:
    """The file itself or, in a folder, the best checkpoint, the last one or an exported model."""
    candidates = (path, *(path / name for name in _CHECKPOINT_NAMES))
    found = next((candidate for candidate in candidates if candidate.is_file()), None)
    if found is None:
        fault = f"holds neither {' nor '.join(_CHECKPOINT_NAMES)}" if path.is_dir() else "does not exist"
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
