"""Stock's attention masks as spans over the rows of a `[batch * length, width]` tensor.

Padded positions stay queries, as in stock, so a layer's output is stock's at every position. What is
worked out for a mask is noted on the mask's tensor, since each layer of a model is given the same one.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lsaccel.ops.attention import Spans, are_long

_NOTES = "_lsaccel_notes"


def spans_for(padding: torch.Tensor | None, x: torch.Tensor, keys: torch.Tensor, causal: bool = False) -> Spans | None:
    """For queries `x` and `keys`, both `[length, batch, width]`. None unless each sentence's keys are one run."""
    (length, batch, _), key_length = x.shape, len(keys)
    if padding is None:
        return _spans(torch.ones(batch, key_length, dtype=torch.bool, device=x.device), length, causal)
    if padding.shape != (batch, key_length) or padding.is_floating_point():
        return None

    def make() -> Spans | None:
        real = padding.logical_not()
        return _spans(real, length, causal) if is_one_run(real) else None

    return _noted(padding, (length, causal), make)


def is_one_run(real: torch.Tensor) -> bool:
    """Whether no sentence has padding between its tokens. This reads the device."""
    starts = real[:, 0] + (real[:, 1:] > real[:, :-1]).sum(dim=1)
    return bool(starts.max() <= 1)


def key_rows(real: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first row of each sentence's run of real tokens, and the row after its last; `[batch, 1]` each."""
    batch, length = real.shape
    begin = torch.arange(batch, device=real.device)[:, None] * length + real.byte().argmax(dim=1, keepdim=True)
    return begin, begin + real.sum(dim=1, keepdim=True)


def _spans(real: torch.Tensor, length: int, causal: bool) -> Spans:
    rows = torch.arange(len(real) * length, device=real.device).view(-1, length)
    (begin, end), first, last = key_rows(real), rows[:, :1], rows[:, -1:] + 1
    if causal:
        end, first = (rows + 1).clamp(begin, end), rows
    keys = torch.stack([begin.expand_as(rows), end.expand_as(rows)], dim=2)
    queries = torch.stack([first * real, last * real], dim=2)
    return Spans(keys.view(-1, 2).int(), queries.view(-1, 2).int(), long=are_long(length, real.shape[1], causal))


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
    notes, key = vars(mask).setdefault(_NOTES, {}), (key, mask._version)
    if key not in notes:
        notes[key] = make()
    return notes[key]
