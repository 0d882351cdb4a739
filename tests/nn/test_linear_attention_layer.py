"""`gated_linear_attention` and `GatedLinearAttention`, against the recurrence in float64."""

import copy
import pickle

import pytest
import torch
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

from lsaccel import nn
from lsaccel.nn.functional import gated_linear_attention
from tests.support.backends import assert_close
from tests.support.linear_attention import plain_layer, recurrence

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WIDTH, HEADS, LENGTH = 32, 2, 70


def make_padding(device):
    """None, on the right, on the left, between tokens, and everywhere."""
    position = torch.arange(LENGTH, device=device)
    return torch.stack([position < 0, position >= 33, position < 69, position % 3 == 1, position >= 0])


def make_layer(device="cpu", **options):
    torch.manual_seed(0)
    layer = nn.GatedLinearAttention(WIDTH, HEADS, device=device, **options)
    torch.nn.init.normal_(layer.g_norm_swish_gate.weight)
    return layer


def with_gradients(output, leaves):
    weights = torch.linspace(-1, 1, output.numel(), device=output.device).sin().view(output.shape)
    return [output, *torch.autograd.grad((output * weights).sum(), leaves)]


def by_sentence(function, padding, *tensors):
    results = torch.zeros_like(tensors[-1])
    for index, real in enumerate(~padding):
        if real.any():
            results[index, real] = function(*(tensor[index, real] for tensor in tensors))
    return results


def expected_of(layer, x, padding):
    weights = {name: weight.detach().double().requires_grad_() for name, weight in layer.named_parameters()}
    x = x.detach().double().nan_to_num().requires_grad_()
    return with_gradients(by_sentence(lambda one: plain_layer(weights, one, HEADS), padding, x), [x, *weights.values()])


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_the_function_on_strided_inputs_with_nan_in_their_padding(device, both_ways):
    torch.manual_seed(0)
    padding = make_padding(device)
    q, k, g, r, v = (torch.randn(5, HEADS, LENGTH, size, device=device).transpose(1, 2) for size in (8, 8, 8, 8, 24))
    tensors = [q, k, functional.logsigmoid(g), *[functional.logsigmoid(r) / 8] * both_ways, v]
    q, k, g, *reverse, v = leaves = [
        x.masked_fill(padding[..., None, None], torch.nan).requires_grad_() for x in tensors
    ]
    output = gated_linear_attention(q, k, v, g, key_padding_mask=padding, reverse_log_decay=next(iter(reverse), None))

    def scans(q, k, *decays_and_values):
        *decays, v = decays_and_values
        return sum(recurrence(q, k, v, g, reverse=index > 0) for index, g in enumerate(decays))

    exact = [tensor.double().requires_grad_() for tensor in tensors]
    assert_close(with_gradients(output, leaves), with_gradients(by_sentence(scans, padding, *exact), exact))


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 301, 1025, 2049])
@pytest.mark.parametrize("device", DEVICES)
def test_no_length_is_special(device, length):
    torch.manual_seed(0)
    q, k, v, g = leaves = [torch.randn(1, length, 1, 8, device=device).requires_grad_() for _ in range(4)]
    results = with_gradients(gated_linear_attention(q, k, v, -g.abs() / 20), leaves)
    assert {result.shape for result in results} == {q.shape}
    if length:
        q, k, v, g = exact = [leaf.detach().double().requires_grad_() for leaf in leaves]
        assert_close(results, with_gradients(recurrence(q[0], k[0], v[0], -g[0].abs() / 20)[None], exact))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("device", DEVICES)
def test_the_layer_with_nan_in_its_padding(device, bidirectional, hooked):
    layer, padding, calls = make_layer(device, bidirectional=bidirectional), make_padding(device), []
    if hooked:
        layer.gk_proj[1].register_forward_hook(lambda *_: calls.append(1))
    x = torch.randn(5, LENGTH, WIDTH, device=device).masked_fill(padding[..., None], torch.nan).requires_grad_()
    assert_close(with_gradients(layer(x, padding), [x, *layer.parameters()]), expected_of(layer, x, padding), 1e-4)
    assert len(calls) == hooked


def test_it_has_the_state_dict_of_flash_linear_attention():
    shapes = {
        **dict.fromkeys(["q_proj.weight", "k_proj.weight"], (512, 1024)),
        **dict.fromkeys(["v_proj.weight", "g_proj.weight", "o_proj.weight"], (1024, 1024)),
        **{"gk_proj.0.weight": (16, 1024), "gk_proj.1.weight": (512, 16), "gk_proj.1.bias": (512,)},
        "g_norm_swish_gate.weight": (256,),
    }
    state = nn.GatedLinearAttention(1024, device="meta").state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == shapes


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_computes_in_16_bits_and_gives_fp32_gradients(device):
    layer, padding = make_layer(device, eps=1e-5), make_padding(device)
    x = torch.randn(5, LENGTH, WIDTH, device=device, requires_grad=True)
    with torch.autocast(device, torch.float16):
        output = layer(x, padding)
    results = with_gradients(output, [x, *layer.parameters()])
    assert [result.dtype for result in results] == [torch.float16] + [torch.float32] * (len(results) - 1)
    assert_close(results, expected_of(layer, x, padding), 2**-6)


def test_a_replaced_projection_runs():
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = make_layer(), torch.randn(2, 5, WIDTH)
    before = layer(x)
    doubled = Doubled(WIDTH, WIDTH, bias=False)
    doubled.weight, layer.o_proj = layer.o_proj.weight, doubled
    assert_close(layer(x), 2 * before)


@pytest.mark.parametrize(
    "change", [lambda part: prune.l1_unstructured(part, "weight", 0.5), parametrizations.weight_norm]
)
def test_a_computed_weight_is_trained(change):
    layer, x = make_layer(), torch.randn(1, 5, WIDTH)
    change(layer.k_proj)
    weights = {**dict(layer.named_parameters()), "k_proj.weight": layer.k_proj.weight}
    leaves = list(layer.k_proj.parameters())
    expected = with_gradients(plain_layer(weights, x[0], HEADS)[None], leaves)
    assert_close(with_gradients(layer(x), leaves), expected, 1e-4)


def test_copies_and_two_forward_passes_share_nothing():
    layer, inputs = make_layer(), torch.randn(2, 1, 40, WIDTH)
    outputs = [layer(x) for x in inputs]
    for other, x, output in zip(
        (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))), inputs, outputs, strict=True
    ):
        expected = with_gradients(other(x), list(other.parameters()))
        assert_close(with_gradients(output, list(layer.parameters())), expected, 0)


def test_it_runs_inside_a_compiled_model():
    model, x = torch.nn.Sequential(make_layer(), torch.nn.Tanh()), torch.randn(2, 5, WIDTH, requires_grad=True)
    assert_close(with_gradients(torch.compile(model, backend="aot_eager")(x), [x]), with_gradients(model(x), [x]))


@pytest.mark.gpu
def test_a_graph_replays_other_padding_bit_for_bit():
    layer, padding = make_layer("cuda", dtype=torch.bfloat16, bidirectional=True), make_padding("cuda")
    x = torch.randn(5, LENGTH, WIDTH, device="cuda", dtype=torch.bfloat16)

    def gradients(x, padding):
        return torch.autograd.grad(layer(x, padding).square().sum(), list(layer.parameters()))

    replay = nn.graphed(gradients)
    for shift in range(5):
        assert_close(replay(x, padding.roll(shift, 0)), gradients(x, padding.roll(shift, 0)), 0)


def test_mistakes_are_named():
    x = torch.zeros(1, 3, 2, 4)
    with pytest.raises(ValueError, match="log_decay must have the query's shape"):
        gated_linear_attention(x, x, x, x[..., 0])
    with pytest.raises(ValueError, match=r"\[batch, length, heads, size\]"):
        gated_linear_attention(x[0], x[0], x[0], x[0])
    with pytest.raises(TypeError, match="one type"):
        gated_linear_attention(x, x.half(), x, x)
    with pytest.raises(ValueError, match="padding mask"):
        gated_linear_attention(x, x, x, x, key_padding_mask=torch.zeros(3, 1, dtype=torch.bool))
    with pytest.raises(ValueError, match="4 heads must divide"):
        nn.GatedLinearAttention(20)
    with pytest.raises(ValueError, match=r"\[batch, length, 32\]"):
        make_layer()(torch.zeros(3, WIDTH))
