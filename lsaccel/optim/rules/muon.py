"""Muon as an update rule, and the choice of the matrices that take it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from lsaccel.engine.backend import TorchBackend
from lsaccel.engine.graphs.capture import Recording, capturer_for
from lsaccel.engine.params.flat import FlatParameters
from lsaccel.ops.adam import Coefficients
from lsaccel.ops.contract import CHUNK
from lsaccel.ops.muon import Matrices, Place, muon_direction, muon_update
from lsaccel.optim.rules.newton_schulz import Quintic, orthogonalise, scratch_size
from lsaccel.optim.rules.state import Member, State

ITERATIONS = 3
_ADAMS_STEP = 0.2  # the root mean square of a typical step of Adam, over its learning rate
_SCRATCH_SHARE = 1.75  # 16-bit elements for each weight. Adam's second moment takes the memory of 2


@dataclass(frozen=True)
class Muon:
    quintics: tuple[Quintic, ...]
    nesterov: bool = True
    parts: int = 1  # the matrices that a parameter holds, one below the other

    def state(self, flat: FlatParameters, members: Sequence[Member]) -> State:
        return _MuonState(flat, members, self)


def layer_matrices(model: nn.Module) -> dict[torch.Tensor, int]:
    """The weights that Muon takes, with the number of matrices in each: those of linear layers and of attention.

    Embeddings, whatever is tied to one, and output projections stay with Adam. An output projection is a linear layer
    outside the lists of layers that either comes last or has an output for each row of an embedding.
    """
    matrices: dict[torch.Tensor, int] = {}
    others: set[torch.Tensor] = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dim() != 2 or min(parameter.shape) < 2:
                continue
            if isinstance(module, nn.MultiheadAttention) or (isinstance(module, nn.Linear) and name == "weight"):
                matrices[parameter] = 3 if name == "in_proj_weight" else 1
            else:
                others.add(parameter)
    in_layers = {p for module in model.modules() if isinstance(module, nn.ModuleList) for p in module.parameters()}
    linears = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    vocabularies = {len(table) for table in others}
    heads = {w for w in linears if w not in in_layers and (w is linears[-1] or len(w) in vocabularies)}
    return {weight: parts for weight, parts in matrices.items() if weight not in others and weight not in heads}


class _Batch(NamedTuple):
    """Matrices of one shape, as they lie in memory, that are orthogonalised together."""

    matrices: Matrices
    rows: int
    columns: int


class _MuonState(State):
    """A momentum, under the name that torch's Muon uses, and fp32 master weights for 16-bit parameters."""

    def __init__(self, flat: FlatParameters, members: Sequence[Member], rule: Muon) -> None:
        super().__init__(flat, members)
        self._rule = rule
        self._momenta = self.add_vector("momentum_buffer")
        self._weights, self._copy = self.add_masters()
        self._batches = list(self._batch_by_shape())
        # Directions have a norm of 1, so fp16's range suffices, and it rounds eight times finer than bf16.
        dtype = torch.float16 if self.device.type == "cuda" else self.wide_dtype
        sizes = (len(matrices.places) * _room(rows, columns) for matrices, rows, columns in self._batches)
        self._scratch = flat.values.new_empty(max(sizes), dtype=dtype)
        self._coefficients = flat.values.new_empty(len(self.steps), len(Coefficients._fields), dtype=torch.float64)
        self._recorded: tuple[torch.Tensor, bool, object, Recording] | None = None

    def apply(self, coefficients: torch.Tensor, settings: torch.Tensor, follow_copy: bool) -> None:
        self._coefficients.copy_(coefficients)
        capturer = capturer_for(self.device)
        if capturer is None:
            for _ in self._launch(self.backend, settings, follow_copy):
                pass
            return
        with capturer.turn():
            if self._recorded is None or self._recorded[0] is not settings or self._recorded[1] != follow_copy:
                pool, work = capturer.new_pool(), self._launch(capturer.backend, settings, follow_copy)
                self._recorded = settings, follow_copy, pool, capturer.record(pool, work)
            for _ in self._recorded[-1].replay():
                pass

    def _launch(self, backend: TorchBackend, settings: torch.Tensor, follow_copy: bool) -> Iterator[None]:
        """A generator, as the capturer takes it, that never yields and so becomes one graph."""
        for matrices, rows, columns in self._batches:
            shared, size = (backend, self._coefficients, settings, matrices), len(matrices.places) * matrices.size
            x, scratch = self._scratch[:size].view(-1, matrices.size), self._scratch[size:]
            muon_direction(*shared, self.flat.gradients, self._momenta, self._rule.nesterov, x)
            x = orthogonalise(x.view(-1, rows, columns), self._rule.quintics, scratch).flatten(1)
            muon_update(*shared, x, _ADAMS_STEP * math.sqrt(max(rows, columns)), self._weights, self._copy, follow_copy)
        yield from ()

    def _batch_by_shape(self) -> Iterator[_Batch]:
        by_shape, parts = defaultdict(list), self._rule.parts
        for slot, parameter in enumerate(self.parameters):
            if parameter.dim() != 2 or len(parameter) % parts or (parts > 1 and not parameter.is_contiguous()):
                raise ValueError(f"Muon cannot take a parameter of shape {tuple(parameter.shape)} as {parts} matrices")
            # A transposed matrix is orthogonalised as it lies, which gives the same result.
            rows, columns = parameter.shape if parameter.is_contiguous() else parameter.shape[::-1]
            start, state_start = self.flat.offset(parameter), self.tiling.state_starts[slot]
            for shift in range(0, parameter.numel(), parameter.numel() // parts):
                by_shape[rows // parts, columns].append(
                    Place(slot, self.groups[slot], start + shift, state_start + shift)
                )
        for (rows, columns), places in by_shape.items():
            most = max(1, int(_SCRATCH_SHARE * self.tiling.state_size) // _room(rows, columns))
            aligned = not any(size % CHUNK for size in (rows * columns, *(place.start for place in places)))
            for table in torch.tensor(places, device="cpu").tensor_split(math.ceil(len(places) / most)):
                yield _Batch(Matrices(table.to(self.device), rows * columns, aligned), rows, columns)


def _room(rows: int, columns: int) -> int:
    return rows * columns + scratch_size(rows, columns)
