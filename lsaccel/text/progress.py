"""Progress and remarks, on standard error so that standard output holds results alone."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_BATCH_CHARACTERS = 2_000_000


def progress_bar(label: str, unit: str, total: int | None = None) -> tqdm:
    """A bar that redraws in place on a terminal. In a log, it shows only on long work, and seldom."""
    patience = 0.2 if sys.stderr.isatty() else 20.0
    return tqdm(desc=label, unit=f" {unit}", total=total, leave=False, delay=patience, mininterval=patience)


def remark(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def in_batches(items: Iterable[Item], size: int, characters: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists of `size` items, or fewer where they are so long that memory would grow with them."""
    batch: list[Item] = []
    held = 0
    for item in items:
        batch.append(item)
        held += characters(item)
        if len(batch) == size or held >= _BATCH_CHARACTERS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch
