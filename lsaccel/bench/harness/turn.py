"""What a worker asks of the process that runs the benchmark. In any other process, these calls return at once."""

from __future__ import annotations

import os
from multiprocessing.connection import Connection

CLAIM, TAKE = "claim", "take"

connection: Connection | None = None
paused: list[int] | None = None  # during this worker's turn, the process groups that stand still


def claim(gib: float) -> None:
    """Waits until that much of the card's memory is set aside for this worker, in place of any earlier claim."""
    if connection is not None:
        connection.send((CLAIM, gib))
        connection.recv()


def take() -> None:
    """Waits until every other worker is paused. The machine is then this worker's alone, until it returns."""
    global paused
    if connection is not None and paused is None:
        connection.send((TAKE, None))
        paused = connection.recv()


def launched_ranks() -> tuple[int, int]:
    """This process's rank and the number of ranks, as torchrun gives them."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
