"""Frozen weights lie outside the flat buffers, and the backward pass stops above them."""

import copy

import pytest
import torch

from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.blocks.linear import Linear
from lsaccel.engine.backend import ReferenceBackend
from lsaccel.engine.batch.packing import Packing
from lsaccel.engine.batch.tokens import Features, PackedBatch, pack_batch
from lsaccel.engine.params import frozen
from lsaccel.engine.params.flat import flatten, flatten_by_type
from lsaccel.engine.run.stage import TrainingStep
from lsaccel.ops.contract import Parameter
from lsaccel.ops.cross_entropy import Smoothing
from tests.support.backends import relative_error
from tests.support.plain_model import EPSILON, PAD, PlainModel, gradients, sentences

BATCH = sentences([5, 1, 9], [7, 3, 12])


def train_only(model, *prefixes):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(prefixes))
    return model


def exact_gradients(model):
    plain = copy.deepcopy(model).cpu().double()
    plain.zero_grad()
    plain(*BATCH).backward()
    return gradients(plain)


@pytest.mark.parametrize("graphs", [True, False])
@pytest.mark.parametrize("pre_norm", [True, False])
@pytest.mark.parametrize(
    ("trained", "layers_run_backward"),
    [
        ("decoder.", 3),
        ("decoder.layers.2.expand", 1),
        ("decoder.layers.1.cross.k", 3),
        ("encoder.layers.2.contract", 4),
        ("encoder.layers.0.own.norm", 6),
        ("projection", 0),
    ],
)
def test_the_backward_pass_stops_at_the_lowest_trained_weight(
    trained, layers_run_backward, pre_norm, graphs, graph_device, monkeypatch
):
    model = train_only(PlainModel(depth=3, tied=False, pre_norm=pre_norm).to(graph_device), trained)
    ran, backward = set(), FeedForward.backward
    monkeypatch.setattr(FeedForward, "backward", lambda self, *args: ran.add(self.norm) or backward(self, *args))
    model.step(graphs=graphs)(pack_batch(*BATCH, PAD))[0].backward()
    assert relative_error(gradients(model), exact_gradients(model)) < 1e-4
    assert len(ran) == layers_run_backward
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())


def test_a_frozen_product_keeps_no_input():
    x, weight = torch.randn(3, 4), torch.randn(5, 4)
    saved = [Linear(Parameter(weight, trains)).forward_saving(ReferenceBackend(), x)[1] for trains in (True, False)]
    assert saved[0] is x and saved[1] is None


@pytest.mark.parametrize("trained", ["decoder.", ""])
def test_the_keys_and_values_pass_no_gradient_to_a_frozen_encoder(trained, monkeypatch):
    model, made, backward = train_only(PlainModel(tied=False), trained), [], Linear.backward
    monkeypatch.setattr(Linear, "backward", lambda *args, **kw: made.append(backward(*args, **kw)) or made[-1])
    model.step(graphs=False)(pack_batch(*BATCH, PAD))[0].backward()
    assert sum(gradient is None for gradient in made) == bool(trained)


def test_frozen_weights_take_no_room_in_the_flat_buffers():
    model = train_only(PlainModel(width=32, tied=False), "decoder.layers.0.expand.weight")
    assert len(flatten(model).gradients) == model.decoder.layers[0].expand.weight.numel()


def test_a_frozen_weight_is_cast_once_and_again_after_any_write(graph_device, monkeypatch):
    model = train_only(PlainModel(tied=False).to(graph_device), "decoder.norm")
    step, casts, copy_all = model.step(), [], frozen.foreach_copy
    monkeypatch.setattr(frozen, "foreach_copy", lambda *args: casts.append(1) or copy_all(*args))

    def loss(step):
        with torch.autocast(graph_device.type, torch.bfloat16):
            return step(pack_batch(*BATCH, PAD))[0].item()

    before = loss(step)
    assert loss(step) == before and len(casts) == 1
    model.encoder.layers[0].expand.weight.data += 0.5  # leaves the tensor's version as it was
    assert before != loss(step) == loss(copy.deepcopy(model).step())


def test_fp32_weights_train_beside_frozen_ones_in_16_bits(graph_device):
    model = train_only(PlainModel(tied=False).to(graph_device, torch.bfloat16), "encoder.layers.0.expand")
    model.encoder.layers[0].expand.float()
    with torch.autocast(graph_device.type, torch.bfloat16):
        loss, _ = model.step()(pack_batch(*BATCH, PAD))
    loss.backward()
    assert [flat.values.dtype for flat in flatten_by_type(model)] == [torch.float32]
    assert relative_error(gradients(model), exact_gradients(model)) < 0.15


@pytest.mark.parametrize("graphs", [True, False])
def test_a_step_starts_from_features_and_hands_their_gradient_on(graphs, graph_device):
    model = PlainModel(tied=False).to(graph_device)

    def describe(bind):
        whole = model.describe(bind)
        return whole._replace(encoder=whole.encoder._replace(embedding=None))

    source, encoder = BATCH[0].to(graph_device), model.encoder
    real = source != PAD
    features = 2.0 * encoder.table(source) + encoder.positions((real.cumsum(1) - 1).clamp(min=0))
    batch = PackedBatch(Features(Packing.packed(real.cpu().numpy()), features[real]), pack_batch(*BATCH, PAD).target)
    TrainingStep(model, describe, Smoothing.over_all(EPSILON, 37), graphs)(batch)[0].backward()
    assert relative_error(gradients(model), exact_gradients(model)) < 1e-4
