"""Stops gloo's threads before Python exits. One that lets go of a tensor later aborts a run that has succeeded."""

from __future__ import annotations

import atexit
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from fairseq.distributed import utils as distributed_utils


def wrap_call_main(stock_call: Callable[..., Any]) -> Callable[..., Any]:
    def call_main(cfg: Any, main: Callable[..., None], **options: Any) -> Any:
        return stock_call(cfg, functools.partial(_run_rank, main), **options)

    return call_main


def _run_rank(main: Callable[..., None], cfg: Any, **options: Any) -> None:
    main(cfg, **options)
    # A rank that failed does not get here: its threads may be waiting for the others, and it must not wait for them.
    if dist.is_initialized() and dist.get_backend() == dist.Backend.GLOO:
        atexit.register(_free_groups)


def _free_groups() -> None:
    """A group's threads end only with its last reference. fairseq caches one, and the trainer's cycles hold more."""
    vars(distributed_utils.get_global_group).pop("_global_group", None)
    if dist.is_initialized():
        dist.destroy_process_group()
    gc.collect()
