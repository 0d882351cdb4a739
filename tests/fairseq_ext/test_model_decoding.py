"""The decoding cache, against stock's and against teacher forcing."""

import copy

import pytest
import torch
from fairseq.sequence_generator import SequenceGenerator

from lsaccel.errors import UserError
from tests.fairseq_ext.models import (
    DEVICES,
    EOS,
    PAD,
    PRE_NORM,
    VOCABULARY,
    assert_same_update,
    error,
    make_sample,
    make_task,
    pair,
    stock_layer_calls,  # noqa: F401
)

SHAPES = {
    "post-norm": {},
    "pre-norm": PRE_NORM,
    "no final norm": {**PRE_NORM, "no_decoder_final_norm": True},
    "learned": {"decoder_learned_pos": True, "layernorm_embedding": True, "activation_fn": "gelu"},
    "unlike widths": {"encoder_embed_dim": 12, "decoder_embed_dim": 15, "decoder_attention_heads": 3},
    "narrow output": {"decoder_output_dim": 9, "no_token_positional_embeddings": True},
    "no source": {"no_cross_attention": True},
}


def search(model, sample, steps=19, **options):
    """Walks through a made-up beam search in which hypotheses are copied and sentences finish."""
    device, generator = sample["target"].device, torch.Generator().manual_seed(1)
    order = torch.arange(4, device=device).repeat_interleave(3)
    source = model.encoder.reorder_encoder_out(model.encoder(sample["net_input"]["src_tokens"]), order)
    tokens, state = torch.full((12, 1), EOS, device=device), {}
    for step in range(steps):
        yield model.decoder(tokens, source, incremental_state=state, **options), tokens, source
        sentences = torch.tensor([index for index in range(len(tokens) // 3) if step not in (2, 9) or index != 1])
        count = 3 * len(sentences)
        order = (3 * sentences.repeat_interleave(3) + torch.randint(3, (count,), generator=generator)).to(device)
        model.decoder.reorder_incremental_state_scripting(state, order)
        source = model.encoder.reorder_encoder_out(source, order)
        tokens = torch.cat([tokens[order], torch.randint(4, VOCABULARY, (count, 1), generator=generator).to(device)], 1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_incremental_outputs_are_stocks_and_teacher_forcings(shape, device, stock_layer_calls):  # noqa: F811
    stock, fused = (model.eval() for model in pair(device=device, **SHAPES[shape]))
    sample = make_sample(device=device)
    for ((wanted, wanted_extra), *_), ((logits, extra), tokens, source) in zip(
        search(stock, sample), search(fused, sample), strict=True
    ):
        assert error(logits, wanted) < 1e-5
        assert error(logits, fused.decoder(tokens, source)[0][:, -1:]) < 1e-5
        for state, wanted_state in zip(extra["inner_states"], wanted_extra["inner_states"], strict=True):
            assert error(state, wanted_state) < 1e-5
        (attention,), (wanted_attention,) = extra["attn"], wanted_extra["attn"]
        assert attention is None if wanted_attention is None else error(attention, wanted_attention) < 1e-5
    assert not stock_layer_calls(fused)


@torch.no_grad()
def test_alignment_layer_and_heads_are_chosen_as_in_stock():
    searches = [search(model.eval(), make_sample(), 4, alignment_layer=0, alignment_heads=1) for model in pair()]
    for ((_, wanted), *_), ((_, extra), *_) in zip(*searches, strict=True):
        assert error(extra["attn"][0], wanted["attn"][0]) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 5e-3), (torch.bfloat16, 4e-2)])
@torch.no_grad()
def test_sixteen_bit_decoding_follows_fp32(dtype, tolerance, device):
    stock, fused = pair(device=device, encoder_embed_dim=128, decoder_embed_dim=128, **PRE_NORM)
    sample = make_sample(device=device)
    for ((wanted, _), *_), ((logits, extra), *_) in zip(
        search(stock.eval(), sample, 11), search(fused.to(dtype).eval(), sample, 11), strict=True
    ):
        assert logits.dtype == extra["attn"][0].dtype == dtype
        assert error(logits, wanted) < tolerance


@torch.no_grad()
def test_padding_in_a_prefix_is_not_attended_to():
    tokens = torch.tensor([[EOS, PAD, 5, PAD, PAD, 6], [EOS, 7, 8, 9, 10, 11]])
    source, results = make_sample((3, 5), (1, 1))["net_input"]["src_tokens"], []
    for model in pair():
        encoded, state = model.eval().encoder(source), {}
        results.append(torch.cat([model.decoder(tokens[:, :end], encoded, state)[0] for end in range(1, 7)], dim=1))
    assert error(results[1], results[0]) < 1e-5


@torch.no_grad()
def test_decoding_goes_past_the_first_table_of_sinusoids_and_stops_at_learned_positions():
    source, tokens = torch.tensor([[5, EOS]]), torch.full((1, 1100), 6)
    results = []
    for model in pair():
        encoded, state = model.eval().encoder(source), {}
        results.append(torch.cat([model.decoder(tokens[:, :end], encoded, state)[0] for end in (1, 256, 257, 1100)]))
    assert error(results[1], results[0]) < 1e-5
    fused = pair(decoder_learned_pos=True, max_target_positions=8)[1].eval()
    with pytest.raises(UserError, match=r"9 tokens.*--max-target-positions"):
        fused.decoder(tokens[:, :9], fused.encoder(source), {})
    with pytest.raises(UserError, match="target token id 37 is outside"):
        fused.decoder(torch.tensor([[VOCABULARY]]), fused.encoder(source), {})


@torch.no_grad()
def test_two_searches_and_a_copied_state_do_not_meet():
    fused = pair()[1].eval()
    encoded, tokens = fused.encoder(torch.tensor([[5, 6, EOS]])), torch.tensor([[EOS, 7, 8]])
    state = {}
    fused.decoder(tokens[:, :1], encoded, state)
    branch = copy.deepcopy(state)
    fused.decoder(torch.tensor([[EOS, 30]]), encoded, branch)
    fused.decoder(tokens[:, :2], encoded, state)
    assert error(fused.decoder(tokens, encoded, state)[0], fused.decoder(tokens, encoded)[0][:, -1:]) < 1e-5


@pytest.mark.parametrize("cause", ["hook", "gradients", "input width"])
def test_stocks_cache_serves_what_the_fused_one_cannot(cause, stock_layer_calls):  # noqa: F811
    models, seen = pair(**({"decoder_input_dim": 9, "decoder_embed_dim": 20} if cause == "input width" else {})), []
    if cause == "hook":
        models[1].decoder.layers[1].register_forward_hook(lambda *_: seen.append(1))
    if cause == "input width":
        for model in models:
            torch.manual_seed(0)
            model.decoder.project_in_dim = torch.nn.Linear(20, 20)
    with torch.set_grad_enabled(cause == "gradients"):
        for ((wanted, _), *_), ((logits, _), *_) in zip(
            *(search(m.eval(), make_sample(), 5) for m in models), strict=True
        ):
            assert error(logits, wanted) < 1e-5
    assert "decoder.layers.0.self_attn" in stock_layer_calls(models[1])
    assert len(seen) == (5 if cause == "hook" else 0)


@torch.no_grad()
def test_retained_dropout_acts_while_decoding():
    fused = pair(dropout=0.3)[1]
    fused.make_generation_fast_(retain_dropout=True, retain_dropout_modules=["TransformerDecoderLayerBase"])
    encoded = fused.encoder(torch.tensor([[5, 6, EOS]]))
    assert torch.equal(encoded["encoder_out"][0], fused.encoder(torch.tensor([[5, 6, EOS]]))["encoder_out"][0])
    first, second = (fused.decoder(torch.tensor([[EOS]]), encoded, {})[0] for _ in range(2))
    assert error(first, second) > 0.01


@pytest.mark.parametrize("device", DEVICES)
def test_small_training_batches_large_searches_and_changed_weights_alternate(device):
    stock, fused = pair(device=device, share_all_embeddings=True)
    large = make_sample([32] * 255 + [3], [32] * 255 + [5], device=device)
    for seed in range(2):
        assert_same_update(
            stock.train(), fused.train(), make_sample([32] * 16, [32] * 16, seed=seed, device=device), True
        )
        with torch.no_grad():
            for parameter, copied in zip(stock.parameters(), fused.parameters(), strict=True):
                copied.copy_(parameter.sub_(1e-3 * parameter.grad))
        generators = [
            SequenceGenerator([m], make_task().target_dictionary, beam_size=5, max_len_b=3) for m in (stock, fused)
        ]
        wanted, found = (torch.stack([h[0]["score"] for h in g.generate(None, large)]) for g in generators)
        assert error(found, wanted) < 1e-5
    assert_same_update(stock.eval(), fused.eval(), large, True)
