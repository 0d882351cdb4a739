"""Encoder and decoder as stages, against stock's, for the options and the outputs that a user's code may rely on."""

import logging

import pytest
import torch

from lsaccel.fairseq_ext import paths
from tests.fairseq_ext.models import PRE_NORM, assert_same_gradients, assert_same_update, error, make_sample, pair
from tests.support.stand_in_graphs import graph_device, stand_in_capturer  # noqa: F401

DEEP = {"encoder_layers": 3, "decoder_layers": 3}
SETTINGS = {
    "learned positions": {"encoder_learned_pos": True, "decoder_learned_pos": True, "share_all_embeddings": True},
    "embedding norm": {"layernorm_embedding": True, **PRE_NORM},
    "LayerDrop": {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4, **DEEP},
    "LayerDrop and pre-norm": {"encoder_layerdrop": 0.4, "decoder_layerdrop": 0.4, **DEEP, **PRE_NORM},
    "projections": {"decoder_output_dim": 14},
}


def every_output(model, sample, seed, **options):
    model.zero_grad()
    torch.manual_seed(seed)
    inputs = sample["net_input"]
    encoded = model.encoder(inputs["src_tokens"], return_all_hiddens=True)
    logits, extra = model.decoder(inputs["prev_output_tokens"], encoded, **options)
    assert len(encoded["fc_results"]) == len(encoded["encoder_states"]) - 1
    outputs = [logits, *extra["inner_states"], *(weights for weights in extra["attn"] if weights is not None)]
    outputs += [tensor for key in ("encoder_out", "encoder_states", "encoder_embedding") for tensor in encoded[key]]
    sum((output * torch.randn(output.shape).to(output)).sum() for output in outputs).backward()
    return [*outputs, *encoded["src_lengths"], *encoded["encoder_padding_mask"]]


@pytest.mark.parametrize("name", SETTINGS)
def test_every_output_and_gradient_is_stocks_call_after_call(name, graph_device):  # noqa: F811
    stock, fused = pair(device=graph_device, **SETTINGS[name])
    calls = [{}, {"alignment_layer": 0, "alignment_heads": 1}, {"full_context_alignment": True}, {}, {}]
    for seed, options in enumerate(calls):
        sample = make_sample(*[((7, 3, 1, 5), (4, 9, 2, 1)), ((30, 9), (2, 21))][seed % 2], device=graph_device)
        wanted, found = (every_output(model, sample, seed, **options) for model in (stock, fused))
        assert all(error(ours, theirs) < 1e-5 for ours, theirs in zip(found, wanted, strict=True))
        assert_same_gradients(fused, stock)


def test_embeddings_that_the_caller_supplies_get_their_gradient(stand_in_capturer):  # noqa: F811
    source, gradients = make_sample()["net_input"]["src_tokens"], []
    for model in pair():
        embeddings = model.encoder.embed_tokens(source).detach().requires_grad_()
        output = model.encoder(source, token_embeddings=embeddings)["encoder_out"][0]
        gradients += torch.autograd.grad(output.view(-1).sin().sum(), embeddings)
        assert all(parameter.grad is None for parameter in model.parameters())
    assert error(gradients[1], gradients[0]) < 1e-5 and stand_in_capturer.replays == 2


@pytest.mark.parametrize("whole", [True, False])
def test_a_setting_that_changes_at_every_update_is_not_captured_at_every_update(whole, stand_in_capturer):  # noqa: F811
    stock, fused = pair()
    if not whole:
        fused.register_forward_hook(lambda *_: None)
    counts = []
    for scale in (1.0, 2.0, 3.0, 4.0, 4.0, 4.0):
        stock.encoder.embed_scale = fused.encoder.embed_scale = scale
        assert_same_update(stock, fused, make_sample(), whole)
        counts.append(stand_in_capturer.captures)
    assert counts[0] == counts[3] < counts[4] == counts[5]


def test_an_attribute_that_no_layer_reads_keeps_the_graphs(stand_in_capturer):  # noqa: F811
    stock, fused = pair()
    assert_same_update(stock, fused, make_sample(), True)
    captures, replays = stand_in_capturer.captures, stand_in_capturer.replays
    fused.encoder.note = "anything"
    assert_same_update(stock, fused, make_sample(), True)
    assert (stand_in_capturer.captures, stand_in_capturer.replays) == (captures, 2 * replays)


@pytest.mark.parametrize(("major", "advice"), [(9, ["--bf16"]), (7, ["--fp16"]), (6, [])])
def test_fp32_on_a_card_with_tensor_cores_gets_one_line(major, advice, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    with caplog.at_level(logging.INFO, "lsaccel"):
        paths.report_precision(torch.device("cuda"), fp16=False, fp32=True)
        paths.report_precision(torch.device("cuda"), fp16=True, fp32=False)
    assert [word for word in caplog.text.split() if word.startswith("--")] == advice


def test_a_hook_on_the_decoder_gets_what_the_fused_criterion_would_not_need(stand_in_capturer):  # noqa: F811
    (stock, fused), seen = pair(), []
    for model in (stock, fused):
        model.encoder.register_forward_hook(lambda *_: None)
    assert_same_update(stock, fused, make_sample(), False)
    for model in (stock, fused):
        model.decoder.register_forward_hook(lambda module, inputs, output: seen.append(output[1]))
    assert_same_update(stock, fused, make_sample(), False)
    assert error(seen[1]["attn"][0], seen[0]["attn"][0]) < 1e-5 and len(seen[1]["inner_states"]) == 3
