"""Spans, inputs and the comparison for the attention tests."""

from typing import NamedTuple

import torch

from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.attention import Heads, RelativeBias, Spans, attention_backward, attention_forward
from lsaccel.ops.contract import Dropout, Parameter
from lsaccel.ops.counter import CLEAR_COUNTER
from tests.support.backends import TOLERANCES, assert_close, to_backend

TENSOR_CORES = {"attention/forward.cu", "attention/backward.cu"}
GENERAL = {"attention/general.cu"}
LONG = {"attention/long_forward.cu", "attention/long_backward.cu", "attention/query_facts.cu"}
HOPPER = {
    "attention/hopper/forward.cu",
    "attention/hopper/backward.cu",
    "common/counter.cu",
    "attention/query_facts.cu",
}


def sentence_spans(query_lengths, key_lengths=None, causal=False, gap=0, filler=0):
    """Sentences, each after `gap` rows of padding, then `filler` unused rows (twice as many for separate keys)."""
    of_queries, of_keys = [], []
    for queries, keys in zip(query_lengths, key_lengths or query_lengths, strict=True):
        of_queries += [(7, 7)] * gap
        of_keys += [(0, 0)] * gap
        query, key = len(of_queries), len(of_keys)
        of_queries += [(key, key + (i + 1 if causal else keys)) for i in range(queries)]
        of_keys += [(query + i * causal, query + queries) for i in range(keys)]
    of_queries += [(0, 0)] * filler
    of_keys += [(1 << 30, 1 << 30)] * (filler if key_lengths is None else 2 * filler)
    return Spans(*(torch.tensor(rows, dtype=torch.int32).view(-1, 2) for rows in (of_queries, of_keys)))


def random_rows(spans, width, dtype, generator):
    """A row for each span: random, or NaN where the span is empty."""
    rows = torch.randn(len(spans), width, generator=generator).to(dtype)
    rows[spans[:, 0] == spans[:, 1]] = float("nan")
    return rows


class Case(NamedTuple):
    d_out: torch.Tensor
    q: torch.Tensor
    kv: torch.Tensor | None
    spans: Spans
    heads: Heads
    dropout: Dropout
    kv_start: int
    d_kv: torch.Tensor | None
    q_bias: Parameter
    position_bias: RelativeBias | None = None


def make_case(spans, heads, dtype, packed=True, rate=0.1, kv_start=0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    q = random_rows(spans.keys, heads.width * (3 if packed else 1), dtype, generator)
    kv = None if packed else random_rows(spans.queries, 2 * (heads.width + kv_start), dtype, generator)
    d_kv = torch.randn(kv.shape, generator=generator).to(dtype) if kv_start else None
    d_out = random_rows(spans.keys, heads.width, dtype, generator)
    dropout = Dropout(rate, torch.tensor([seed - 0x1234_5678_9ABC_DEF0]), 3)
    return Case(d_out, q, kv, spans, heads, dropout, kv_start, d_kv, Parameter(torch.zeros(q.shape[1], dtype=dtype)))


def with_position_bias(case, bidirectional, buckets=32, max_distance=128):
    table = torch.randn(buckets, case.heads.count, generator=torch.Generator().manual_seed(1)).to(case.q.dtype)
    return case._replace(position_bias=RelativeBias(Parameter(table), bidirectional, max_distance))


def forward_and_backward(backend, case):
    """Returns out, log_sum_exp, dQ, dK and dV."""
    inputs, options = (case.q, case.kv), (case.spans, case.heads, case.dropout, case.kv_start)
    out, log_sum_exp = attention_forward(backend, *inputs, *options, case.position_bias)
    d_q, d_kv = attention_backward(
        backend, case.d_out, *inputs, out, log_sum_exp, *options, case.d_kv, case.q_bias, case.position_bias
    )
    width = case.heads.width
    d_keys = d_q[:, width:] if d_kv is None else d_kv[:, case.kv_start :]
    return out, log_sum_exp, d_q[:, :width], d_keys[:, :width], d_keys[:, width : 2 * width]


def files_for(backend, case):
    if case.q.dtype == torch.float32 or backend.device.arch < (75 if case.q.dtype == torch.float16 else 80):
        return GENERAL
    if not case.spans.long and backend.device.arch < 80 and case.heads.size > 64:
        return LONG - {"attention/long_forward.cu"} | {"attention/forward.cu"}
    if not case.spans.long:
        return TENSOR_CORES
    return HOPPER if (backend.device.arch, case.heads.size) == (90, 64) else LONG


def check(backend, case, files=None):
    """Compares the kernels with the reference, and asserts which ran."""
    backend.launched.clear()
    own = to_backend(backend, case)
    results = [tensor.cpu() for tensor in forward_and_backward(backend, own)]
    ran = {kernel.file for kernel in backend.launched if "attention" in kernel.file or kernel == CLEAR_COUNTER}
    assert ran == (files or files_for(backend, case))

    out, log_sum_exp, *gradients = results
    reference = to_backend(ReferenceBackend(), case)
    wanted_out, wanted_log_sum_exp, *wanted = forward_and_backward(ReferenceBackend(), reference)
    assert_close(out, wanted_out)
    assert_close(log_sum_exp, wanted_log_sum_exp)
    # A query with one key has gradients that cancel to zero, so dQ and dK can be judged alone only without those.
    assert_close(*(torch.cat(parts) for parts in (gradients, wanted)))
    if (case.spans.keys.diff() > 1).float().mean() > 0.5:
        assert_close(gradients, wanted, 2 * TOLERANCES[case.q.dtype])
    d_q = torch.cat(gradients, dim=1) if case.kv is None else gradients[0]
    assert_close(own.q_bias.gradient, d_q.double().sum(0))
    if case.position_bias is not None:
        tables = (each.position_bias.table.gradient for each in (own, reference))
        assert_close(*tables, 2 * TOLERANCES[case.q.dtype])

    for tensor, spans in zip((out, *gradients), [case.spans.keys] * 2 + [case.spans.queries] * 2, strict=True):
        assert not tensor[spans[:, 0] == spans[:, 1]].any()
    if case.d_kv is not None:
        others = [*range(case.kv_start), *range(-case.kv_start, 0)]
        assert torch.equal(own.d_kv.cpu()[:, others], case.d_kv[:, others])
    return results
