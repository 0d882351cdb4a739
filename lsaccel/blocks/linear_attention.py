"""Gated linear attention (Yang et al., 2024) as a sublayer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lsaccel.blocks.decoding import Room, StateShape, Step
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.sublayer import Context, Place, Saved
from lsaccel.ops.contract import Backend, Tensor, wide
from lsaccel.ops.layer_norm import Norm
from lsaccel.ops.linear_attention import (
    Chunks,
    Columns,
    Gradients,
    LinearHeads,
    Operands,
    linear_attention_backward,
    linear_attention_forward,
)
from lsaccel.ops.linear_attention.gated_norm import HeadNorm, gated_norm_backward, gated_norm_forward
from lsaccel.ops.linear_attention.step import Lineage, linear_attention_step


class Gate(NamedTuple):
    """The low-rank projection from which one direction's decays come."""

    down: Linear
    up: Linear


class Branch(NamedTuple):
    """From the layer's input to its output product. A second gate makes it scan both ways, and add the results."""

    projection: Linear  # Q, K, V and the output's gate, side by side
    gates: tuple[Gate, ...]
    gate_scale: float  # of logsigmoid
    heads: LinearHeads
    head_norm: HeadNorm
    output: Linear

    def forward(self, backend: Backend, x: Tensor, spans: Tensor) -> tuple[Tensor, Saved]:
        projected, attended = self.projection.forward(backend, x), None
        scans: list[Tensor] = []
        for direction, gate in enumerate(self.gates):
            low = gate.down.forward(backend, x)
            logits = gate.up.forward(backend, low)
            operands = self._operands(projected, logits, spans, direction)
            attended, chunks = linear_attention_forward(backend, operands, add_to=attended)
            scans += [low, logits, *chunks]
        gated = gated_norm_forward(backend, attended, self._output_gate(projected), self.head_norm)
        return self.output.without_bias().forward(backend, gated), (x, projected, attended, gated, *scans)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, spans: Tensor) -> Tensor:
        x, projected, attended, gated, *scans = saved
        d_gated = self.output.without_bias().backward(backend, gated, d_branch)
        d_attended, d_projected = gated_norm_backward(
            backend, d_gated, attended, self._output_gate(projected), self.head_norm
        )
        d_x, each = None, len(scans) // len(self.gates)
        for direction, gate in enumerate(self.gates):
            low, logits, *chunks = scans[direction * each : (direction + 1) * each]
            operands, into = self._operands(projected, logits, spans, direction), Gradients(*[d_projected] * 3)
            gradients, d_logits = linear_attention_backward(
                backend, d_attended, operands, Chunks(*chunks), into, add=direction > 0
            )
            d_projected, d_low = gradients.q, gate.up.backward(backend, low, d_logits)
            d_x = gate.down.backward(backend, x, d_low, into=d_x, accumulate=direction > 0)
        return self.projection.backward(backend, x, d_projected, into=d_x, accumulate=True)

    def step(self, backend: Backend, x: Tensor, states: Tensor, lineage: Lineage) -> Tensor:
        if len(self.gates) > 1:
            raise ValueError("bidirectional linear attention sees later tokens, so it cannot decode")
        projected, (gate,) = self.projection.forward(backend, x), self.gates
        operands = self._operands(projected, gate.up.forward(backend, gate.down.forward(backend, x)), None, 0)
        attended = linear_attention_step(backend, operands, states, lineage)
        gated = gated_norm_forward(backend, attended, self._output_gate(projected), self.head_norm)
        return self.output.without_bias().forward(backend, gated)

    def _operands(self, projected: Tensor, logits: Tensor, spans: Tensor | None, direction: int) -> Operands:
        q, k, v = (Columns(projected, index * self.heads.key_width) for index in range(3))
        return Operands(q, k, v, logits, self.heads, spans, self.gate_scale, reverse=direction > 0)

    def _output_gate(self, projected: Tensor) -> Columns:
        return Columns(projected, 2 * self.heads.key_width + self.heads.value_width)


class LinearSelfAttention(NamedTuple):
    branch: Branch
    norm: Norm
    dropout: float = 0.0

    @property
    def input(self) -> None:
        return None

    @property
    def output(self) -> Linear:
        return self.branch.output

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        assert context.spans is not None
        return self.branch.forward(backend, x, context.spans.keys)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        assert context.spans is not None
        return self.branch.backward(backend, d_branch, saved, context.spans.keys)

    def state_shapes(self, room: Room, dtype: str) -> Sequence[StateShape]:
        return [((2, room.rows, *self.branch.heads), wide(dtype))]

    def decode(self, backend: Backend, x: Tensor, state: Sequence[Tensor], step: Step) -> Tensor:
        return self.branch.step(backend, x, state[0], Lineage(step.index, step.parents, step.entries))
