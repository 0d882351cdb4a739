"""A small invocation of every op, forward and backward.

Run on a framework's backend, the samples check kernels against references. Run on `list_calls`' dry
backend, they enumerate the kernel variants that a model needs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lsaccel.cuda.kernel import Device
from lsaccel.ops.activation import activation_backward, activation_forward
from lsaccel.ops.adafactor import Factored, Options, Placed, Tables, adafactor_update, lay_out
from lsaccel.ops.adam import Moments, Settings, adam_coefficients, adam_update
from lsaccel.ops.adapters.samples import four_bit, low_rank
from lsaccel.ops.attention import Heads, RelativeBias, Spans, attention_backward, attention_forward
from lsaccel.ops.column_sum import add_column_sums
from lsaccel.ops.contract import NO_DROPOUT, Backend, Call, InOut, Out, Parameter, Tensor, wide
from lsaccel.ops.cross_entropy import (
    Smoothing,
    cross_entropy_backward,
    cross_entropy_forward,
    split_cross_entropy_backward,
    split_cross_entropy_forward,
)
from lsaccel.ops.decoding.samples import decoding
from lsaccel.ops.dropout import apply_dropout
from lsaccel.ops.embedding import embedding_forward
from lsaccel.ops.fp8.cast import FIRST_ARCH
from lsaccel.ops.fp8.samples import fp8_attention, fp8_casts
from lsaccel.ops.gate import apply_gate
from lsaccel.ops.gradient_norm import gradient_norm, square_sums
from lsaccel.ops.kl_divergence import kl_terms_backward, kl_terms_forward
from lsaccel.ops.layer_norm import Norm, layer_norm_backward, layer_norm_forward
from lsaccel.ops.linear_attention import (
    Columns,
    LinearHeads,
    Operands,
    linear_attention_backward,
    linear_attention_forward,
)
from lsaccel.ops.linear_attention.gated_norm import HeadNorm, gated_norm_backward, gated_norm_forward
from lsaccel.ops.linear_attention.step import Lineage, linear_attention_step
from lsaccel.ops.muon import Matrices, Place, muon_direction, muon_update
from lsaccel.ops.padded_rows import narrow_ids, padded_bounds, padded_positions
from lsaccel.ops.product.samples import products
from lsaccel.ops.sample_inputs import LENGTHS as _LENGTHS
from lsaccel.ops.sample_inputs import ROWS as _ROWS
from lsaccel.ops.sample_inputs import Inputs, Sizes
from lsaccel.ops.softmax import softmax_backward, softmax_forward
from lsaccel.ops.spans import self_spans
from lsaccel.ops.table_gradient import add_table_gradient

DTYPES = ("float32", "float16", "bfloat16")


Sample = Callable[[Backend, Inputs, Sizes], Sequence[Tensor]]


def _dropout(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    return [apply_dropout(backend, inputs.normal(_ROWS, 131), inputs.dropout())]


def _softmax(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    results = []
    for keys in (24, 61, 96, 128, 190, 250, 320, 512, 760, 1000, 1025):
        padding = inputs.tensor(np.arange(keys) >= [[keys], [keys // 2]], "uint8")
        y = softmax_forward(backend, inputs.normal(2, 5, keys), padding, causal=keys == 24)
        results += [y, softmax_backward(backend, inputs.normal(2, 5, keys), y)]
    return results


def _activation(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    results, width, dropout = [], sizes.feed_forward, inputs.dropout()
    for name in ("relu", "gelu"):
        bias = Parameter(inputs.normal(width))
        y, saved = activation_forward(backend, inputs.normal(_ROWS, width), bias, name, dropout)
        d_x = activation_backward(backend, inputs.normal(_ROWS, width), saved, bias, name, dropout)
        results += [y, d_x, bias.gradient]
    return results


def _bias_gradient(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    bias = Parameter(inputs.normal(sizes.width))
    add_column_sums(backend, inputs.normal(_ROWS, sizes.width), bias)
    return [bias.gradient]


def _layer_norm(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    x, residual, d_output, d_stream = (inputs.normal(_ROWS, sizes.width) for _ in range(4))
    gamma, beta, bias = (Parameter(inputs.normal(sizes.width)) for _ in range(3))
    norm, dropout = Norm(gamma, beta), inputs.dropout()
    output, total, statistics = layer_norm_forward(backend, x, norm, bias=bias, residual=residual, dropout=dropout)
    gradients = layer_norm_backward(
        backend, d_output, total, statistics, norm, bias=bias, d_stream=d_stream, dropout=dropout
    )
    return [output, total, *gradients, gamma.gradient, beta.gradient, bias.gradient]


def _embedding(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    ids, table, dropout = inputs.indices(20), Parameter(inputs.normal(20, sizes.width)), inputs.dropout()
    y = embedding_forward(backend, ids, table.value, 2.0, inputs.indices(9), inputs.normal(9, sizes.width), dropout)
    add_table_gradient(backend, inputs.normal(_ROWS, sizes.width), ids, table, 2.0, 1, dropout)
    return [y, table.gradient]


def _cross_entropy(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    results = []
    for vocabulary in (1000, 1001):
        logits, targets = inputs.normal(_ROWS, vocabulary), inputs.indices(vocabulary)
        smoothing, d_loss = Smoothing.over_others(0.1, vocabulary), inputs.normal(_ROWS, dtype=wide(inputs.dtype))
        losses = cross_entropy_forward(backend, logits, targets, smoothing, 1)
        results += [losses, cross_entropy_backward(backend, d_loss, logits, targets, losses, smoothing, 1)]
    split = inputs.normal(_ROWS, 960), inputs.normal(_ROWS, 41)
    losses = split_cross_entropy_forward(backend, *split, targets, smoothing, 1)
    d_loss = inputs.normal(dtype=wide(inputs.dtype))
    return [*results, losses, *split_cross_entropy_backward(backend, d_loss, *split, targets, losses, smoothing, 1)]


def _kl_divergence(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    results: list[Tensor] = []
    log_q, d_rows = inputs.normal(_ROWS, 131, dtype="float32"), inputs.normal(_ROWS, dtype="float32")
    target = inputs.tensor(np.linspace(0.01, 1, _ROWS * 131).reshape(_ROWS, 131), "float32")
    for log_target in (False, True):
        results.append(kl_terms_forward(backend, log_q, target, log_target))
        results += kl_terms_backward(backend, d_rows, log_q, target, log_target)
    return results


def _attention(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    heads, dropout = Heads(2, sizes.width // sizes.heads), inputs.dropout()
    rows, ends = np.arange(_ROWS), np.repeat(np.cumsum(_LENGTHS), _LENGTHS)
    begins = ends - np.repeat(_LENGTHS, _LENGTHS)
    earlier, later, all_rows = (
        inputs.tensor(np.stack(span, axis=1), "int32") for span in ((begins, rows + 1), (rows, ends), (begins, ends))
    )
    q, kv, packed = (inputs.normal(_ROWS, parts * heads.width) for parts in (1, 2, 3))
    results = [attention_forward(backend, q, kv, Spans(earlier, None, decoding=True), heads)[0]]
    for queries, keys, spans, mask in (
        (packed, None, Spans(earlier, later), dropout),
        (q, kv, Spans(all_rows, all_rows), dropout),
        (packed, None, Spans(earlier, later, long=True), dropout),
        (q, kv, Spans(all_rows, all_rows, long=True), NO_DROPOUT),
    ):
        out, log_sum_exp = attention_forward(backend, queries, keys, spans, heads, mask)
        d_out = inputs.normal(_ROWS, heads.width)
        gradients = attention_backward(backend, d_out, queries, keys, out, log_sum_exp, spans, heads, mask)
        results += [out, *(gradient for gradient in gradients if gradient is not None)]
    return results


def _t5(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    """RMSNorm, the gated activation and attention with a relative position bias."""
    heads, dropout = Heads(2, sizes.width // sizes.heads, scale=0.1), inputs.dropout()
    norm = Norm(Parameter(inputs.normal(sizes.width)), None, rms=True)
    normed, total, statistics = layer_norm_forward(backend, inputs.normal(_ROWS, sizes.width), norm)
    d_total, _ = layer_norm_backward(backend, inputs.normal(_ROWS, sizes.width), total, statistics, norm)
    options = (None, "gelu_tanh", dropout, True)
    hidden, saved = activation_forward(backend, inputs.normal(_ROWS, 2 * sizes.feed_forward), *options)
    d_expanded = activation_backward(backend, inputs.normal(_ROWS, sizes.feed_forward), saved, *options)
    all_rows = inputs.tensor([[0, _ROWS]] * _ROWS, "int32")
    spans, qkv = Spans(all_rows, all_rows), inputs.normal(_ROWS, 3 * heads.width)
    bias = RelativeBias(Parameter(inputs.normal(32, heads.count)), bidirectional=True)
    out, log_sum_exp = attention_forward(backend, qkv, None, spans, heads, dropout, position_bias=bias)
    d_out = inputs.normal(_ROWS, heads.width)
    d_qkv, _ = attention_backward(
        backend, d_out, qkv, None, out, log_sum_exp, spans, heads, dropout, position_bias=bias
    )
    return [normed, d_total, hidden, d_expanded, out, d_qkv, bias.table.gradient]


def _linear_attention(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    heads = LinearHeads(1, max(1, sizes.width // 8), max(1, sizes.width // 4))  # one of the layer's usual four
    q, k, v, gate = (Columns(inputs.normal(_ROWS, size)) for size in (heads.key_size,) * 2 + (heads.value_size,) * 2)
    spans = inputs.tensor([[0, _ROWS]] * _ROWS, "int32")
    operands = Operands(q, k, v, inputs.normal(_ROWS, heads.key_size), heads, spans, gate_scale=1 / 16)
    norm = HeadNorm(Parameter(inputs.normal(heads.value_size)), 1e-5)
    out, chunks = linear_attention_forward(backend, operands)
    d_out, d_gate = gated_norm_backward(backend, inputs.normal(_ROWS, heads.value_size), out, gate, norm)
    gradients, d_gates = linear_attention_backward(backend, d_out, operands, chunks)
    q, k, v = (Columns(inputs.normal(2, size)) for size in (heads.key_size, heads.key_size, heads.value_size))
    lineage = Lineage(*(inputs.tensor(values, "int32") for values in ([1], [1, 0], [2, 3])))
    token = Operands(q, k, v, inputs.normal(2, heads.key_size), heads, None, gate_scale=1 / 16)
    stepped = linear_attention_step(backend, token, inputs.normal(2, 2, *heads, dtype=wide(inputs.dtype)), lineage)
    return [gated_norm_forward(backend, out, gate, norm), d_gate, *gradients, d_gates, norm.weight.gradient, stepped]


def _padded_rows(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    batch, length = len(_LENGTHS), max(_LENGTHS)
    bounds = padded_bounds(backend, inputs.tensor(_LENGTHS, "int64"), batch, length)
    ids = narrow_ids(backend, inputs.tensor(np.arange(_ROWS), "int64"))
    return [ids, padded_positions(backend, batch, length), bounds]


def _spans(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    end = np.cumsum(_LENGTHS)
    bounds = inputs.tensor(np.stack([end - _LENGTHS, end] * 2, axis=1), "int32")
    return list(self_spans(backend, bounds, _ROWS, causal=True)[:2])


def _gate(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    gates, x = inputs.tensor([0, 1], "int32"), inputs.normal(_ROWS, 131)
    return [apply_gate(backend, gates, index, x, inputs.normal(_ROWS, 131)) for index in range(2)]


def _adam(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    count, state_dtype = 10_001, wide(inputs.dtype)
    gradients = inputs.normal(count)
    norm = gradient_norm(backend, square_sums(backend, gradients))
    settings = inputs.tensor([Settings(0.5, 0.9, 0.98, 1e-8, weight_decay=0.1, max_norm=10.0)], "float64")
    coefficients, _ = adam_coefficients(backend, settings, inputs.tensor([3], "int64"), norm=norm)
    results = [norm]
    for follow_copy in (False, True):
        weights, first = (inputs.normal(count, dtype=state_dtype) for _ in range(2))
        moments = Moments(weights, first, inputs.tensor(np.linspace(0.5, 2, count), state_dtype))
        copy = None if inputs.dtype == state_dtype else inputs.normal(count)
        moments, copy = adam_update(backend, coefficients, gradients, moments, copy, follow_copy=follow_copy)
        results += [tensor for tensor in (*moments, copy) if tensor is not None]
    return results


def _adafactor(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    size, state_dtype = 130 * 264 + 9, wide(inputs.dtype)
    tables, bounds = lay_out([Placed((130, 264), 0, 0, 0), Placed((9,), 0, size - 9, size - 9)])
    settings = inputs.tensor([Settings(0.5, 0.5, 0.0, weight_decay=0.1)], "float64")
    coefficients, steps = adam_coefficients(backend, settings, inputs.tensor([3, 3], "int64"))
    tables = Tables(*(inputs.tensor(table, table.dtype.name) for table in tables))
    moments = inputs.tensor(np.linspace(0.5, 2, bounds[-1]), state_dtype)
    state = Factored(inputs.normal(size), moments, *(inputs.normal(count, dtype=state_dtype) for count in (2, size)))
    options = Options(relative_step=False)
    return list(adafactor_update(backend, coefficients, settings, steps, tables, inputs.normal(size), state, options))


def _muon(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    size, state_dtype = 5000, wide(inputs.dtype)
    settings = inputs.tensor([Settings(0.5, 0.95, 0.0, weight_decay=0.1)], "float64")
    coefficients, _ = adam_coefficients(backend, settings, inputs.tensor([3], "int64"))
    places = inputs.tensor([Place(0, 0, size, 0), Place(0, 0, 0, size)], "int64")
    shared = backend, coefficients, settings, Matrices(places, size, aligned=True)
    momenta, weights = (inputs.normal(2 * size, dtype=state_dtype) for _ in range(2))
    momenta, _ = muon_direction(
        *shared, inputs.normal(2 * size), momenta, True, inputs.normal(2, size, dtype="float16")
    )
    copy = None if inputs.dtype == state_dtype else inputs.normal(2 * size)
    return [momenta, *muon_update(*shared, inputs.normal(2, size, dtype="float16"), 2.0, weights, copy)]


SAMPLES: dict[str, Sample] = {
    "embedding": _embedding,
    "layer norm": _layer_norm,
    "activation": _activation,
    "bias gradient": _bias_gradient,
    "attention": _attention,
    "T5 layers": _t5,
    "LoRA": low_rank,
    "4-bit weights": four_bit,
    "decoding": decoding,
    "linear attention": _linear_attention,
    "padded rows": _padded_rows,
    "spans": _spans,
    "LayerDrop gate": _gate,
    "cross-entropy": _cross_entropy,
    "KL divergence": _kl_divergence,
    "dropout": _dropout,
    "softmax": _softmax,
    "Adam": _adam,
    "Adafactor": _adafactor,
    "Muon": _muon,
}


def samples_for(device: Device) -> dict[str, Sample]:
    in_fp8 = {"FP8 casts": fp8_casts, "FP8 attention": fp8_attention}
    return (
        SAMPLES | (in_fp8 if device.arch >= FIRST_ARCH else {}) | ({"products": products} if device.tensor_maps else {})
    )


def list_calls(device: Device, dtype: str, sizes: Sizes) -> list[Call]:
    """The launches that the samples would make on `device`. It needs no GPU and no framework."""
    backend: Any = _DryBackend(device)
    for sample in samples_for(device).values():
        sample(backend, Inputs(lambda array, dtype: _Outline(array.shape, dtype), dtype), sizes)
    return backend.calls


class _Outline(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class _DryBackend:
    """Follows shapes and types, and computes nothing."""

    minimum = staticmethod(min)

    def __init__(self, device: Device) -> None:
        self.device = device
        self.calls: list[Call] = []

    def run(self, call: Call) -> list[_Outline]:
        self.calls.append(call)
        written = [arg for arg in call.args if isinstance(arg, Out | InOut)]
        return [arg.tensor if isinstance(arg, InOut) else _Outline(arg.shape, arg.dtype) for arg in written]

    def aside(self, *tensors: _Outline) -> contextlib.nullcontext:
        return contextlib.nullcontext()

    def shape(self, tensor: _Outline) -> tuple[int, ...]:
        return tensor.shape

    def dtype(self, tensor: _Outline) -> str:
        return tensor.dtype
