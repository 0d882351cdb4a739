"""A fused model and criterion that release 867e250 pickled whole, after one fused step."""

from pathlib import Path

import torch

from tests.fairseq_ext.models import assert_same_gradients, build, criteria, make_sample

SIZES = {
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_embed_dim", "decoder_embed_dim", "encoder_ffn_embed_dim", "decoder_ffn_embed_dim"), 8),
}


def test_it_loads_and_trains_on_the_fused_step_as_stock_does():
    path = Path(__file__).with_name("checkpoints") / "whole_model_867e250.pt"
    (fused, criterion), stock = torch.load(path, weights_only=False), build(share_all_embeddings=True, **SIZES)
    stock.load_state_dict(fused.state_dict())
    losses = [each(model, make_sample())[0] for each, model in ((criterion, fused), (criteria()[0], stock))]
    torch.autograd.backward(losses)
    assert criterion.training_step(fused) is not None
    torch.testing.assert_close(*losses)
    assert_same_gradients(fused, stock)
