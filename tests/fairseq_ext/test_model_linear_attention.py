"""`--encoder-self-attention gla` and `--decoder-self-attention gla`."""

import argparse
import copy

import pytest
import torch
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion

from lsaccel.errors import UserError
from lsaccel.fairseq_ext.model.linear_attention import LanguageModelConfig
from lsaccel.fairseq_ext.registry import LSTransformerLanguageModel, LSTransformerModel
from tests.fairseq_ext.models import PRE_NORM, SIZES, criteria, error, make_sample, make_task
from tests.support.fairseq_runs import TINY_MODEL, generate, load_checkpoint, run, train
from tests.support.linear_attention import plain_layer
from tests.support.stand_in_graphs import graph_device, stand_in_capturer  # noqa: F401

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BOTH = {"encoder_self_attention": "gla", "decoder_self_attention": "gla"}
FLAGS = ("--user-dir", "lsaccel", "--decoder-self-attention", "gla")


def build(arch, **settings):
    torch.manual_seed(0)
    args = argparse.Namespace(**SIZES, **settings, max_target_positions=64)
    if arch.endswith("lm"):
        args.decoder_input_dim = args.decoder_output_dim = args.decoder_embed_dim
        return LSTransformerLanguageModel.build_model(LanguageModelConfig.from_namespace(args), make_task())
    return LSTransformerModel.build_model(args, make_task())


class Recurrence(torch.nn.Module):
    """Stands in for a layer's linear attention, which also makes the layer run stock's `forward`."""

    def __init__(self, attention):
        super().__init__()
        self.heads = attention.num_heads
        for name, child in attention.named_children():
            self.add_module(name, child)

    def forward(self, query, key_padding_mask=None, **_):
        output, weights = torch.zeros_like(query), dict(self.named_parameters())
        for index in range(query.shape[1]):
            real = slice(None) if key_padding_mask is None else ~key_padding_mask[index]
            output[real, index] = plain_layer(weights, query[real, index], self.heads)
        return output, None

    def _get_input_buffer(self, incremental_state):
        return {}


def by_recurrence(model):
    plain = copy.deepcopy(model).double()
    for layer in (*plain.encoder.layers.children(), *plain.decoder.layers.children()):
        layer.self_attn = Recurrence(layer.self_attn)
    return plain


def loss_and_gradients(model, criterion, sample):
    model.zero_grad()
    loss = criterion(model, sample)[0]
    loss.backward()
    return loss.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


@pytest.mark.parametrize("path", ["whole step", "stages", "stock's layers"])
@pytest.mark.parametrize(
    "settings", [{}, {**PRE_NORM, "checkpoint_activations": True}], ids=["post-norm", "recomputed"]
)
def test_every_path_trains_as_the_recurrence(graph_device, settings, path):  # noqa: F811
    model = build("ls_transformer", **BOTH, **settings).to(graph_device)
    plain = by_recurrence(
        build("ls_transformer", **BOTH, **{**settings, "checkpoint_activations": False}).to(graph_device)
    )
    stock_criterion, criterion = criteria()
    if path != "whole step":
        criterion = LabelSmoothedCrossEntropyCriterion(make_task(), False, 0.1)
    if path == "stock's layers":
        for side in (model.encoder, model.decoder):
            side.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: None)
    # The first two batches have one capacity, and so one graph.
    for lengths in (((7, 3, 40, 5), (4, 39, 2, 1)), ((30, 21), (9, 35)), ((2,), (3,))):
        sample = make_sample(*lengths, device=graph_device)
        results = (loss_and_gradients(*each, sample) for each in ((model, criterion), (plain, stock_criterion)))
        assert max(map(error, *results)) < 1e-4
    if path == "whole step":
        assert model.parameter_groups.find(0.1, None).replays == 3


@pytest.mark.parametrize("cache", ["fused", "stock's"])
@pytest.mark.parametrize("arch", ["ls_transformer", "ls_transformer_lm"])
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_decoding_gives_the_teacher_forced_logits_through_reordering(device, arch, cache):
    model = build(arch, **BOTH).to(device).eval()
    if cache != "fused":
        model.decoder.layers[0].fc1.register_forward_hook(lambda *_: None)
    inputs = make_sample((7, 3, 5), (40, 40, 40), device=device)["net_input"]
    source = model.encoder(inputs["src_tokens"], inputs["src_lengths"]) if arch == "ls_transformer" else None
    tokens, state = inputs["prev_output_tokens"], {}
    for step in range(1, 41):
        if step in (5, 20):
            order = torch.tensor([2, 0, 0, 1] if step == 5 else [3, 1], device=device)
            model.decoder.reorder_incremental_state_scripting(state, order)
            tokens, source = tokens[order], source and model.encoder.reorder_encoder_out(source, order)
            tokens[0, step:] = 7
        logits = model.decoder(tokens[:, :step], encoder_out=source, incremental_state=state)[0]
        if step % 5 == 0:
            assert error(logits[:, -1], model.decoder(tokens[:, :step], encoder_out=source)[0][:, -1]) < 1e-4
    assert any(key.endswith("linear_attention") for key in state) == (cache != "fused")


def test_a_run_resumes_exactly_translates_and_is_not_exported(corpus, tmp_path):
    flags = (*FLAGS, "--encoder-self-attention", "gla", "--gla-heads", 3, "--dropout", 0.2)
    whole = train(corpus, tmp_path / "whole", *flags, arch="ls_transformer")
    assert "4 of 4 layers" in whole.output
    train(corpus, tmp_path / "cut", *flags, "--max-update", 2, arch="ls_transformer")
    assert train(corpus, tmp_path / "cut", *flags, arch="ls_transformer").losses == whole.losses[2:]
    first, second = (load_checkpoint(tmp_path / name / "checkpoint_last.pt")["model"] for name in ("whole", "cut"))
    assert all(torch.equal(first[name], second[name]) for name in first if name.endswith(("weight", "bias")))
    assert first["encoder.layers.0.self_attn.g_norm_swish_gate.weight"].shape == (24 // 3,)

    checkpoint = tmp_path / "whole" / "checkpoint_last.pt"
    # A diversity rate near zero is plain beam search, by fairseq's own loop.
    fused, stock = (
        generate(corpus, checkpoint, "--user-dir", "lsaccel", "--beam", 3, *flags).hypotheses
        for flags in ((), ("--diversity-rate", 1e-9))
    )
    assert len(fused) == 8
    assert fused == {index: (pytest.approx(score, abs=1e-4), text) for index, (score, text) in stock.items()}
    refusal = run("lsaccel", "export", checkpoint, tmp_path / "stock.pt", check=False)
    assert refusal.returncode and "gated linear attention" in refusal.stderr and not (tmp_path / "stock.pt").exists()


def test_language_models_take_the_flag(corpus, tmp_path):
    text = corpus.parent
    run(
        "preprocess",
        "--only-source",
        "--trainpref",
        text / "train.tgt",
        "--validpref",
        text / "valid.tgt",
        "--destdir",
        tmp_path / "bin",
    )
    sizes = [
        word for pair in zip(TINY_MODEL[::2], TINY_MODEL[1::2], strict=True) if "decoder" in pair[0] for word in pair
    ]
    flags = (*FLAGS, "--task", "language_modeling", "--tokens-per-sample", 50, "--max-update", 2)
    result = train(tmp_path / "bin", tmp_path, *flags, arch="ls_transformer_lm_gpt", model=sizes)
    assert len(result.losses) == 2
    assert "decoder.layers.1.self_attn.gk_proj.1.bias" in load_checkpoint(tmp_path / "checkpoint_last.pt")["model"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gla_heads": 2}, "--gla-heads needs"),
        ({**BOTH, "gla_heads": 4}, "4 heads do not divide"),
        ({**BOTH, "gla_heads": 0}, "0 heads do not divide"),
        ({**BOTH, "cross_self_attention": True}, "--cross-self-attention cannot"),
        ({"decoder_self_attention": "GLA"}, "softmax or gla"),
    ],
)
def test_options_that_cannot_be_followed_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        build("ls_transformer", **settings)


def test_a_dropped_layer_is_as_if_it_were_not_there(graph_device):  # noqa: F811
    model = build("ls_transformer", **BOTH, encoder_layerdrop=0.5, decoder_layerdrop=0.5).to(graph_device)
    sample, results = make_sample(device=graph_device), []
    for each, criterion in zip((by_recurrence(model), model), criteria(), strict=True):
        torch.manual_seed(0)
        kept = [len(list(side.layers)) for side in (each.encoder, each.decoder)]
        torch.manual_seed(0)
        results.append(criterion(each, sample)[0])
    assert 0 < sum(kept) < 4 and error(*results) < 1e-5


def test_a_mask_of_the_users_own_is_refused():
    layer, x = build("ls_transformer", **BOTH).decoder.layers[0], torch.randn(3, 1, 20)
    with pytest.raises(UserError, match="attention mask of your own"):
        layer(x, self_attn_mask=torch.zeros(3, 3))
