"""Stock's attention masks as spans over the rows of a `[batch * length, width]` tensor.

Padded positions stay queries, as in stock, so a layer's output is stock's at every position. What is
worked out for a mask is noted on the mask's tensor, since each layer of a model is given the same one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from lsaccel.engine.batch.host_copies import on_host
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.torch_private import version
from lsaccel.ops.attention import Spans

_NOTES = "_lsaccel_notes"


def spans_for(padding: torch.Tensor | None, x: torch.Tensor, keys: torch.Tensor, causal: bool = False) -> Spans | None:
    """For queries `x` and `keys`, both `[length, batch, width]`. None unless each sentence's keys are one run."""
    (length, batch, _), key_length = x.shape, len(keys)
    if padding is not None and (padding.shape != (batch, key_length) or padding.is_floating_point()):
        return None

    def make() -> Spans | None:
        packing = packing_of(padding, batch, key_length)
        if packing is None or keys is x:
            return None if packing is None else packing.self_spans(x.device, causal)
        return Packing.on_device(batch, length, x.device).cross_spans(x.device, packing)

    return make() if padding is None else _noted(padding, (length, causal, keys is x), make)


def packing_of(padding: torch.Tensor | None, batch: int, length: int) -> Packing | None:
    """For a `[batch, length]` padding mask, which this reads. None if padding lies between tokens."""
    return Packing.padded(np.ones((batch, length), dtype=bool) if padding is None else on_host(padding) == 0)


def mark_causal(mask: torch.Tensor) -> torch.Tensor:
    _noted(mask, "causal", lambda: True)
    return mask


def is_causal(mask: torch.Tensor, length: int) -> bool:
    """Whether an additive mask hides the future and nothing else."""
    if mask.shape != (length, length) or not mask.is_floating_point() or mask.requires_grad:
        return False
    return _noted(mask, "causal", lambda: torch.equal(mask, torch.full_like(mask, -torch.inf).triu(1)))


def _noted(mask: torch.Tensor, key: Any, make: Callable[[], Any]) -> Any:
    if mask.is_inference():  # it has no version to tell of changes
        return make()
    notes, key = vars(mask).setdefault(_NOTES, {}), (key, version(mask))
    if key not in notes:
        notes[key] = make()
    return notes[key]
