"""`convert(model, fp8=True)`, with FP8 forced on at a tiny size."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lsaccel.errors import UserError
from lsaccel.nn import convert
from tests.support.backends import relative_error
from tests.support.plain_model import gradients


def build(device):
    torch.manual_seed(0)
    model = torch.nn.Transformer(32, 2, 1, 2, 48, 0.0, "gelu", batch_first=True, device=device)
    return model, *(torch.randn(3, length, 32, device=device) for length in (7, 5, 5))


@pytest.mark.parametrize("way", ["graphs", "no graphs", "checkpointed"])
def test_gradients_under_autocast_are_near_torchs(way, graph_device, fp8_products):
    stock, source, target, d_output = build(graph_device)
    model = convert(copy.deepcopy(stock), graphs=way != "no graphs", fp8=True)
    stock(source, target).backward(d_output)
    with torch.autocast(graph_device.type, torch.bfloat16):
        output = (
            checkpoint(model, source, target, use_reentrant=False) if way == "checkpointed" else model(source, target)
        )
    output.backward(d_output.to(output.dtype))
    assert (48, 32) in fp8_products
    assert 0.02 < relative_error(gradients(model), gradients(stock)) < 0.25


def test_it_applies_to_training_in_16_bits_until_it_is_turned_off(fp8_products):
    model, source, target, _ = build("cpu")
    with pytest.raises(UserError, match="fp16 or bf16"):
        convert(model, fp8=True)(source, target)
    model.bfloat16().eval()(source.bfloat16(), target.bfloat16())
    convert(model.train(), fp8=False)(source.bfloat16(), target.bfloat16())
    assert not fp8_products
