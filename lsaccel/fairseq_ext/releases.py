"""The releases of fairseq whose code the fused parts follow, and a warning for a copy that was edited."""

from __future__ import annotations

import functools
import logging
import zlib
from pathlib import Path

import fairseq

from lsaccel.errors import UserError

logger = logging.getLogger("lsaccel")

VERSIONS = ("0.12.2", "0.12.3")
# The files that fused code stands in for, with the CRC-32 of their text in each of those releases.
_CHECKSUMS = {
    "criterions/cross_entropy.py": (0xD3CC553F, 0xD3CC553F),
    "criterions/label_smoothed_cross_entropy.py": (0x473F8F75, 0x4C172691),
    "data/language_pair_dataset.py": (0x81B1797F, 0x81B1797F),
    "models/transformer/transformer_base.py": (0xFA9EFF84, 0x56B0AFBB),
    "models/transformer/transformer_decoder.py": (0x2F071B50, 0x849B90B5),
    "models/transformer/transformer_encoder.py": (0x3E1507B1, 0x5C1BDB2F),
    "modules/multihead_attention.py": (0x4AE61C6A, 0xBA49B257),
    "modules/transformer_layer.py": (0x2EB12C5D, 0x346E7808),
    "optim/adam.py": (0x68B840BE, 0x68B840BE),
    "search.py": (0xA25BB23E, 0xA25BB23E),
    "sequence_generator.py": (0xBEEE88C8, 0xD991018E),
    "trainer.py": (0x999BCF4C, 0x999BCF4C),
}


def check_version() -> None:
    if fairseq.__version__.partition("+")[0] not in VERSIONS:
        raise UserError(
            f"lsaccel works with fairseq {' and '.join(VERSIONS)}, but this is {fairseq.__version__}. "
            f"Install one of those. In a clone of lsaccel, run: uv pip install fairseq=={VERSIONS[0]}"
        )


@functools.cache
def warn_of_edits() -> None:
    """An edit in fairseq's own files leaves no trace on its classes, so nothing else can notice it."""
    root = Path(fairseq.__file__).parent
    if edited := [name for name, known in _CHECKSUMS.items() if _checksum(root / name) not in known]:
        logger.warning(
            "these files in %s differ from fairseq %s: %s. Fused code stands in for them, so an edit of yours there "
            "may not run. Move it to a subclass, or leave that part to fairseq with --lsaccel-parts.",
            *(root, " and ".join(VERSIONS), ", ".join(edited)),
        )


def _checksum(path: Path) -> int | None:
    return zlib.crc32(path.read_bytes().replace(b"\r\n", b"\n")) if path.is_file() else None
