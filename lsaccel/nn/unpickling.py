"""Migrates whole models that the first release pickled, whose parameters are all views of one storage.

Accelerate and safetensors take such views for tied weights, and save only one of them.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any

import torch

from lsaccel.engine.params.storage import with_own_storage


class SeparatesStorage(torch.nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        views = list(filter(_is_view, self.parameters()))
        if views:
            # The model's plain modules share the storage too, and some are yet to be read. The unpickler holds `state`
            # until it has read them all.
            state["end of loading"] = marker = _Marker()
            weakref.finalize(marker, _separate, views[0])


class _Marker:
    pass


def _is_view(parameter: torch.Tensor) -> bool:
    is_plain = type(parameter) is torch.nn.Parameter and parameter.layout == torch.strided and not parameter.is_meta
    return is_plain and parameter.is_contiguous() and parameter.untyped_storage().nbytes() > parameter.nbytes


def _separate(view: torch.Tensor) -> None:
    """A module does not know its parent, so the storage's other users are found among Python's objects."""
    storage = view.untyped_storage()
    for each in gc.get_objects() if _is_view(view) else ():
        if type(each) is torch.nn.Parameter and _is_view(each) and each.untyped_storage() is storage:
            each.data = with_own_storage(each.detach())
