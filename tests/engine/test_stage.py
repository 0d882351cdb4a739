"""Stages with the user's code between them, in graphs, against float64 autograd."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from lsaccel.blocks.model import INPUT, Side
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.batch.tokens import Tokens
from lsaccel.engine.checks.snapshot import snapshot
from lsaccel.engine.graphs.capture import capturer_for
from lsaccel.engine.params.delivery import backward_in_place
from lsaccel.engine.params.flat import flatten
from lsaccel.engine.run.stage import Stage
from tests.support.backends import relative_error
from tests.support.plain_model import PAD, PlainModel, gradients, sentences

CLOSE = 1e-5
BATCHES = [sentences([5, 1, 9, 33], [7, 3, 1, 12]), sentences([4, 40], [31, 60], seed=1), sentences([3], [2], seed=2)]


class Staged:
    """The model's encoder from ids, an adapter, and its decoder from features."""

    def __init__(self, model, graphs=True, taps=(), linked=False):
        self.model, self.device = model, model.projection.weight.device
        self.encoder = Stage("source", functools.partial(self._describe, model.encoder), taps, linked=linked)
        self.decoder = Stage("target", functools.partial(self._describe, model.decoder), linked=linked)
        self.encoder.graphs = self.decoder.graphs = graphs

    def _describe(self, half, bind):
        embedding = self.model.describe_embedding(half, bind) if half is self.model.encoder else None
        return Side(embedding, self.model.describe_stack(half, bind))

    def encode(self, source, drops=False):
        packing = Packing.packed((source != PAD).numpy())
        self.encoder.follow(snapshot(self.model))
        tokens = Tokens.pack(packing, source.numpy())
        return self.encoder(tokens, packing, self.device, causal=False, drops=drops), packing

    def __call__(self, source, previous, target, drops=False):
        (memory, _), source_packing = self.encode(source, drops)
        previous, half = previous.to(self.device), self.model.decoder
        packing = Packing.on_device(*previous.shape, self.device, previous == PAD)
        x = 2.0 * half.table(previous) + half.positions(((previous != PAD).cumsum(1) - 1).clamp(min=0))
        self.decoder.follow(snapshot(self.model))
        arguments = {"causal": True, "drops": drops, "memory": memory.mul_(2).tanh(), "source": source_packing}
        features, _ = self.decoder(packing.pack(x), packing, self.device, **arguments)
        return loss_of(self.model, packing.unpack(features), target)

    @property
    def replays(self):
        return self.encoder.replays + self.decoder.replays


def loss_of(model, features, target):
    logits = model.projection(features).flatten(0, 1)
    target = target.flatten().to(logits.device)
    return torch.nn.functional.cross_entropy(logits, target, ignore_index=PAD, reduction="sum")


def by_autograd(model, *batches):
    plain, total = copy.deepcopy(model).double().cpu(), 0
    plain.zero_grad()
    for source, previous, target in batches:
        memory = (2 * plain._run(plain.encoder, source, False, None, None)).tanh()
        total = total + loss_of(plain, plain._run(plain.decoder, previous, True, memory, source != PAD), target)
    total.backward()
    return total.item(), gradients(plain)


@pytest.mark.parametrize("shape", [{}, {"pre_norm": False, "final_norm": False}, {"recompute": True}], ids=str)
def test_batches_in_any_order_give_autograds_gradients(shape, graph_device):
    model = PlainModel(**shape).to(graph_device)
    staged = Staged(model)
    for index in (0, 1, 0, 2, 1):
        model.zero_grad()
        loss = staged(*BATCHES[index])
        loss.backward()
        wanted_loss, wanted = by_autograd(model, BATCHES[index])
        assert loss.item() == pytest.approx(wanted_loss, rel=CLOSE)
        assert relative_error(gradients(model), wanted) < CLOSE
    assert staged.replays == 10


def test_a_batch_of_a_known_capacity_captures_nothing(graph_device):
    staged = Staged(PlainModel().to(graph_device))
    staged(*BATCHES[0]).backward()
    seconds = capturer_for(graph_device).seconds
    staged(*sentences([20, 20, 2], [9, 9, 16], seed=5)).backward()
    assert capturer_for(graph_device).seconds == seconds > 0


def test_several_forward_passes_kept_outputs_and_unused_ones(graph_device):
    model = PlainModel().to(graph_device)
    staged = Staged(model)
    (kept, _), _ = staged.encode(BATCHES[0][0])  # never reaches a loss
    value = kept.detach().clone()
    losses = [staged(*batch) for batch in BATCHES]
    (losses[0] + losses[2]).backward()
    first = model.encoder.norm.weight.grad
    before = first.clone()
    model.encoder.norm.weight.grad = None
    losses[1].backward()
    assert torch.equal(first, before) and torch.equal(kept, value) and staged.replays == 7
    model.encoder.norm.weight.grad += first
    assert relative_error(gradients(model), by_autograd(model, *BATCHES)[1]) < CLOSE


@pytest.mark.parametrize("linked", [False, True])
def test_autograd_grad_hooks_and_a_second_backward_pass_with_the_same_masks(linked, graph_device):
    model, seen = PlainModel(dropout=0.2).to(graph_device), []
    staged, weight = Staged(model, linked=linked), model.encoder.layers[0].own.q.weight
    weight.register_hook(seen.append)
    loss = staged(*BATCHES[0], drops=True)
    (first,) = torch.autograd.grad(loss, weight, retain_graph=True)
    assert all(parameter.grad is None for parameter in model.parameters())
    staged(*BATCHES[1], drops=True)  # takes over the slot
    loss.backward()
    assert torch.equal(weight.grad, first) and len(seen) == 2


@pytest.mark.parametrize("batch", BATCHES)
def test_a_second_backward_pass_gives_the_replayed_ones_bits(batch, graph_device):
    model = PlainModel(dropout=0.2).to(graph_device)
    loss = Staged(model)(*batch, drops=True)
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


def test_graphs_and_plain_launches_draw_the_same_masks(graph_device):
    results = []
    for graphs, seed in ((True, 1), (False, 1), (True, 2)):
        model = PlainModel(dropout=0.2).to(graph_device)
        torch.manual_seed(seed)
        Staged(model, graphs)(*BATCHES[0], drops=True).backward()
        results.append(gradients(model))
    assert relative_error(results[0], results[1]) < CLOSE < 0.1 < relative_error(results[0], results[2])


@pytest.mark.parametrize("pre_norm", [False, True])
def test_taps_carry_gradients_from_their_first_use(pre_norm, graph_device):
    models = [PlainModel(pre_norm=pre_norm).to(graph_device) for _ in range(2)]
    stages = [
        Staged(model, graphs, [INPUT, (0, 0), (1, 1)]) for model, graphs in zip(models, (True, False), strict=True)
    ]
    for uses_output, uses_taps in ((True, False), (True, True), (False, True), (True, False)):
        for model, staged in zip(models, stages, strict=True):
            model.zero_grad()
            (output, taps), _ = staged.encode(BATCHES[0][0])
            sum([output.sin().sum()] * uses_output + [taps.cos().sum()] * uses_taps).backward()
        assert relative_error(gradients(models[0]), gradients(models[1])) < CLOSE
    assert stages[0].replays == 4


def test_a_nan_in_one_batch_does_not_reach_a_smaller_one(graph_device):
    model = PlainModel().to(graph_device)
    staged = Staged(model)
    saved = model.decoder.positions.weight.detach().clone()
    model.decoder.positions.weight.data.fill_(torch.nan)
    staged(*BATCHES[1]).backward()
    model.decoder.positions.weight.data.copy_(saved)
    model.zero_grad()
    staged(*BATCHES[0]).backward()
    assert relative_error(gradients(model), by_autograd(model, BATCHES[0])[1]) < CLOSE


def test_updated_moved_and_frozen_weights_are_followed(graph_device):
    model = PlainModel().to(graph_device)
    staged, own = Staged(model), model.decoder.layers[1].own
    changes = [
        lambda: own.k.weight.data.mul_(2),
        lambda: setattr(own.v.weight, "data", own.v.weight.data * 3),
        lambda: own.q.bias.requires_grad_(False),
        lambda: setattr(own, "out", torch.nn.Linear(24, 24).to(graph_device)),
        lambda: setattr(model, "activation", "gelu"),
    ]
    staged(*BATCHES[0]).backward()
    for change in changes:
        change()
        for _ in range(2):
            model.zero_grad()
            replays = staged.replays
            staged(*BATCHES[0]).backward()
            assert relative_error(gradients(model), by_autograd(model, BATCHES[0])[1]) < CLOSE
        assert staged.replays == replays + 2


@pytest.mark.parametrize("linked", [False, True])
def test_a_weight_that_changes_before_the_backward_pass_is_autograds_error(linked, graph_device):
    model = PlainModel().to(graph_device)
    loss = Staged(model, linked=linked)(*BATCHES[0])
    with torch.no_grad():
        model.encoder.layers[0].expand.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("options", [{"graphs": False}, {}, {"linked": True}], ids=str)
def test_a_second_derivative_is_an_error_even_under_a_frozen_head(options, graph_device):
    model = PlainModel().to(graph_device)
    (output, _), _ = Staged(model, **options).encode(BATCHES[0][0])
    weight = model.encoder.layers[0].expand.weight
    (gradient,) = torch.autograd.grad(output.sum(), weight, create_graph=True)
    penalty = gradient.square().sum() + weight.sum()
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        torch.autograd.grad(penalty, model.encoder.norm.weight, retain_graph=True)
    with pytest.raises(RuntimeError, match="cannot be differentiated twice"):
        penalty.backward()


def test_checkpointing_keeps_no_slot(graph_device):
    model = PlainModel().to(graph_device)
    staged = Staged(model)
    checkpoint(staged, *BATCHES[0], use_reentrant=False).backward()
    assert staged.replays == 0 and relative_error(gradients(model), by_autograd(model, BATCHES[0])[1]) < CLOSE


def test_inference_mode_then_training_and_autocast(graph_device):
    model = PlainModel(activation="gelu").to(graph_device)
    staged, (wanted_loss, wanted) = Staged(model), by_autograd(model, BATCHES[0])
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            assert staged(*BATCHES[0]).item() == pytest.approx(wanted_loss, rel=CLOSE)
    with torch.autocast(graph_device.type, torch.bfloat16):
        loss = staged(*BATCHES[0])
    loss.backward()
    assert staged.replays == 6 and CLOSE < relative_error(gradients(model), wanted) < 4e-2


def test_padding_between_tokens_has_no_padded_packing():
    assert Packing.padded(np.array([[True, False, True]])) is None


@pytest.mark.parametrize("hooked", [False, True])
def test_a_trainers_backward_passes_fill_the_flat_buffer_unless_a_hook_is_watching(hooked, graph_device):
    model, seen = PlainModel().to(graph_device), []
    model.encoder.layers[1].own.k.weight.requires_grad_(False)
    flat, staged, weight = flatten(model), Staged(model, linked=True), model.encoder.layers[0].expand.weight
    if hooked:
        weight.register_post_accumulate_grad_hook(seen.append)
    for _ in range(2):
        model.zero_grad()
        flat.gradients.fill_(torch.nan)
        scale = torch.ones((), device=graph_device, requires_grad=True)  # a leaf that is no parameter
        backward_in_place(scale * (staged(*BATCHES[0]) + staged(*BATCHES[1])))
        last = staged(*BATCHES[2])
        backward_in_place(checkpoint(torch.clone, last, use_reentrant=True))
        assert scale.grad.item() == pytest.approx(by_autograd(model, *BATCHES[:2])[0], rel=CLOSE)
        assert relative_error(gradients(model), by_autograd(model, *BATCHES)[1]) < CLOSE
    assert (weight.grad.data_ptr() == flat.view(flat.gradients, weight).data_ptr()) != hooked
    assert len(seen) == 4 * hooked and model.encoder.layers[1].own.k.weight.grad is None
