"""Stock encoder layers with and without their unused weight copies."""

import copy

import pytest
import torch
from fairseq.models.transformer import TransformerConfig
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

from lsaccel_startup.fairseq_repairs import WEIGHT_COPIES, strip_weight_copies


def encoder_layers(seed, stripped):
    torch.manual_seed(seed)
    config = copy.deepcopy(TransformerConfig())  # its default sub-configs are shared
    config.encoder.embed_dim, config.encoder.ffn_embed_dim, config.encoder.attention_heads = 8, 12, 2
    model = torch.nn.ModuleList([TransformerEncoderLayerBase(config)]).eval()
    return strip_weight_copies(model) if stripped else model


def test_stripping_removes_exactly_the_parameters_that_get_no_gradient():
    model = encoder_layers(0, stripped=False)
    model[0](torch.randn(3, 2, 8), None).sum().backward()
    used = [name for name, parameter in model.named_parameters() if parameter.grad is not None]
    unused = [name for name, parameter in model.named_parameters() if parameter.grad is None]
    assert unused in ([], [f"0.{name}" for name in WEIGHT_COPIES])  # not every fairseq has them
    assert [name for name, _ in strip_weight_copies(model).named_parameters()] == used


@pytest.mark.parametrize("source_stripped", [False, True])
@pytest.mark.parametrize("target_stripped", [False, True])
def test_weights_load_with_or_without_the_copies(source_stripped, target_stripped):
    source, target = encoder_layers(0, source_stripped), encoder_layers(1, target_stripped)
    target.load_state_dict(source.state_dict(), strict=True)
    inputs, padding = torch.randn(3, 2, 8), torch.tensor([[False, False, True], [False, False, False]])
    with torch.no_grad():
        assert torch.equal(target[0](inputs, padding), source[0](inputs, padding))
