"""Refusing ids and lengths that would index past a table."""

from __future__ import annotations

import numpy as np
import torch

from lsaccel.engine.batch.tokens import check_ids, value_range
from lsaccel.errors import UserError


def check_tokens(side: str, ids: np.ndarray, table: torch.nn.Module) -> None:
    if isinstance(table, torch.nn.Embedding):
        check_ids(side, value_range(ids), len(table.weight))


def check_length(side: str, length: int, positions: int) -> None:
    if length > positions:
        raise UserError(
            f"a {side} sentence has {length} tokens, but the model has {positions} positions; "
            f"shorten it or raise --max-{side}-positions"
        )


def check_sentences(side: str, ids: np.ndarray, padding_index: int, positions: int) -> None:
    if ids.shape[1] > positions:  # the surplus may be padding
        check_length(side, int((ids != padding_index).sum(axis=1).max()), positions)
