"""Plain PyTorch at its best: fused attention, compiled layers and loss, fused AdamW, the update in one CUDA graph.

One graph means one shape, so it trains on sentences of the corpus's mean lengths, as many as make the mean batch.
It pads nothing, loads no data, takes no gradient norm, logs nothing and does not communicate. All that flatters it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from lsaccel.bench.harness import timing, turn
from lsaccel.bench.kernels.torch_attention import attend, fastest_backend
from lsaccel.bench.training.batches import batches_for
from lsaccel.bench.training.workload import SMOOTHING, Cell, Model


def measure(cell: Cell) -> dict[str, Any]:
    with timing.capturable():
        shallow = cell._replace(model=cell.model.shallow(), update_freq=1)
        turn.claim(shallow.gib / 2)
        backend = _fastest_attention(cell)
        Training(shallow, backend).update()  # compiles, in little memory
        timing.release_memory()
        turn.claim(cell.gib)
        training = Training(cell, backend)
        training.update()
        windows = timing.Windows(cell.timing)
        timing.run_passes(timing.recorded(training.update)[0], windows)
    if not training.loss.isfinite():
        raise RuntimeError("the loss is not finite, so the times would not be those of real training")
    described = {"parameters": sum(map(torch.numel, training.weights)), "shape": list(shape_for(cell))}
    return windows.summary(training.target.numel() * cell.update_freq, 1) | described | {"attention_backend": backend}


def shape_for(cell: Cell) -> tuple[int, int, int]:
    """The sentences in a batch, and the lengths of their sources and targets."""
    batches = batches_for(cell)
    source, target = map(round, batches.mean_lengths)
    return max(1, round(batches.words / len(batches.tokens) / target)), source, target


class _Sublayer(nn.Module):
    """Of the kind "self", "causal", "cross" or "feed"."""

    def __init__(self, model: Model, kind: str, backend: str) -> None:
        super().__init__()
        self.model, self.kind, self.backend, width = model, kind, backend, model.width
        self.first = nn.Linear(width, {"feed": model.hidden, "cross": width}.get(kind, 3 * width))
        self.keys_and_values = nn.Linear(width, 2 * width) if kind == "cross" else None
        self.last, self.norm = nn.Linear(model.hidden if kind == "feed" else width, width), nn.LayerNorm(width)

    def forward(self, x: Tensor, memory: Tensor | None) -> Tensor:
        model, y = self.model, self.first(self.norm(x) if self.model.pre_norm else x)
        if self.kind == "feed":
            y = functional.dropout(y.relu(), model.inner_dropout)
        else:
            q, k, v = y.chunk(3, 2) if self.keys_and_values is None else (y, *self.keys_and_values(memory).chunk(2, 2))
            y = attend(q, k, v, model.heads, model.inner_dropout, self.kind == "causal", self.backend)
        x = x + functional.dropout(self.last(y), model.dropout)
        return x if model.pre_norm else self.norm(x)


def _layer(sublayers: nn.ModuleList, x: Tensor, memory: Tensor | None) -> Tensor:
    for sublayer in sublayers:
        x = sublayer(x, memory)
    return x


def _loss(norm: nn.Module, table: Tensor, x: Tensor, target: Tensor) -> Tensor:
    logits = functional.linear(norm(x).flatten(0, 1), table)
    return functional.cross_entropy(logits.float(), target.flatten(), label_smoothing=SMOOTHING)


class Training:
    def __init__(self, cell: Cell, backend: str) -> None:
        self._cell, model, (sentences, *lengths) = cell, cell.model, shape_for(cell)

        def stack(layers: int, *kinds: str) -> list[nn.ModuleList]:
            return [nn.ModuleList(_Sublayer(model, kind, backend) for kind in kinds) for _ in range(layers)]

        with timing.device():
            self._encoder = stack(model.encoder_layers, "self", "feed")
            self._decoder = stack(model.decoder_layers, "causal", "cross", "feed")
            self._norms = [nn.LayerNorm(model.width) if model.pre_norm else nn.Identity() for _ in range(2)]
            self._embedding = nn.Embedding(cell.vocabulary, model.width)
            self._positions = torch.randn(max(lengths), model.width, dtype=_dtype(cell)).sin()
            ids = (torch.randint(cell.vocabulary, (sentences, length)) for length in (*lengths, lengths[1]))
            self._source, self._previous, self.target = ids
            self.loss = torch.zeros(())
        nn.init.normal_(self._embedding.weight, std=model.width**-0.5)
        network = nn.ModuleList([self._embedding, *self._encoder, *self._decoder, *self._norms]).to(_dtype(cell))
        self.weights: list[Tensor] = list(network.parameters())
        self.masters = [weight.detach().float() for weight in self.weights]  # in fp32 these are the weights themselves
        self._gradients = [torch.empty_like(master) for master in self.masters]
        self._optimizer = torch.optim.AdamW(self.masters, 1e-5, (0.9, 0.98), fused=True, capturable=timing.on_gpu())
        functions: list[Callable[..., Tensor]] = [_layer, _loss]
        self._layer, self._loss = (
            each if cell.compile_mode == "off" else timing.compiled(each, cell.compile_mode == "dynamic")
            for each in functions
        )

    def update(self) -> None:
        gradients, in_16_bits = self._backward(), self._cell.precision != "fp32"
        for _ in range(self._cell.update_freq - 1):
            torch._foreach_add_(gradients, self._backward())
        with torch.no_grad():
            if in_16_bits:
                torch._foreach_copy_(self._gradients, gradients)
            for master, gradient in zip(self.masters, self._gradients if in_16_bits else gradients, strict=True):
                master.grad = gradient
            self._optimizer.step()
            if in_16_bits:
                torch._foreach_copy_(self.weights, self.masters)

    def _backward(self) -> list[Tensor]:
        memory, x = self._embedded(self._source), self._embedded(self._previous)
        for layer in self._encoder:
            memory = self._layer(layer, memory, None)
        memory = self._norms[0](memory)
        for layer in self._decoder:
            x = self._layer(layer, x, memory)
        loss = self._loss(self._norms[1], self._embedding.weight, x, self.target)
        self.loss.copy_(loss.detach())
        return list(torch.autograd.grad(loss, self.weights))

    def _embedded(self, ids: Tensor) -> Tensor:
        placed = self._positions[: ids.shape[1]].add(self._embedding(ids), alpha=math.sqrt(self._cell.model.width))
        return functional.dropout(placed, self._cell.model.dropout)


def _dtype(cell: Cell) -> torch.dtype:
    """bf16 stands in for fp16 where the card has it, because it needs no loss scaling."""
    if cell.precision == "fp32":
        return torch.float32
    lacks_bf16 = timing.on_gpu() and torch.cuda.get_device_capability() < (8, 0)
    return torch.float16 if cell.precision == "fp16" and lacks_bf16 else torch.bfloat16


def _fastest_attention(cell: Cell) -> str:
    (sentences, length, _), model = shape_for(cell), cell.model
    qkv = torch.randn(sentences, length, 3 * model.width, dtype=_dtype(cell), device=timing.device()).requires_grad_()

    def both_passes(backend: str) -> None:
        q, k, v = qkv.chunk(3, 2)
        torch.autograd.grad(out := attend(q, k, v, model.heads, model.inner_dropout, False, backend), qkv, out.detach())

    return fastest_backend(both_passes)
