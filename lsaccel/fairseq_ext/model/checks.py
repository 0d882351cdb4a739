"""Refusing ids and lengths that would index past a table."""

from __future__ import annotations

import torch

from lsaccel.errors import UserError


def check_ids(side: str, ids: torch.Tensor, vocabulary: int, ignored: int = 0) -> None:
    """This reads the device. `ignored` is the one id that may lie outside."""
    if not ids.numel():
        return
    if ignored < 0:
        ids = ids.masked_fill(ids == ignored, 0)
    for token in torch.stack(ids.aminmax()).tolist():
        if not 0 <= token < vocabulary:
            raise UserError(
                f"{side} token id {token} is outside the vocabulary of {vocabulary}; "
                "the data was probably binarised with another dictionary"
            )


def check_length(side: str, length: int, positions: int) -> None:
    if length > positions:
        raise UserError(
            f"a {side} sentence has {length} tokens, but the model has {positions} positions; "
            f"shorten it or raise --max-{side}-positions"
        )


def check_sentences(side: str, ids: torch.Tensor, padding_index: int, positions: int) -> None:
    if ids.shape[1] > positions:  # the surplus may be padding
        check_length(side, int(ids.ne(padding_index).sum(dim=1).max()), positions)
