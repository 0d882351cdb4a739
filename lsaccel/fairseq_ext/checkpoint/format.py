"""The optimizer state in a checkpoint, and its conversion between lists of parameters.

fairseq stores optimizer state by position: an entry for each parameter or, under `--fp16`, one entry for
them all. Positions differ between a fused model and a stock one, so lsaccel adds a record that names them.
docs/checkpoints.md describes that record; every format once released must stay readable.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

import torch

from lsaccel.errors import UserError
from lsaccel_startup.fairseq_repairs import WEIGHT_COPIES

FORMAT = 1
RECORD = "lsaccel"  # the record's key in `last_optimizer_state`

Layout = dict[str, list[int]]  # the shape of each optimized parameter, in the optimizer's order
State = dict[str, Any]


def read_record(state: Mapping[str, Any]) -> dict[str, Any] | None:
    """lsaccel's record, or None for state that stock fairseq saved."""
    remedy = "Upgrade lsaccel, or keep only the weights with --reset-optimizer."
    check_format(state.get(RECORD), "optimizer state", remedy)
    return state.get(RECORD)


def check_format(record: Mapping[str, Any] | None, subject: str, remedy: str) -> None:
    if record is not None and record.get("format") != FORMAT:
        raise UserError(
            f"The checkpoint's {subject} has format {record.get('format')}, and this lsaccel reads format {FORMAT}. "
            + remedy
        )


def without_copies(layout: Layout, encoder_layers: Sequence[str]) -> Layout:
    copies = {f"{layer}.{name}" for layer in encoder_layers for name in WEIGHT_COPIES}
    return {name: shape for name, shape in layout.items() if name not in copies}


def with_copies(layout: Layout, encoder_layers: Mapping[str, Sequence[int]]) -> Layout:
    """The layout of fairseq 0.12.2, whose encoder layers each begin with unused copies of their weights.

    `encoder_layers` has each layer's width and feed-forward width. A frozen layer's copies count as frozen.
    """
    if len(without_copies(layout, list(encoder_layers))) < len(layout):
        return layout
    result: Layout = {}
    waiting = dict(encoder_layers)
    for name, shape in layout.items():
        layer = next((layer for layer in waiting if name.startswith(f"{layer}.")), None)
        if layer is not None:
            width, inner = waiting.pop(layer)
            matrices = ([3 * width, width], [width, width], [inner, width], [width, inner])
            shapes = [each for matrix in matrices for each in (matrix, matrix[:1])]
            result.update((f"{layer}.{copy}", each) for copy, each in zip(WEIGHT_COPIES, shapes, strict=True))
        result[name] = shape
    return result


def is_positional(state: Any) -> TypeGuard[State]:
    """False for state in a form of its own, such as the composite optimizer's."""
    return isinstance(state, Mapping) and "state" in state and len(state.get("param_groups", ())) == 1


def fits(state: State, layout: Layout) -> bool:
    """Whether `state` can have come from these parameters."""
    count = len(state["param_groups"][0]["params"])
    if count != 1:
        return count == len(layout)
    total = sum(map(math.prod, layout.values()))
    sizes = {value.numel() for entry in state["state"].values() for value in entry.values() if _is_array(value)}
    return len(layout) == 1 or sizes <= {total}


def rearrange(state: State, source: Layout, target: Layout, flat: bool) -> State:
    """`state`, saved for the parameters `source`, as an optimizer over `target` loads it; without the record."""
    (group,) = state["param_groups"]
    entries = [state["state"].get(key) for key in group["params"]]
    if len(entries) < len(source) or _is_flat_form_of_one(entries, source):
        entries = _split(entries[0] or {}, source)
    named = dict(zip(source, entries, strict=True))
    entries = [_add_rows(named[name] or {}, source[name], target[name]) if name in named else {} for name in target]
    if flat:
        entries = [_join(entries, target)]
    return {
        **{key: value for key, value in state.items() if key != RECORD},
        "state": {position: entry for position, entry in enumerate(entries) if entry},
        "param_groups": [{**group, "params": list(range(len(entries)))}],
    }


def has_more_rows(new: Sequence[int], old: Sequence[int]) -> bool:
    return len(new) == len(old) > 0 and new[0] > old[0] and list(new[1:]) == list(old[1:])


def _add_rows(entry: State, old: Sequence[int], new: Sequence[int]) -> State:
    """The rows of entries that were appended to a dictionary start with zeros."""
    if not has_more_rows(new, old):
        return entry
    grown = dict(entry)
    for key, value in entry.items():
        if _is_array(value) and (
            list(value.shape) == list(old) or key == "exp_avg_sq_row"
        ):  # the latter is Adafactor's
            grown[key] = torch.cat([value, value.new_zeros(new[0] - old[0], *value.shape[1:])])
    return grown


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _is_flat_form_of_one(entries: Sequence[State | None], layout: Layout) -> bool:
    if len(layout) != 1 or not entries[0]:
        return False
    size = math.prod(*layout.values())
    return all(value.shape == (size,) for value in entries[0].values() if _is_array(value))


def _split(entry: State, layout: Layout) -> list[State]:
    sizes = [math.prod(shape) for shape in layout.values()]
    parts: list[State] = [{} for _ in layout]
    for key, value in entry.items():
        if _is_array(value):
            pieces = [piece.view(shape) for piece, shape in zip(value.split(sizes), layout.values(), strict=True)]
        else:  # torch's optimizers add to a tensor step count in place, so no two may share one
            pieces = [value.clone() if isinstance(value, torch.Tensor) else value for _ in layout]
        for part, piece in zip(parts, pieces, strict=True):
            part[key] = piece
    return parts


def _join(entries: Sequence[State | None], layout: Layout) -> State:
    """Parameters that have no state get zeros, as they would from zero gradients."""
    joined = dict(next((entry for entry in entries if entry), {}))
    for key, value in joined.items():
        if _is_array(value):
            shapes = layout.values()
            pieces = [e[key] if e else value.new_zeros(shape) for e, shape in zip(entries, shapes, strict=True)]
            joined[key] = torch.cat([piece.reshape(-1) for piece in pieces])
    return joined
