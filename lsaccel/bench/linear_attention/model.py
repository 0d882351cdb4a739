"""A pre-norm language model on the engine, in which only the kind of self-attention varies."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from lsaccel.bench.harness import timing
from lsaccel.bench.kernels.torch_attention import attend
from lsaccel.bench.linear_attention.cells import ATTENTION_HEAD_SIZE, GLA_HEADS, LanguageModel
from lsaccel.blocks.attention import SelfAttention
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.blocks.linear_attention import LinearSelfAttention
from lsaccel.blocks.model import Model, Side
from lsaccel.blocks.stack import Stack
from lsaccel.blocks.sublayer import Context, Place, Saved, Sublayer
from lsaccel.engine.params.layout import Group, parameter_groups
from lsaccel.engine.params.weights import Bind, linear, norm
from lsaccel.nn.linear_attention import GatedLinearAttention, describe_branch
from lsaccel.ops.attention import Heads
from lsaccel.ops.contract import Backend, Tensor
from lsaccel.ops.layer_norm import Norm


class TorchAttention(NamedTuple):
    """PyTorch's attention as a sublayer, for sequences of one length."""

    qkv: Linear
    output: Linear
    heads: int
    norm: Norm
    sequences: int
    length: int
    kernels: str
    dropout: float = 0.0
    input: None = None

    def forward(self, backend: Backend, x: Tensor, context: Context, place: Place) -> tuple[Tensor, Saved]:
        qkv = self.qkv.forward(backend, x).requires_grad_()
        with torch.enable_grad():
            q, k, v = qkv.view(self.sequences, self.length, -1).chunk(3, dim=2)
            attended = attend(q, k, v, self.heads, 0.0, True, self.kernels).flatten(0, 1)
        return self.output.forward(backend, attended.detach()), (x, qkv, attended)

    def backward(self, backend: Backend, d_branch: Tensor, saved: Saved, context: Context, place: Place) -> Tensor:
        x, qkv, attended = saved
        (d_qkv,) = torch.autograd.grad(attended, qkv, self.output.backward(backend, attended.detach(), d_branch))
        return self.qkv.backward(backend, x, d_qkv)


class _Layer(torch.nn.Module):
    def __init__(self, width: int, is_linear: bool) -> None:
        super().__init__()
        self.gla = GatedLinearAttention(width, GLA_HEADS) if is_linear else None
        if not is_linear:
            self.qkv, self.output = (torch.nn.Linear(width, size, bias=False) for size in (3 * width, width))
        self.expand, self.contract = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)
        self.first_norm, self.second_norm = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)


class Network(torch.nn.Module):
    """`torch_attention` is the last three fields of a `TorchAttention`, or None for lsaccel's kernels."""

    def __init__(self, sizes: LanguageModel, is_linear: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.torch_attention: tuple[int, int, str] | None = None
        self.table = torch.nn.Parameter(torch.randn(sizes.vocabulary, sizes.width) * sizes.width**-0.5)
        self.layers = torch.nn.ModuleList(_Layer(sizes.width, is_linear) for _ in range(sizes.layers))
        self.final_norm = torch.nn.LayerNorm(sizes.width)

    def parameter_groups(self) -> list[Group]:
        return parameter_groups(self.describe)

    def describe(self, bind: Bind) -> Model:
        layers = [self._sublayers(bind, layer) for layer in self.layers if isinstance(layer, _Layer)]
        stack = Stack(layers, pre_norm=True, final_norm=norm(bind, self.final_norm))
        return Model(None, Side(Embedding(bind(self.table)), stack), Linear(bind(self.table)))

    def _sublayers(self, bind: Bind, layer: _Layer) -> tuple[Sublayer, Sublayer]:
        first, count = norm(bind, layer.first_norm), self.sizes.attention_heads
        rest = FeedForward(
            linear(bind, layer.expand), linear(bind, layer.contract), "relu", norm(bind, layer.second_norm)
        )
        if layer.gla is not None:
            return LinearSelfAttention(describe_branch(bind, layer.gla), first), rest
        qkv, output = linear(bind, layer.qkv), linear(bind, layer.output)
        if self.torch_attention is None:
            return SelfAttention(qkv, output, Heads(count, ATTENTION_HEAD_SIZE), first), rest
        return TorchAttention(qkv, output, count, first, *self.torch_attention), rest


@functools.lru_cache(maxsize=1)
def network_for(sizes: LanguageModel, is_linear: bool, dtype: torch.dtype) -> Network:
    torch.manual_seed(0)
    with timing.device():
        return Network(sizes, is_linear).to(dtype)
