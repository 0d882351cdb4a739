"""lsaccel.nn.functional against torch.nn.functional."""

import pytest
import torch
from torch.nn import functional

import lsaccel.nn
from lsaccel.nn import functional as fused
from tests.support.backends import relative_error

ROUNDING = 1e-5


def assert_same(ours, torchs, *inputs):
    """Outputs and gradients agree, for an upstream gradient that is not dense."""
    results = []
    for function in (ours, torchs):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        y = function(*leaves)
        upstream = torch.arange(1.0, 2 * y.numel() + 1, device=y.device).cos()[::2].view(y.shape)
        results.append([y, *torch.autograd.grad(y, leaves, upstream)])
    for found, expected in zip(*results, strict=True):
        assert found.shape == expected.shape
        assert relative_error(found.detach(), expected.detach()) < ROUNDING


def test_dropout_scales_what_it_keeps_in_both_directions(device):
    x = torch.ones(300, 301, device=device, requires_grad=True)
    y = fused.dropout(x.t(), 0.2)
    y.sum().backward()
    assert y.unique().tolist() == [0, 1.25]
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(x.grad.t(), y)
    assert fused.dropout(x, 0.2, training=False) is x


def test_softmax(device):
    padding = (torch.arange(9) >= torch.tensor([[9], [4]])).to(device)
    hidden = padding[:, None, None] | torch.ones(9, 9, device=device).triu(1).bool()
    assert_same(
        lambda x: fused.softmax(x, key_padding_mask=padding, is_causal=True),
        lambda x: x.masked_fill(hidden, -torch.inf).softmax(-1),
        torch.randn(2, 3, 9, 9, device=device),
    )


@pytest.mark.parametrize("affine", [0, 1, 2])
def test_layer_norm(device, affine):
    assert_same(
        lambda x, *weights: fused.layer_norm(x.transpose(0, 1), (3, 5), *weights),
        lambda x, *weights: functional.layer_norm(x.transpose(0, 1), (3, 5), *weights),
        torch.randn(2, 4, 3, 5, device=device),
        *torch.randn(affine, 3, 5, device=device),
    )


def torchs_attention(q, k, v, **options):
    return functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


@pytest.mark.parametrize("length", [9, 600])
@pytest.mark.parametrize("causal", [False, True])
def test_self_attention(device, length, causal):
    assert_same(
        lambda qkv: fused.attention(qkv, is_causal=causal),
        lambda qkv: torchs_attention(*qkv.unbind(2), is_causal=causal),
        torch.randn(2, length, 3, 2, 16, device=device),
    )


def test_cross_attention(device):
    padding = torch.tensor([[0, 1, 0, 0], [1, 0, 0, 1]], device=device).bool()
    assert_same(
        lambda q, kv: fused.attention(q, kv, key_padding_mask=padding),
        lambda q, kv: torchs_attention(q, *kv.unbind(2), attn_mask=~padding[:, None, None]),
        torch.randn(2, 7, 2, 16, device=device),
        torch.randn(2, 4, 2, 2, 16, device=device),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("shape", [(6, 13), (2, 13, 3)])
def test_loss(device, reduction, shape):
    target = torch.tensor([12, 0, -100, 4, 7, -100], device=device).view(shape[0], *shape[2:])
    ours, torchs = (nn.CrossEntropyLoss(reduction=reduction, label_smoothing=0.2) for nn in (lsaccel.nn, torch.nn))
    assert_same(lambda x: ours(x, target), lambda x: torchs(x, target), torch.randn(shape, device=device))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fused.dropout(x, 1.5), ValueError, "p must be between 0 and 1"),
        (lambda x: fused.dropout(x.int(), 0.5), TypeError, "expected a float32"),
        (lambda x: fused.layer_norm(x, 4), ValueError, "does not end in"),
        (lambda x: fused.attention(x), ValueError, "self-attention takes"),
        (lambda x: fused.cross_entropy(x, torch.tensor([0, 3])), IndexError, "but one is 3"),
        (lambda x: fused.cross_entropy(x, x), ValueError, "need class indices"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.zeros(2, 3))
