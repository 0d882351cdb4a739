"""Progress and remarks, on standard error so that standard output holds results alone."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def progress_bar(label: str, unit: str, total: int | None = None) -> tqdm:
    """A bar that redraws in place on a terminal. In a log, it shows only on long work, and seldom."""
    patience = 0.2 if sys.stderr.isatty() else 20.0
    return tqdm(desc=label, unit=f" {unit}", total=total, leave=False, delay=patience, mininterval=patience)


def remark(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def in_batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch
