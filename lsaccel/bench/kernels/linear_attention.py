"""Gated linear attention beside softmax attention: the op, and a language model's update and decoding step."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import logsigmoid

from lsaccel.bench.harness import timing, turn
from lsaccel.bench.kernels.grid import LanguageModel, LengthCell
from lsaccel.bench.kernels.times import Stages, attention_case, best_seconds, both_passes
from lsaccel.bench.training.workload import DTYPES
from lsaccel.blocks.attention import SelfAttention
from lsaccel.blocks.decoding import Room, Step, at_step, state_shapes
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.linear_attention import LinearSelfAttention
from lsaccel.blocks.model import Input, Model, Side
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context, Sublayer
from lsaccel.engine.backend import backend_for
from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.params.layout import Group, parameter_groups
from lsaccel.engine.params.weights import Bind, constants, linear, norm
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.nn.linear_attention import GatedLinearAttention, describe_branch, gated_linear_attention
from lsaccel.ops.attention import Heads
from lsaccel.ops.cross_entropy import Smoothing
from lsaccel.optim import FusedAdam

_GLA_HEADS, _HEAD_SIZE, _DECODED_SEQUENCES, _REPEATS = 4, 64, 8, 5


def measure(cell: LengthCell) -> dict[str, Any]:
    turn.claim({"op": 2, "training": 24, "decoding": 2 + cell.length / 1024}[cell.kind])
    ways = _op(cell) if cell.kind == "op" else [(_update if cell.kind == "training" else _decoding_step)(cell)]
    turn.take()
    return {"ms": 1000 * sum(best_seconds(ways, _REPEATS)), **timing.memory()}


class Network(torch.nn.Module):
    """A pre-norm language model on the engine, in which only the kind of self-attention varies."""

    def __init__(self, sizes: LanguageModel, is_linear: bool) -> None:
        super().__init__()
        self.width = width = sizes.width

        def layer() -> torch.nn.ModuleList:
            softmax = torch.nn.ModuleList(torch.nn.Linear(width, size, bias=False) for size in (3 * width, width))
            rest = (torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width))
            attention = GatedLinearAttention(width, _GLA_HEADS) if is_linear else softmax
            return torch.nn.ModuleList([attention, *rest, torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)])

        self.table = torch.nn.Parameter(torch.randn(sizes.vocabulary, width) * width**-0.5)
        self.layers = torch.nn.ModuleList(layer() for _ in range(sizes.layers))
        self.final_norm = torch.nn.LayerNorm(width)

    def parameter_groups(self) -> list[Group]:
        return parameter_groups(self.describe)

    def describe(self, bind: Bind) -> Model:
        layers = [self._sublayers(bind, layer) for layer in self.layers]
        stack = Stack(layers, pre_norm=True, final_norm=norm(bind, self.final_norm))
        return Model(None, Side(Embedding(bind(self.table)), stack), Linear(bind(self.table)))

    def _sublayers(self, bind: Bind, layer: Any) -> tuple[Sublayer, Sublayer]:
        attention, expand, contract, first, second = layer
        rest = FeedForward(linear(bind, expand), linear(bind, contract), "relu", norm(bind, second))
        if isinstance(attention, GatedLinearAttention):
            return LinearSelfAttention(describe_branch(bind, attention), norm(bind, first)), rest
        qkv, output = (linear(bind, each) for each in attention)
        return SelfAttention(qkv, output, Heads(self.width // _HEAD_SIZE, _HEAD_SIZE), norm(bind, first)), rest


def _network(cell: LengthCell) -> Network:
    with timing.device():
        return Network(cell.model, cell.system == "gla").to(getattr(torch, DTYPES[cell.precision]))


def _batch_shape(cell: LengthCell) -> tuple[int, int]:
    return max(1, cell.model.tokens // cell.length), cell.length


def _op(cell: LengthCell) -> list[Stages]:
    def leaf(*shape: int) -> torch.Tensor:
        dtype = getattr(torch, DTYPES[cell.precision])
        return torch.randn(*_batch_shape(cell), *shape, dtype=dtype, device=timing.device(), requires_grad=True)

    with timing.capturable():
        if cell.system == "gla":
            size = cell.model.width // _GLA_HEADS
            q, k, v, gate = (leaf(_GLA_HEADS, each) for each in (size // 2, size // 2, size, size // 2))
            return [both_passes(gated_linear_attention, [(q, k, v, (logsigmoid(gate) / 16).detach().requires_grad_())])]
        case = attention_case(lambda: (leaf(3, cell.model.width // _HEAD_SIZE, _HEAD_SIZE),), 0.0, causal=True)
        functions = [case.own] if cell.system == "lsaccel" else [case.pytorch, *case.alternatives]
        return [both_passes(function, [case.make()]) for function in functions]


def _update(cell: LengthCell) -> Stages:
    network, (ids, targets) = _network(cell), torch.randint(2, cell.model.vocabulary, (2, *_batch_shape(cell)))
    step = TrainingStep(network, network.describe, Smoothing.over_all(0, len(network.table)), max_tokens=ids.numel())
    optimizer, batch = FusedAdam(network.parameters(), lr=1e-5), pack_batch(None, ids, targets, 1)
    assert batch is not None

    def update() -> None:
        optimizer.zero_grad()
        (step(batch)[0] / ids.numel()).backward()
        optimizer.step()

    update()
    update()
    return [update]


def _decoding_step(cell: LengthCell) -> Stages:
    """The state is filled with random numbers, since decoding that many tokens first would take most of the time."""
    rows, device = _DECODED_SEQUENCES, timing.device()
    model = _network(cell).describe(constants(getattr(torch, DTYPES[cell.precision])))
    shapes = state_shapes(model.decoder.stack, Room(rows, rows * cell.length), DTYPES[cell.precision])
    states: dict[Any, Any] = {
        place: [torch.randn(shape, dtype=getattr(torch, dtype), device=device) for shape, dtype in own]
        for place, own in shapes.items()
    }
    entries = torch.arange(rows * cell.length, dtype=torch.int32, device=device).view(cell.length, rows)
    where = Step(entries.new_tensor([cell.length - 1]), entries[0], entries[-1], entries.t().repeat(2, 1, 1))
    side, backend = model.decoder._replace(stack=at_step(model.decoder.stack, states, where)), backend_for(entries)

    def step() -> object:
        return model.head.forward(backend, side.forward(backend, Input(entries[0]), Context(), False)[0])

    with timing.capturable():
        step()
        (replay,) = timing.recorded(step)
    return [lambda: (replay(), step)]  # `step` holds the weights and the state that the graph reads
