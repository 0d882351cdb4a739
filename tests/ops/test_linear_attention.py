"""Linear attention's kernels and references, against the recurrence in float64."""

import pytest
import torch
from torch.nn import functional

from lsaccel.cuda.kernel import Device
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.ops.contract import Parameter
from lsaccel.ops.linear_attention import (
    Columns,
    Gradients,
    LinearHeads,
    Operands,
    linear_attention_backward,
    linear_attention_forward,
)
from lsaccel.ops.linear_attention.gated_norm import HeadNorm, gated_norm_backward, gated_norm_forward
from lsaccel.ops.linear_attention.step import Lineage, linear_attention_step
from tests.support.backends import (
    FLOAT_DTYPES,
    TOLERANCES,
    EmulatedBackend,
    PoisonedCudaBackend,
    assert_close,
    compare_with_reference,
    map_tensors,
    to_backend,
)
from tests.support.linear_attention import recurrence

HEADS = LinearHeads(1, 32, 64)
RAGGED = "5 -3 1 150 -2 31 -70 64"
DECAYS = {
    "none": lambda x: 0 * x,
    "mild": lambda x: functional.logsigmoid(x) / 16,
    "strong": lambda x: functional.logsigmoid(x) * 3,
    "underflowing in some columns": lambda x: -x.abs() * torch.logspace(-3, 3, x.shape[1]),
    "total at some rows": lambda x: torch.where(x[:, :1] > 1.3, -torch.inf, -x.abs() / 50),
}


def make_case(layout=RAGGED, heads=HEADS, dtype=torch.float16, decay="mild", **options):
    """`layout` lists sentences' lengths, and with a minus, stretches of padding that hold NaN."""
    spans, sentences = [], []
    for length in map(int, layout.split()):
        span = (len(spans), len(spans) + max(length, 0))
        sentences += [slice(*span)] * (length > 0)
        spans += [span] * abs(length)
    spans = torch.tensor(spans, dtype=torch.int32).view(-1, 2)
    generator = torch.Generator().manual_seed(0)
    widths = (heads.key_width, heads.key_width, heads.value_width, heads.key_width, heads.value_width)
    tensors = [torch.randn(len(spans), width, generator=generator) for width in widths]
    tensors[3] = tensors[3] * 4 if options.get("gate_scale") else DECAYS[decay](tensors[3])
    q, k, v, gates, d_out = (x.masked_fill(spans[:, :1] == spans[:, 1:], torch.nan).to(dtype) for x in tensors)
    return Operands(Columns(q), Columns(k), Columns(v), gates, heads, spans, **options), d_out, sentences


def run(backend, operands, d_out):
    operands, d_out = to_backend(backend, (operands, d_out))
    out, chunks = linear_attention_forward(backend, operands)
    gradients, d_gates = linear_attention_backward(backend, d_out, operands, chunks)
    return [out, *gradients, d_gates]


def by_recurrence(operands, d_out, sentences):
    leaves = [x.double().nan_to_num(0, neginf=-1e4) for x in (*(each.matrix for each in operands[:3]), operands.gates)]
    q, k, v, gates = (leaf.requires_grad_().unflatten(1, (operands.heads.count, -1)) for leaf in leaves)
    log_decay = operands.gate_scale * functional.logsigmoid(gates) if operands.gate_scale else gates
    out = torch.zeros_like(v)
    for rows in sentences:
        out[rows] = recurrence(q[rows], k[rows], v[rows], log_decay[rows], operands.reverse)
    return [out.flatten(1), *torch.autograd.grad(out.flatten(1), leaves, d_out.double().nan_to_num(0))]


def check(backend, case):
    results = run(backend, *case[:2])
    assert_close(results, by_recurrence(*case))
    padding = case[0].spans[:, 0] == case[0].spans[:, 1]
    assert not any(result.cpu()[padding].any() for result in results)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("decay", DECAYS)
def test_the_reference_is_the_recurrence(decay, reverse):
    check(ReferenceBackend(), make_case(RAGGED, LinearHeads(2, 5, 35), torch.float64, decay, reverse=reverse))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("decay", DECAYS)
def test_decays_from_none_to_underflow(kernel_backend, decay, dtype):
    check(kernel_backend, make_case("9 -2 130", dtype=dtype, decay=decay))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("layout", [RAGGED, "1 -70 2", "64 128 1", "-130 3"])
def test_ragged_sentences_with_nan_between_them(kernel_backend, layout, reverse):
    check(kernel_backend, make_case(layout, reverse=reverse))


@pytest.mark.parametrize("heads", [LinearHeads(2, 72, 136), LinearHeads(3, 5, 11)], ids=str)
def test_heads_of_several_tiles_and_odd_ones(kernel_backend, heads):
    check(kernel_backend, make_case("3 131", heads))


def test_gates_given_as_logits(kernel_backend):
    check(kernel_backend, make_case("70 9", gate_scale=1 / 16))
    check(ReferenceBackend(), make_case("70 9", dtype=torch.float64, gate_scale=1 / 16))


def test_a_state_lasts_through_many_chunks(kernel_backend):
    check(kernel_backend, make_case("2200 3", decay="none"))


@pytest.mark.parametrize(("arch", "kibibytes"), [(75, 64), (86, 99)])
def test_other_cards(arch, kibibytes):
    check(EmulatedBackend(Device(arch, 2, kibibytes * 1024), both_orders=False), make_case("30 68", decay="strong"))


def test_both_directions_add_up_in_one_matrix(kernel_backend):
    def both_ways(backend, operands, d_out):
        matrix = torch.cat([d_out, *(columns.matrix for columns in operands[:3])], dim=1)
        forward = operands._replace(q=Columns(matrix, 64), k=Columns(matrix, 96), v=Columns(matrix, 128))
        reverse, total = forward._replace(reverse=True), torch.ones_like(matrix)
        out, first = linear_attention_forward(backend, forward)
        out, second = linear_attention_forward(backend, reverse, add_to=out)
        linear_attention_backward(backend, d_out, forward, first, Gradients(total, total, total))
        linear_attention_backward(backend, d_out, reverse, second, Gradients(total, total, total), add=True)
        return [out, total]

    operands, d_out, sentences = make_case("70 -2 9")
    one, other = (by_recurrence(operands._replace(reverse=way), d_out, sentences) for way in (False, True))
    out, *gradients, _ = (a + b for a, b in zip(one, other, strict=True))
    for backend in (kernel_backend, ReferenceBackend()):
        results = both_ways(backend, *to_backend(backend, (operands, d_out)))
        assert_close(results, [out, torch.cat([torch.ones_like(out), *gradients], dim=1)])


def test_nothing_is_compiled_for_a_length():
    def kernels(layout):
        backend = EmulatedBackend(both_orders=False)
        run(backend, *make_case(layout)[:2])
        return backend.launched

    assert kernels("1") == kernels("3 -9 200")


def test_no_rows(kernel_backend):
    assert [len(result) for result in run(kernel_backend, *make_case("")[:2])] == [0] * 5


def test_an_overflowed_gradient_stays_visible(kernel_backend):
    operands, d_out, _ = make_case("70")
    d_out[66, 5] = torch.inf
    assert not any(gradient.isfinite().all() for gradient in run(kernel_backend, operands, d_out)[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("decay", ["none", "mild", "strong"])
def test_full_size_heads_repeat_bit_for_bit(decay, dtype):
    backend, case = PoisonedCudaBackend(), make_case("301 -7 2049 33 1025", LinearHeads(2, 128, 256), dtype, decay)
    first, second = (run(backend, *case[:2]) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_close(first, by_recurrence(*to_backend(backend, case)))


@pytest.mark.parametrize("heads", [LinearHeads(2, 72, 136), LinearHeads(1, 5, 11)], ids=str)
def test_steps_follow_their_parents_past_padding_and_filler(kernel_backend, heads):
    """Row 0 takes tokens 0, 3 and 7, and row 1 takes 1 and 6, with padding for token 4. They swap at the last step."""
    operands, _, _ = make_case("9", heads, gate_scale=1 / 16)
    q, k, v, gates = (
        x.double().unflatten(1, (heads.count, -1)) for x in (*(c.matrix for c in operands[:3]), operands.gates)
    )
    expected = torch.zeros_like(v)
    for tokens in ([0, 3, 7], [1, 6]):
        expected[tokens] = recurrence(q[tokens], k[tokens], v[tokens], functional.logsigmoid(gates[tokens]) / 16)
    steps = [([0, 1, -1], [0, 1, -1]), ([0, 1, -1], [2, -1, -1]), ([1, 0, -1], [3, 4, -1])]
    for backend in (kernel_backend, ReferenceBackend()):
        states, outputs = to_backend(backend, torch.full((2, 4, *heads), torch.nan)), []
        for index, rows in enumerate(steps):
            own = map_tensors(lambda tensor, start=3 * index: tensor[start : start + 3], operands)
            lineage = Lineage(*(torch.tensor(values, dtype=torch.int32) for values in ([index], *rows)))
            outputs.append(
                linear_attention_step(backend, to_backend(backend, own), states, to_backend(backend, lineage))
            )
        assert_close(torch.cat(outputs), expected.flatten(1))


def gated_norm(backend, x, matrix, weight, d_y):
    norm, gate = HeadNorm(Parameter(weight), 1e-5), Columns(matrix, 8)
    d_x, d_matrix = gated_norm_backward(backend, d_y, x, gate, norm)
    return [gated_norm_forward(backend, x, gate, norm), d_x, d_matrix[:, 8:], norm.weight.gradient]


@pytest.mark.parametrize(("size", "dtype"), [(64, torch.float32), (264, torch.bfloat16), (11, torch.float16)], ids=str)
def test_gated_norm(kernel_backend, size, dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(shape).to(dtype) for shape in ((37, 3 * size), (37, 3 * size + 8), (size,), (37, 3 * size))]
    compare_with_reference(kernel_backend, gated_norm, *tensors)

    x, matrix, weight, d_y = (tensor.double().requires_grad_() for tensor in tensors)
    y = functional.rms_norm(x.view(37, 3, size), (size,), weight, 1e-5).flatten(1) * functional.silu(matrix[:, 8:])
    d_x, d_matrix, d_weight = torch.autograd.grad(y, (x, matrix, weight), d_y)
    results = gated_norm(ReferenceBackend(), *(tensor.detach() for tensor in (x, matrix, weight, d_y)))
    assert_close(results, [y, d_x, d_matrix[:, 8:], d_weight], TOLERANCES[torch.float64])
