"""Names that fairseq uses and NumPy has removed, supplied to the modules that use them only."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

from lsaccel_startup.fairseq_repairs.patching import overlay


def repair() -> None:
    from fairseq.data import data_utils, language_pair_dataset, token_block_dataset
    from fairseq.modules import dynamic_crf_layer

    old_numpy = overlay(np, int=int, float=float, compat=SimpleNamespace(long=int), percentile=_percentile)
    for module in (data_utils, language_pair_dataset, token_block_dataset, dynamic_crf_layer):
        module.np = old_numpy


def _percentile(*args: Any, interpolation: str | None = None, **kwargs: Any) -> Any:
    """--num-batch-buckets passes ``interpolation``, which is now ``method``."""
    if interpolation is not None:
        kwargs["method"] = interpolation
    return np.percentile(*args, **kwargs)
