"""The fused model and criterion against stock's, in one process: both paths, and what must switch between them."""

import copy
import pickle

import pytest
import torch
from fairseq.criterions import label_smoothed_cross_entropy
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.models.transformer import TransformerDecoderBase, TransformerEncoderBase, TransformerModelBase
from fairseq.modules import MultiheadAttention
from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

from lsaccel.engine import backend
from lsaccel.errors import UserError
from lsaccel.fairseq_ext.criterion import LSLabelSmoothedCrossEntropyCriterion, fuse_criterion
from lsaccel.fairseq_ext.model.convert import fuse_model
from lsaccel.fairseq_ext.model.obstacles import softmax_obstacle
from tests.fairseq_ext.models import (
    DEVICES,
    PAD,
    PRE_NORM,
    VOCABULARY,
    assert_same_gradients,
    assert_same_update,
    build,
    criteria,
    error,
    fused_copy,
    make_sample,
    make_task,
    pair,
    stock_layer_calls,  # noqa: F401
)
from tests.support import stand_in_graphs
from tests.support.alterations import Squashing, change_class, make_weight_a_buffer, patch, prune_weight
from tests.support.backends import EmulatedBackend


@pytest.fixture(autouse=True)
def graphs_on_the_cpu(request, monkeypatch):
    """So that the CPU runs what a GPU would."""
    if not request.node.get_closest_marker("gpu"):
        return stand_in_graphs.install(monkeypatch.setattr)


def backward_through_everything(model, sample):
    """A user's criterion that reads every output, at padded positions too. Returns those outputs."""
    inputs = sample["net_input"]
    encoded = model.encoder(inputs["src_tokens"], return_all_hiddens=True)
    logits, extra = model.decoder(inputs["prev_output_tokens"], encoded, alignment_layer=0)
    outputs = [logits, *extra["attn"], *extra["inner_states"], *encoded["encoder_states"], *encoded["encoder_out"]]
    torch.manual_seed(5)
    sum((output * torch.randn(output.shape).to(output)).sum() for output in outputs).backward()
    return outputs


def assert_same_outputs(stock, fused, sample, tolerance=1e-5):
    for wanted, found in zip(*(backward_through_everything(model, sample) for model in (stock, fused)), strict=True):
        assert error(found, wanted) < tolerance
    assert_same_gradients(fused, stock, 10 * tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("left_source", [True, False])
@pytest.mark.parametrize("norms", [{}, PRE_NORM], ids=["post", "pre"])
def test_every_output_and_its_gradient_is_stocks(norms, left_source, device, stock_layer_calls):  # noqa: F811
    stock, fused = pair(device=device, **norms)
    assert_same_outputs(stock, fused, make_sample(left=(left_source, False), device=device))
    assert not stock_layer_calls(fused)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_sixteen_bit_paths_follow_fp32(dtype, tolerance, device):
    stock, fused = pair(device=device, encoder_embed_dim=128, decoder_embed_dim=128, activation_fn="gelu", **PRE_NORM)
    sample = make_sample((70, 3, 33, 5), (40, 90, 2, 1), device=device)
    assert_same_outputs(stock, fused.to(dtype), sample, tolerance)
    assert_same_update(stock, fused, sample, True, 10 * tolerance)


def test_tensor_core_kernels_take_the_spans_of_padded_tensors(monkeypatch):
    sizes = {
        "encoder_embed_dim": 64,
        "encoder_attention_heads": 1,
        "decoder_embed_dim": 64,
        "decoder_attention_heads": 1,
    }
    stock, fused = pair(encoder_layers=1, decoder_layers=1, encoder_ffn_embed_dim=8, decoder_ffn_embed_dim=8, **sizes)
    emulated = EmulatedBackend(both_orders=False)
    monkeypatch.setattr(backend, "_default_backend", lambda device: emulated)
    stand_in_graphs.install(monkeypatch.setattr, emulated)
    assert_same_outputs(stock, fused.half(), make_sample((70, 3, 33), (40, 2, 67)), 8e-3)
    assert any(kernel.file == "attention/backward.cu" for kernel in emulated.launched)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("learned", [False, True])
def test_a_sentence_gives_the_same_logits_alone_and_padded_on_either_side(learned, device):
    stock, fused = pair(device=device, encoder_learned_pos=learned, decoder_learned_pos=learned)
    for left in ((True, True), (True, False), (False, False)):
        sample = make_sample((9, 4), (8, 3), left, device=device)
        inputs = sample["net_input"]
        source, previous = (inputs[key][1][inputs[key][1] != PAD][None] for key in ("src_tokens", "prev_output_tokens"))
        logits = fused(**inputs)[0]
        assert logits.isfinite().all()
        assert error(logits[1, sample["target"][1] != PAD], stock(source, None, previous)[0][0]) < 1e-5
        alone = [make_sample([9, 4], [8, 3], (False, False), device=device)]
        wanted = criteria()[0](stock, alone[0])[0]
        assert error(criteria()[1](fused, sample)[0], wanted) < 1e-5


def test_junk_at_padded_positions_changes_nothing():
    fused, sample = pair()[1], make_sample()
    inputs = sample["net_input"]
    encoded = fused.encoder(inputs["src_tokens"])
    clean = fused.decoder(inputs["prev_output_tokens"], encoded)[0]
    encoded["encoder_out"][0] = encoded["encoder_out"][0].masked_fill(
        inputs["src_tokens"].eq(PAD).T[..., None], torch.nan
    )
    assert torch.equal(fused.decoder(inputs["prev_output_tokens"], encoded)[0], clean)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("lengths", [((1, 31, 33), (32, 1, 31)), ((301, 2), (33, 1025)), ((2049,), (301,))], ids=str)
def test_no_length_is_special(lengths, device):
    limits = {"max_source_positions": 2049, "max_target_positions": 2049, "encoder_layers": 1, "decoder_layers": 1}
    stock, fused = pair(device=device, **limits)
    sample = make_sample(*lengths, device=device)
    assert_same_outputs(stock, fused, sample, 2e-5)
    assert_same_update(stock, fused, sample, True)


@pytest.mark.parametrize("device", DEVICES)
def test_copies_two_models_and_two_forwards_share_nothing(device):
    stock, fused = pair(device=device, checkpoint_activations=True, share_all_embeddings=True)
    samples = [make_sample(seed=1, device=device), make_sample((2, 11), (6, 3), device=device)]
    assert_same_update(stock, fused, samples[0], True)
    models = [stock, fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))]
    stock_criterion, criterion = criteria()
    losses = []
    for model in models:
        model.zero_grad()
        whole = stock_criterion if model is stock else criterion
        losses.append(
            whole(model, samples[0])[0] + 2 * whole(model, samples[1])[0] + stock_criterion(model, samples[1])[0]
        )
    for loss in losses:
        loss.backward()
    for model in models[1:]:
        assert criterion.training_step(model) is not None
        assert_same_gradients(model, stock)


@pytest.mark.parametrize("tying", ["untied", "share_decoder_input_output_embed", "share_all_embeddings"])
def test_tied_weights_survive_half_save_and_load(tying):
    stock, fused = pair(**{tying: True})
    assert_same_update(stock, fused, make_sample(), True)
    saved = copy.deepcopy(fused.half().state_dict())
    assert list(saved) == list(stock.state_dict())
    for model in (stock, fused.float()):
        model.load_state_dict(copy.deepcopy(saved))
    tables = (fused.encoder.embed_tokens, fused.decoder.embed_tokens, fused.decoder.output_projection)
    assert_same_update(stock, fused, make_sample(), True, 1e-3)
    distinct = {"untied": 3, "share_decoder_input_output_embed": 2, "share_all_embeddings": 1}
    assert len({table.weight.data_ptr() for table in tables}) == distinct[tying]


@pytest.mark.parametrize("whole", [True, False])
def test_frozen_parameters_get_no_gradient(whole):
    stock, fused = pair()
    if not whole:
        fused.register_forward_hook(lambda *_: None)
    assert_same_update(stock, fused, make_sample(), whole)
    for model in (stock, fused):
        model.encoder.embed_tokens.requires_grad_(False)
        model.decoder.layers[0].self_attn.k_proj.requires_grad_(False)
    assert_same_update(stock, fused, make_sample(), whole)


def test_a_parameter_that_is_frozen_between_two_backward_passes_keeps_its_gradient():
    stock, fused = pair()
    for model, criterion in zip((stock, fused), criteria(), strict=True):
        criterion(model, make_sample())[0].backward()
        model.encoder.layers[0].self_attn.v_proj.requires_grad_(False)
        criterion(model, make_sample(seed=1))[0].backward()
    assert criterion.training_step(fused) is not None
    assert_same_gradients(fused, stock)


def doubled(module, inputs, output):
    return 2 * output


class ScaledResidual(TransformerEncoderLayerBase):
    def residual_connection(self, x, residual):
        return x + 0.5 * residual


class Wrapping(TransformerEncoderLayerBase):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs).mul_(1.5)


class Tempered(TransformerDecoderBase):
    def output_layer(self, features):
        return super().output_layer(features) / 3


def patch_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)


def replace(owner, name, make):
    torch.manual_seed(0)
    setattr(owner, name, make())


def hook_gradient(parameter):
    parameter.register_hook(lambda gradient: 3 * gradient)


LATE_CHANGES = {
    "hook on a layer": (lambda m: m.encoder.layers[0].register_forward_hook(doubled), False),
    "hook inside a layer": (lambda m: m.decoder.layers[1].fc1.register_forward_hook(doubled), False),
    "hook on an embedding": (lambda m: m.decoder.embed_tokens.register_forward_hook(doubled), False),
    "hook on the model": (lambda m: m.register_forward_hook(lambda _, __, out: (2 * out[0], out[1])), False),
    "hook on a gradient": (lambda m: hook_gradient(m.encoder.layers[0].fc2.weight), True),
    "patched layer": (lambda m: patch_forward(m.encoder.layers[1]), False),
    "patched product": (lambda m: patch_forward(m.encoder.layers[1].fc2), False),
    "patched targets": (lambda m: setattr(m, "get_targets", lambda sample, _: sample["target"].clamp(max=9)), False),
    "adapter": (lambda m: replace(m.encoder.layers[0], "fc1", lambda: Squashing(20, 27)), False),
    "another class": (lambda m: change_class(m.decoder.layers[0].fc1), False),
    "pruned weight": (lambda m: prune_weight(m.decoder.layers[1].encoder_attn.k_proj), False),
    "constant among parameters": (lambda m: make_weight_a_buffer(m.encoder.layers[1].self_attn.q_proj), False),
    "own activation": (lambda m: setattr(m.decoder.layers[0], "activation_fn", torch.sin), False),
    "encoder in eval mode": (lambda m: m.encoder.eval(), False),
    "attention option": (lambda m: setattr(m.encoder.layers[0].self_attn, "add_zero_attn", True), False),
    "stock activation": (lambda m: setattr(m.decoder.layers[0], "activation_fn", torch.tanh), True),
    "dropout rate": (lambda m: setattr(m.decoder.layers[0].activation_dropout_module, "p", 1.0), True),
    "new product": (lambda m: replace(m.encoder.layers[0].self_attn, "k_proj", lambda: torch.nn.Linear(20, 20)), True),
    "new weight": (
        lambda m: replace(m.decoder.layers[0].fc1, "bias", lambda: torch.nn.Parameter(torch.rand(27))),
        True,
    ),
    "embedding scale": (lambda m: setattr(m.encoder, "embed_scale", 2.0), True),
    "removed layer": (lambda m: m.encoder.layers.pop(0), True),
}


@pytest.mark.parametrize("name", LATE_CHANGES)
def test_a_change_after_the_first_update_is_never_bypassed(name):
    (stock, fused), (change, whole) = pair(), LATE_CHANGES[name]
    assert_same_update(stock, fused, make_sample(), True)
    change(stock)
    change(fused)
    assert_same_update(stock, fused, make_sample(), whole)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (MultiheadAttention, "forward"),
        (MultiheadAttention, "apply_sparse_mask"),
        (torch.nn.LayerNorm, "forward"),
        (TransformerEncoderLayerBase, "forward"),
        (TransformerEncoderLayerBase, "residual_connection"),
        (TransformerEncoderBase, "forward"),
        (TransformerEncoderBase, "forward_scriptable"),
        (TransformerEncoderBase, "forward_embedding"),
        (TransformerDecoderBase, "extract_features_scriptable"),
        (TransformerDecoderBase, "output_layer"),
        (TransformerModelBase, "forward"),
        (TransformerModelBase, "get_normalized_probs"),
        (LabelSmoothedCrossEntropyCriterion, "forward"),
        (LabelSmoothedCrossEntropyCriterion, "compute_loss"),
        (label_smoothed_cross_entropy, "label_smoothed_nll_loss"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_patch_of_one_of_stocks_classes_runs(owner, name, monkeypatch):
    patch(monkeypatch, owner, name)
    assert_same_update(*pair(), make_sample(), False)


def test_a_class_that_is_patched_after_the_first_update_runs(monkeypatch):
    stock, fused = pair()
    assert_same_update(stock, fused, make_sample(), True)
    patch(monkeypatch, MultiheadAttention, "forward")
    assert_same_update(stock, fused, make_sample(), False)


def test_removing_a_hook_brings_the_whole_step_back():
    stock, fused = pair()
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_same_update(stock, fused, make_sample(), False)
    assert_same_update(stock, fused, make_sample(), True)


@pytest.mark.parametrize(
    ("path", "subclass", "stock_calls"),
    [
        ("encoder.layers.0", ScaledResidual, ["encoder.layers.0.self_attn"]),
        ("encoder.layers.0", Wrapping, []),
        ("decoder", Tempered, []),
    ],
)
def test_overrides_run_and_the_rest_is_fused(path, subclass, stock_calls, stock_layer_calls):  # noqa: F811
    stock = build()
    stock.get_submodule(path).__class__ = subclass
    fused = pickle.loads(pickle.dumps(fused_copy(stock)))
    assert isinstance(fused.get_submodule(path), subclass)
    assert_same_update(stock, fused, make_sample(), False)
    assert stock_layer_calls(fused) == stock_calls


@pytest.mark.parametrize("option", ["scale_attn", "scale_heads", "scale_fc", "scale_resids"])
def test_layers_with_extra_scales_stay_stocks(option, stock_layer_calls):  # noqa: F811
    stock, fused = pair(**{option: True})
    assert_same_update(stock, fused, make_sample(), False)
    assert {name.split(".")[0] for name in stock_layer_calls(fused)} == {"decoder"}


def test_a_decoders_own_mask_is_obeyed():
    stock = build()
    stock.decoder._future_mask = torch.full((20, 20), -torch.inf).triu(3)
    assert_same_update(stock, fused_copy(stock), make_sample(), False)


def test_a_speech_model_gets_fused_layers_and_loss(stock_layer_calls):  # noqa: F811
    sizes = {"input_feat_per_channel": 6, "input_channels": 1, "conv_channels": 8, "max_source_positions": 99}
    stock, fused = pair("s2t_transformer", max_target_positions=99, **sizes)
    sample = make_sample()
    sample["net_input"].update(src_tokens=torch.randn(4, 40, 6), src_lengths=torch.tensor([40, 31, 9, 2]))
    assert_same_update(stock, fused, sample, False)
    assert not stock_layer_calls(fused) and softmax_obstacle(fused) is None
    with torch.no_grad():
        inputs, logits = sample["net_input"], []
        for model in (stock.eval(), fused.eval()):
            encoded, state = model.encoder(inputs["src_tokens"], inputs["src_lengths"]), {}
            logits += [model.decoder(inputs["prev_output_tokens"][:, :end], encoded, state)[0] for end in (1, 2, 3)][
                -1:
            ]
    assert error(logits[1], logits[0]) < 1e-5


def test_shared_layers_sum_their_gradients():
    stock = build()
    stock.encoder.layers[1] = stock.encoder.layers[0]
    stock.decoder.layers[1].encoder_attn = stock.decoder.layers[0].encoder_attn
    assert_same_update(stock, fused_copy(stock), make_sample(), False)


def test_masks_that_spans_cannot_express_run_stocks_layer():
    stock, fused = pair()
    sample = make_sample()
    sample["net_input"]["src_tokens"][0, 2] = sample["net_input"]["prev_output_tokens"][1, 3] = PAD
    assert_same_outputs(stock, fused, sample)
    assert_same_update(stock, fused, sample, True)  # this batch alone leaves it: a target follows padding
    x, band = torch.randn(5, 2, 20), torch.full((5, 5), -torch.inf).triu(2)
    assert error(fused.encoder.layers[0](x, None, band), stock.encoder.layers[0](x, None, band)) < 1e-5
    wanted, found = (model.decoder.layers[0](x, x, self_attn_mask=band)[0] for model in (stock, fused))
    assert error(found, wanted) < 1e-5


def test_a_mask_that_is_changed_in_place_is_read_again():
    stock, fused = pair()
    x, padding = torch.randn(5, 2, 20), torch.zeros(2, 5, dtype=torch.bool)
    for column in (4, 0):
        padding[1, column] = True
        assert error(fused.encoder.layers[0](x, padding), stock.encoder.layers[0](x, padding)) < 1e-5


@pytest.mark.parametrize("whole", [True, False])
def test_dropout_repeats_with_the_seed_and_under_recomputation(whole):
    rates = {"dropout": 0.2, "attention_dropout": 0.2, "activation_dropout": 0.2}
    criterion, losses = criteria()[whole], []
    models = [fuse_model(build(checkpoint_activations=recompute, **rates)) for recompute in (False, True, False)]
    for model, seed in zip(models, (1, 1, 2), strict=True):
        torch.manual_seed(seed)
        losses.append(criterion(model, make_sample())[0])
        losses[-1].backward()
    assert losses[0] == losses[1] != losses[2]
    assert_same_gradients(models[1], models[0], 1e-6)


def test_two_batches_under_layer_drop_get_masks_of_their_own():
    model, criterion = pair(dropout=0.3, decoder_layerdrop=1e-9)[1], criteria()[1]
    assert criterion(model, make_sample())[0] != criterion(model, make_sample())[0]
    assert criterion.training_step(model) is not None


def test_checkpoint_activations_keeps_less_under_autograd():
    kept = []
    for recompute in (False, True):
        sizes, model = [], fuse_model(build(checkpoint_activations=recompute, encoder_layers=6, decoder_layers=6))
        with torch.autograd.graph.saved_tensors_hooks(lambda t, sizes=sizes: sizes.append(t.nbytes) or t, lambda t: t):
            model(**make_sample([30] * 8, [30] * 8)["net_input"])
        kept.append(sum(sizes))
    assert kept[1] < kept[0] / 4


@pytest.mark.gpu
def test_checkpoint_activations_lowers_the_peak_of_the_whole_step():
    sizes = {"encoder_layers": 6, "decoder_layers": 6, "encoder_embed_dim": 128, "decoder_embed_dim": 128}
    sizes |= {"encoder_ffn_embed_dim": 512, "decoder_ffn_embed_dim": 512}
    peaks, sample = [], make_sample([64] * 256, [64] * 256)
    for recompute in (False, True):
        model, criterion = fuse_model(build(checkpoint_activations=recompute, **sizes)).cuda().half(), criteria()[1]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        criterion(model, sample)[0].backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < peaks[0] / 2


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_follows_fp32(device):
    (stock, fused), sample = pair(device=device, activation_fn="gelu"), make_sample(device=device)
    stock_criterion, criterion = criteria()
    wanted = stock_criterion(stock, sample)[0]
    with torch.autocast(device, torch.bfloat16):
        loss = criterion(fused, sample)[0]
    (wanted + loss).backward()
    assert 0 < error(loss, wanted) < 1e-2
    assert_same_gradients(fused, stock, 0.1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", ["whole step", "layers", "stock criterion"])
def test_bad_ids_and_long_sentences_are_refused_and_training_goes_on(path, device):
    stock, fused = pair(device=device, max_source_positions=8, max_target_positions=9, decoder_learned_pos=True)
    if path == "layers":
        fused.register_forward_hook(lambda *_: None)
    criterion = criteria()[path != "stock criterion"]
    fields = {"src_tokens": "source", "prev_output_tokens": "target"} | (
        {} if path == "stock criterion" else {"target": "target"}
    )
    for field, side in fields.items():
        for token in (VOCABULARY, -3, 2**32 + 5):
            sample = make_sample(device=device)
            sample["net_input"].get(field, sample["target"])[0, 1] = token
            with pytest.raises(UserError, match=f"{side} token id {token} is outside the vocabulary of {VOCABULARY}"):
                criterion(fused, sample)
    for lengths, side in ((((9,), (3,)), "source"), (((3,), (10,)), "target")):
        with pytest.raises(UserError, match=f"a {side} sentence has .* --max-{side}-positions"):
            criterion(fused, make_sample(*lengths, device=device))
    assert_same_update(stock, fused, make_sample((8, 2), (9, 2), device=device), path != "layers")


def test_target_sinusoids_grow_as_in_stock():
    stock, fused = pair(max_target_positions=4)
    for length in (3, 40, 5):
        assert_same_update(stock, fused, make_sample((3, 2), (length, 2)), True)


@pytest.mark.parametrize("fused_model", [True, False])
@pytest.mark.parametrize(
    "settings",
    [{"label_smoothing": 0.0}, {"sentence_avg": True}, {"ignore_prefix_size": 2, "report_accuracy": True}],
    ids=str,
)
def test_criterion_options_act_as_in_stock(settings, fused_model):
    stock, fused = pair() if fused_model else (build(), build())
    sample = make_sample([6] * 30, list(range(1, 31)))
    assert_same_update(stock, fused, sample, fused_model, **settings)
    wanted, found = (
        criterion(model, sample, reduce=False)
        for criterion, model in zip(criteria(**settings), (stock, fused), strict=True)
    )
    assert error(found[0], wanted[0]) < 1e-5
    assert error(found[2]["nll_loss"], wanted[2]["nll_loss"]) < 1e-5


@pytest.mark.parametrize("reduce", [True, False])
def test_plain_cross_entropy_keeps_its_own_log(reduce):
    (stock, fused), sample = pair(), make_sample()
    stock_criterion, criterion = (CrossEntropyCriterion(make_task(), False) for _ in range(2))
    assert fuse_criterion(criterion) and criterion.training_step(fused) is not None
    wanted, found = stock_criterion(stock, sample, reduce), criterion(fused, sample, reduce)
    assert error(found[0], wanted[0]) < 1e-5
    assert list(found[2]) == list(wanted[2])


def test_a_subclass_of_the_fused_criterion_has_its_loss_run():
    class Halved(LSLabelSmoothedCrossEntropyCriterion):
        def compute_loss(self, *args, **kwargs):
            return tuple(value / 2 for value in super().compute_loss(*args, **kwargs))

    (stock, fused), sample = pair(), make_sample()
    assert error(2 * Halved(make_task(), False, 0.1)(fused, sample)[0], criteria()[0](stock, sample)[0]) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_a_packed_sample_needs_no_tensor_on_the_device(device):
    (stock, fused), (stock_criterion, criterion) = pair(device=device), criteria()
    sample, wanted = make_sample(), stock_criterion(stock, make_sample(device=device))[0]
    sample["lsaccel_batch"] = criterion.packed(fused, sample)
    assert criterion.training_step(fused) is not None and sample["lsaccel_batch"] is not None
    assert error(criterion(fused, sample)[0], wanted) < 1e-5
    fused.decoder.layers[0].fc1.register_forward_hook(lambda *_: None)
    assert error(criterion(fused, sample)[0], wanted) < 1e-5
