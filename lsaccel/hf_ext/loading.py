"""Brings the trainer's batches from its data loader without waiting for the GPU or for shared memory."""

from __future__ import annotations

import copy
from collections.abc import Callable, MutableMapping

from accelerate.data_loader import DataLoaderShard
from torch.utils.data import get_worker_info

from lsaccel.engine.batch.piping import piped


def keep_batches_on_host(loader: DataLoaderShard) -> None:
    """Accelerate's copy to the GPU would wait for the previous update, and packing needs the host's tensors anyway."""
    loader.device = None
    if loader.num_workers:
        loader.base_dataloader.collate_fn = _PipingCollator(loader.collate_fn)


class _PipingCollator:
    def __init__(self, collate: Callable[[list[object]], object]) -> None:
        self._collate = collate

    def __call__(self, examples: list[object]) -> object:
        batch = self._collate(examples)
        if get_worker_info() is None or not isinstance(batch, MutableMapping):
            return batch
        batch = copy.copy(batch)
        batch.update({name: piped(value) for name, value in batch.items()})
        return batch
