"""Names that fairseq uses and NumPy has removed, supplied to the modules that use them only."""

from __future__ import annotations

from typing import Any

import numpy as np

from lsaccel_startup.fairseq_repairs.patching import overlay


def repair() -> None:
    from fairseq.data import data_utils
    from fairseq.modules import dynamic_crf_layer

    data_utils.np = dynamic_crf_layer.np = overlay(np, int=int, float=float, percentile=_percentile)


def _percentile(*args: Any, interpolation: str | None = None, **kwargs: Any) -> Any:
    """--num-batch-buckets passes ``interpolation``, which is now ``method``."""
    if interpolation is not None:
        kwargs["method"] = interpolation
    return np.percentile(*args, **kwargs)
