"""Plain PyTorch at its best: fused attention, compiled layers and loss, fused AdamW, the update in one CUDA graph.

One graph means one shape, so it trains on sentences of the corpus's mean lengths, as many as make the mean batch.
It pads nothing, loads no data, takes no gradient norm, logs nothing and does not communicate. All that flatters it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from lsaccel.bench.harness import timing, turn
from lsaccel.bench.kernels.torch_attention import attend, fastest_backend
from lsaccel.bench.training.batches import batches_for
from lsaccel.bench.training.workload import SMOOTHING, Cell, Model

Weights = dict[str, torch.Tensor]  # not modules, for which older versions of PyTorch compile each layer anew
_FP16_LOSS_SCALE = 128.0


class Shape(NamedTuple):
    sentences: int
    source_length: int
    target_length: int


def shape_for(cell: Cell) -> Shape:
    batches = batches_for(cell)
    source, target = map(round, batches.mean_lengths)
    return Shape(max(1, round(batches.words / len(batches.tokens) / target)), source, target)


def measure(cell: Cell) -> dict[str, Any]:
    with timing.capturable():
        turn.claim(cell._replace(model=cell.model.shallow()).gib / 2)
        Training(cell._replace(model=cell.model.shallow(), update_freq=1)).update()  # compiles, in little memory
        timing.release_memory()
        turn.claim(cell.gib)
        training = Training(cell)
        training.update()
        windows = timing.Windows(cell.timing)
        timing.run_passes(timing.recorded(training.update)[0], windows)
    if not training.loss.isfinite():
        raise RuntimeError("the loss is not finite, so the times would not be those of real training")
    shape = training.shape
    return {
        **windows.summary(shape.sentences * shape.target_length * cell.update_freq, 1),
        "parameters": sum(weight.numel() for weight in training.weights),
        "shape": list(shape),
        "attention_backend": training.backend,
        "compile": cell.compile_mode,
    }


class Training:
    def __init__(self, cell: Cell) -> None:
        self._cell, model, device = cell, cell.model, timing.device()
        self.shape = shape = shape_for(cell)
        self._dtype = dtype = _dtype_for(cell.precision)
        self.backend = _backend_for(model.shallow(), shape, dtype)
        self._encoder_layer, self._decoder_layer, self._loss = _functions(cell.compile_mode)
        torch.manual_seed(1)
        self._encoder = [_layer_weights(model, dtype, cross=False) for _ in range(model.encoder_layers)]
        self._decoder = [_layer_weights(model, dtype, cross=True) for _ in range(model.decoder_layers)]
        self._outer = {"table": _matrix(cell.vocabulary, model.width, dtype)}
        if model.pre_norm:
            self._outer |= _norm_weights("encoder", model, dtype) | _norm_weights("decoder", model, dtype)
        self.weights = [weight for part in (self._outer, *self._encoder, *self._decoder) for weight in part.values()]
        self._masters = self.weights if dtype == torch.float32 else [w.detach().float() for w in self.weights]
        if self._masters is not self.weights:
            for master in self._masters:
                master.grad = torch.empty_like(master)
        self._optimizer = torch.optim.AdamW(self._masters, 1e-5, (0.9, 0.98), fused=True, capturable=timing.on_gpu())
        self._source, self._previous, self._target = (
            torch.randint(cell.vocabulary, (shape.sentences, length), device=device)
            for length in (shape.source_length, shape.target_length, shape.target_length)
        )
        self._positions = torch.randn(max(shape[1:]), model.width, dtype=dtype, device=device).sin()
        self.loss = torch.zeros((), device=device)

    def update(self) -> None:
        gradients = self._gradients()
        for _ in range(self._cell.update_freq - 1):
            torch._foreach_add_(gradients, self._gradients())
        with torch.no_grad():
            if self._masters is self.weights:
                for weight, gradient in zip(self.weights, gradients, strict=True):
                    weight.grad = gradient
                self._optimizer.step()
                self._optimizer.zero_grad()
            else:
                torch._foreach_copy_([master.grad for master in self._masters], gradients)  # type: ignore[misc]
                self._optimizer.step()
                torch._foreach_copy_(self.weights, self._masters)

    def _gradients(self) -> list[torch.Tensor]:
        model = self._cell.model
        memory = self._embedded(self._source)
        for weights in self._encoder:
            memory = self._encoder_layer(weights, model, self.backend, memory)
        if model.pre_norm:
            memory = _norm(self._outer, "encoder", memory)
        x = self._embedded(self._previous)
        for weights in self._decoder:
            x = self._decoder_layer(weights, model, self.backend, x, memory)
        loss = self._loss(self._outer, model, x, self._target)
        self.loss.copy_(loss.detach())
        # Adam's update does not depend on the gradients' scale.
        return list(
            torch.autograd.grad(loss * _FP16_LOSS_SCALE if self._dtype == torch.float16 else loss, self.weights)
        )

    def _embedded(self, ids: torch.Tensor) -> torch.Tensor:
        model, words = self._cell.model, functional.embedding(ids, self._outer["table"])
        return functional.dropout(
            self._positions[: ids.shape[1]].add(words, alpha=math.sqrt(model.width)), model.dropout
        )


def _dtype_for(precision: str) -> torch.dtype:
    """bf16 stands in for fp16 where the card has it, because it needs no loss scaling."""
    if precision == "fp32":
        return torch.float32
    lacks_bf16 = timing.on_gpu() and torch.cuda.get_device_capability() < (8, 0)
    return torch.float16 if precision == "fp16" and lacks_bf16 else torch.bfloat16


@functools.cache
def _backend_for(model: Model, shape: Shape, dtype: torch.dtype) -> str:
    source, target = (
        torch.randn(shape.sentences, length, 3 * model.width, dtype=dtype, device=timing.device(), requires_grad=True)
        for length in shape[1:]
    )

    def three_attentions(backend: str) -> None:
        for queries, keys, causal in ((source, source, False), (target, target, True), (target, source, False)):
            operands = (queries.chunk(3, dim=2)[0], *keys.chunk(3, dim=2)[1:])
            out = attend(*operands, model.heads, model.inner_dropout, causal, backend)  # type: ignore[call-arg,arg-type]
            torch.autograd.grad(out, operands, out.detach())

    return fastest_backend(three_attentions)


@functools.cache
def _functions(compile_mode: str) -> list[Callable[..., torch.Tensor]]:
    functions: list[Callable[..., torch.Tensor]] = [_encoder_layer, _decoder_layer, _loss]
    if compile_mode != "off":
        functions = [timing.compiled(function) for function in functions]
    return [functools.partial(_for_any_batch, each) for each in functions] if compile_mode == "dynamic" else functions


def _for_any_batch(function: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    for tensor in filter(torch.is_tensor, args):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return function(*args)


def _encoder_layer(weights: Weights, model: Model, backend: str, x: torch.Tensor) -> torch.Tensor:
    return _feed_forward(weights, model, _self_attention(weights, model, backend, x, False))


def _decoder_layer(weights: Weights, model: Model, backend: str, x: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    x = _self_attention(weights, model, backend, x, True)
    q = _linear(weights, "q", _norm(weights, "cross", x) if model.pre_norm else x)
    k, v = _linear(weights, "kv", memory).chunk(2, dim=2)
    x = _join(weights, "cross", model, x, attend(q, k, v, model.heads, model.inner_dropout, False, backend))
    return _feed_forward(weights, model, x)


def _loss(weights: Weights, model: Model, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    logits = functional.linear((_norm(weights, "decoder", x) if model.pre_norm else x).flatten(0, 1), weights["table"])
    return functional.cross_entropy(logits.float(), target.flatten(), label_smoothing=SMOOTHING)


def _self_attention(weights: Weights, model: Model, backend: str, x: torch.Tensor, causal: bool) -> torch.Tensor:
    q, k, v = _linear(weights, "qkv", _norm(weights, "self", x) if model.pre_norm else x).chunk(3, dim=2)
    return _join(weights, "self", model, x, attend(q, k, v, model.heads, model.inner_dropout, causal, backend))


def _feed_forward(weights: Weights, model: Model, x: torch.Tensor) -> torch.Tensor:
    hidden = _linear(weights, "expand", _norm(weights, "feed", x) if model.pre_norm else x).relu()
    return _join(weights, "feed", model, x, functional.dropout(hidden, model.inner_dropout))


def _join(weights: Weights, name: str, model: Model, x: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
    x = x + functional.dropout(_linear(weights, name, branch), model.dropout)
    return x if model.pre_norm else _norm(weights, name, x)


def _linear(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return functional.linear(x, weights[name + ".weight"], weights[name + ".bias"])


def _norm(weights: Weights, name: str, x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], weights[name + ".gain"], weights[name + ".shift"])


def _layer_weights(model: Model, dtype: torch.dtype, cross: bool) -> Weights:
    width, hidden = model.width, model.hidden
    shapes = {"qkv": (3 * width, width), "self": (width, width), "expand": (hidden, width), "feed": (width, hidden)}
    weights = _norm_weights("self", model, dtype) | _norm_weights("feed", model, dtype)
    if cross:
        shapes |= {"q": (width, width), "kv": (2 * width, width), "cross": (width, width)}
        weights |= _norm_weights("cross", model, dtype)
    for name, (outputs, inputs) in shapes.items():
        weights |= {f"{name}.weight": _matrix(outputs, inputs, dtype), f"{name}.bias": _vector(outputs, 0.0, dtype)}
    return weights


def _norm_weights(name: str, model: Model, dtype: torch.dtype) -> Weights:
    return {f"{name}.gain": _vector(model.width, 1.0, dtype), f"{name}.shift": _vector(model.width, 0.0, dtype)}


def _matrix(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(rows, columns, dtype=dtype, device=timing.device()).normal_(0, columns**-0.5).requires_grad_()


def _vector(size: int, value: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((size,), value, dtype=dtype, device=timing.device(), requires_grad=True)
