"""Each kernel that writes FP8, except the products, for the catalogue."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from lsaccel.ops.attention import Heads, Spans, attention_backward, attention_forward, run_launch
from lsaccel.ops.contract import Backend, Parameter, Tensor, ceil_div
from lsaccel.ops.cross_entropy import Smoothing, cross_entropy_forward
from lsaccel.ops.fp8.activation import cast_activation, cast_activation_gradient
from lsaccel.ops.fp8.attention import backward_in_fp8, forward_in_fp8, writes_fp8
from lsaccel.ops.fp8.cast import MULTIPLE, cast_gradient, cast_input, pitch_for
from lsaccel.ops.fp8.cross_entropy import cast_loss_gradient
from lsaccel.ops.fp8.gated_activation import cast_gated, cast_gated_gradient
from lsaccel.ops.fp8.kv_gradient import NOTES_PITCH, KvGradient, settle_kv_gradient
from lsaccel.ops.fp8.layer_norm import dropped_source, normed_source
from lsaccel.ops.layer_norm import Deferred, Norm, layer_norm_forward
from lsaccel.ops.sample_inputs import Inputs, Sizes

_ROWS = 75


def fp8_casts(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    width, dtype = ceil_div(sizes.width, MULTIPLE) * MULTIPLE, _in_16_bits(inputs)
    targets, smoothing = inputs.indices(width), Smoothing.over_others(0.1, width)
    x, weight = (inputs.normal(rows, width, dtype=dtype) for rows in (backend.shape(targets)[0], width))
    options = (Parameter(inputs.normal(width, dtype=dtype)), "relu", inputs.dropout(), weight)
    hidden, passed = cast_activation(backend, x, *options)
    losses = cross_entropy_forward(backend, x, targets, smoothing, 1)
    statistics = inputs.normal(backend.shape(x)[0], 2, dtype="float32")
    normed = normed_source(backend, Deferred(x, statistics, Norm(None, options[0])))
    branch, total = (inputs.normal(*backend.shape(x)) for _ in range(2))
    joined = layer_norm_forward(backend, branch, None, residual=Deferred(total, statistics, Norm(None, None))).output
    halves, gate = inputs.normal(backend.shape(x)[0], 2 * width, dtype=dtype), (None, "gelu_tanh", options[2])
    casts = (
        *(cast_input(backend, x, weight), cast_gradient(backend, x, weight)),
        *(cast_input(backend, normed, weight), cast_gradient(backend, dropped_source(backend, x, options[2]), weight)),
        *(hidden, cast_activation_gradient(backend, x, passed, *options)),
        cast_gated(backend, halves, *gate, weight)[0],
        cast_gated_gradient(backend, x, halves, *gate, inputs.normal(2 * width, width, dtype=dtype)),
        cast_loss_gradient(backend, inputs.normal(dtype="float32"), x, targets, losses, smoothing, 1, weight),
    )
    return [joined, *(tensor for factors in casts for scaled in factors for tensor in scaled)]


def _in_16_bits(inputs: Inputs) -> str:
    return "bfloat16" if inputs.dtype == "bfloat16" else "float16"


def fp8_attention(backend: Backend, inputs: Inputs, sizes: Sizes) -> list[Tensor]:
    """Only results in 16 bits can be compared with the references', which may round to the next byte."""
    heads = Heads(2, sizes.width // sizes.heads)
    all_rows = inputs.tensor(np.tile([0, _ROWS], (_ROWS, 1)), "int32")
    results = []
    in_fp8 = writes_fp8(backend, inputs.dtype, heads)
    forward, backward = (forward_in_fp8, backward_in_fp8) if in_fp8 else (run_launch, run_launch)
    d_out, q, kv, packed = (inputs.normal(_ROWS, parts * heads.width) for parts in (1, 1, 2, 3))
    for (queries, keys), long in itertools.product(((packed, None), (q, kv)), (False, True)):
        spans, bias = Spans(all_rows, all_rows, long=long), Parameter(inputs.normal(backend.shape(queries)[1]))
        out, log_sum_exp, *_ = attention_forward(backend, queries, keys, spans, heads, run=forward)
        attention_backward(backend, d_out, queries, keys, out, log_sum_exp, spans, heads, q_bias=bias, run=backward)
        results += [out, bias.gradient]
    shapes = (_ROWS, 2 * heads.width), (2 * heads.width, pitch_for(_ROWS))
    by_rows, by_columns = (inputs.tensor(np.zeros(shape), "uint8") for shape in shapes)
    gradient = KvGradient(by_rows, by_columns, inputs.normal(1, NOTES_PITCH, dtype="float32"))
    run = functools.partial(backward_in_fp8, casts_d_q=False, kv=gradient) if in_fp8 else backward
    d_q, _ = attention_backward(backend, d_out, q, kv, out, log_sum_exp, Spans(all_rows, all_rows), heads, run=run)
    if in_fp8:
        settle_kv_gradient(backend, gradient)
    return [*results, d_q]
