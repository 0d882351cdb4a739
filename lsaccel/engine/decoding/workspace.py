"""The memory that decoding keeps between steps and between searches, and the graphs that point into it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from lsaccel.blocks.decoding import StateShape
from lsaccel.engine.backend import DTYPES, TorchBackend, backend_for
from lsaccel.engine.graphs.capture import Pool, Recording, capturer_for, taking_turns
from lsaccel.engine.params.weights import without_autocast
from lsaccel.ops.contract import ceil_div

Result = TypeVar("Result")
Layout = Mapping[Hashable, StateShape]

_MOST_GRAPHS = 64
_FREE_FOR_EACH_BYTE = 8


class Sizes(NamedTuple):
    """What a workspace has room for. Each grows when it is outgrown, so a length cap costs nothing until it is used."""

    rows: int = 0
    entries: int = 0
    steps: int = 256
    source_rows: int = 1024
    source_length: int = 64
    sentences: int = 0
    prefix_width: int = 8


def row_capacity(rows: int) -> int:
    """Rounds up to a size that graphs are keyed by. Few rows cost the same as one, so small sizes lie far apart."""
    if rows <= 256:
        return 16 if rows <= 16 else 64 if rows <= 64 else 256
    step = max(256, (1 << (rows - 1).bit_length()) // 4)
    return ceil_div(rows, step) * step


class Workspace:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.backend = backend_for(torch.empty(0, device=device))
        self.sizes = Sizes()
        self.tensors: dict[Hashable, torch.Tensor] = {}
        self._graphs: dict[Hashable, tuple[Recording, Any]] = {}
        self._pool: Pool | None = None

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def is_in_the_way(self) -> bool:
        """Whether its memory is large beside what the device has left."""
        return (
            self.device.type == "cuda" and self.nbytes * _FREE_FOR_EACH_BYTE > torch.cuda.mem_get_info(self.device)[0]
        )

    def capacity(self, rows: int) -> int:
        """The rows that a step launches for."""
        return rows if capturer_for(self.device) is None else row_capacity(rows)

    def grow(self, **wanted: int) -> bool:
        """Returns whether any size was too small, in which case the caller must `arrange` again."""
        short = {name: size for name, size in wanted.items() if size > getattr(self.sizes, name)}
        if short:
            self.sizes = self.sizes._replace(**{name: _rounded(size) for name, size in short.items()})
        return bool(short)

    def arrange(self, layout: Layout, keep: bool) -> None:
        """Gives each tensor its shape. With `keep`, what it held stays in its leading corner."""
        moved = False
        for name, (shape, dtype) in layout.items():
            old = self.tensors.get(name)
            if old is not None and old.shape == shape and old.dtype == DTYPES[dtype]:
                continue
            self.drop_graphs()
            moved |= old is not None
            if not keep:
                self.tensors.pop(name, None)
                old = None
            self.tensors[name] = new = self.backend.empty(shape, DTYPES[dtype])
            if old is not None:
                new[tuple(map(slice, old.shape))] = old
        # A capture cannot draw on the memory that PyTorch has cached, such as that of the outgrown tensors.
        if moved and self.is_in_the_way():
            torch.cuda.empty_cache()

    def upload(self, name: Hashable, array: np.ndarray) -> None:
        """Fills the leading corner of a tensor, without waiting for the device."""
        corner = self.tensors[name][tuple(map(slice, array.shape))]
        corner.copy_(torch.from_numpy(np.ascontiguousarray(array)).to(corner.dtype), non_blocking=True)

    def drop_graphs(self) -> None:
        if self._graphs and self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()  # a replay may still be using their pool
        self._graphs, self._pool = {}, None

    def run(self, key: Hashable, work: Callable[[TorchBackend], Result]) -> Result:
        """Replays `work` from the graph that `key` names, or launches it. The next run may overwrite the result."""
        capturer = capturer_for(self.device)
        if capturer is None:
            return work(self.backend)
        if key not in self._graphs:
            if len(self._graphs) >= _MOST_GRAPHS:
                self.drop_graphs()
            results: list[Result] = []

            def launch() -> Iterator[object]:
                results.append(work(capturer.backend))
                yield from ()

            self._pool = self._pool or capturer.new_pool()
            try:
                self._graphs[key] = capturer.record(self._pool, launch()), results[0]
            except BaseException:
                self._graphs, self._pool = {}, None
                raise
        recording, result = self._graphs[key]
        for _ in recording.replay():
            pass
        return result

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The tensors outlive the caller's modes, so they are made and written outside inference mode and autocast."""
        with (
            torch.inference_mode(False),
            taking_turns(capturer_for(self.device)),
            torch.no_grad(),
            without_autocast(self.device),
        ):
            yield


def _rounded(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12 and so on, which keeps both the unused room and the number of moves small."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power
