"""The whole step and the general path, on the references, against float64 autograd."""

import copy
import functools

import pytest
import torch

from lsaccel.engine.batch.packing import Packing, capacity_for
from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.params.flat import flatten
from lsaccel.engine.run import loss as head
from lsaccel.engine.run.cross_entropy import cross_entropy
from lsaccel.engine.run.parts import run_embedding, run_stack
from lsaccel.errors import UserError
from lsaccel.ops.cross_entropy import Smoothing
from tests.support.backends import relative_error
from tests.support.plain_model import EPSILON, PAD, PlainModel, gradients, sentences

EXACT = 1e-10
BATCH = sentences([5, 1, 9, 33], [7, 3, 1, 12])
OTHER = sentences([4, 40], [31, 2], seed=1)
SHAPES = [
    {},
    {"pre_norm": False, "final_norm": False},
    {"pre_norm": False, "tied": False, "activation": "gelu", "embedding_norm": True},
    {"final_norm": False, "width": 21, "heads": 3, "recompute": True},
    {"encoder": False},
]


def packed(batch, model=None):
    source = None if model is not None and model.encoder is None else batch[0]
    return pack_batch(source, *batch[1:], PAD)


def by_autograd(model, *batches):
    plain = copy.deepcopy(model)
    plain.zero_grad()
    loss = sum(plain(*batch) for batch in batches)
    loss.backward()
    return loss.item(), gradients(plain)


def general_path(model, source, previous, target):
    def run(half, ids, causal, memory=None, source_packing=None):
        packing = Packing.on_device(*ids.shape, ids.device, ids == PAD)
        positions = packing.pack((ids != PAD).cumsum(1) - 1, -1)
        x = run_embedding(
            functools.partial(model.describe_embedding, half), packing.pack(ids, -1), positions, training=True
        )
        cross = None if memory is None else packing.cross_spans(ids.device, source_packing)
        describe = functools.partial(model.describe_stack, half)
        return run_stack(
            describe, x, packing.self_spans(ids.device, causal), training=True, memory=memory, cross_spans=cross
        ), packing

    features, packing = run(
        model.decoder, previous, True, *(run(model.encoder, source, False) if model.encoder else ())
    )
    logits = model.projection(packing.unpack(features)).flatten(0, 1)
    return cross_entropy(logits, target.flatten(), Smoothing.over_all(EPSILON, logits.shape[1]), PAD)[0].sum()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("path", ["step", "general"])
def test_loss_and_gradients_equal_autograd(shape, path):
    model = PlainModel(**shape).double()
    expected_loss, expected = by_autograd(model, BATCH)
    if path == "step":
        flatten(model).gradients.fill_(torch.nan)
        loss, _ = model.step()(packed(BATCH, model))
    else:
        loss = general_path(model, *BATCH)
    (3 * loss).backward()
    assert loss.item() == pytest.approx(expected_loss, rel=EXACT)
    assert relative_error(gradients(model), 3 * expected) < EXACT


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_backward_uses_the_masks_of_forward(shape, recompute):
    model = PlainModel(**shape, dropout=0.3, recompute=recompute).double()
    step, values = model.step(), flatten(model).values
    direction = torch.randn_like(values)
    for half in (model.encoder, model.decoder):
        flatten(model).view(direction, half.table.weight)[PAD] = 0

    def loss_at(distance):
        values.add_(direction, alpha=distance)
        torch.manual_seed(5)
        return step(packed(BATCH))[0]

    loss_at(0.0).backward()
    slope = (loss_at(1e-7).item() - loss_at(-2e-7).item()) / 2e-7
    assert flatten(model).gradients.dot(direction).item() == pytest.approx(slope, rel=1e-5)


def test_two_forwards_before_a_backward():
    model = PlainModel().double()
    step = model.step()
    (step(packed(BATCH))[0] + step(packed(OTHER))[0]).backward()
    assert relative_error(gradients(model), by_autograd(model, BATCH, OTHER)[1]) < EXACT


def test_adds_to_gradients_that_autograd_left():
    model = PlainModel().double()
    model(*OTHER).backward()
    model.step()(packed(BATCH))[0].backward()
    assert relative_error(gradients(model), by_autograd(model, BATCH, OTHER)[1]) < EXACT


def test_logits_in_slices_give_the_same_gradients(monkeypatch):
    monkeypatch.setattr(head, "MOST_KEPT_LOGITS", 37 * 24)
    monkeypatch.setattr(head, "KEPT_LOGITS_PER_WEIGHT", 0)
    model = PlainModel().double()
    loss, _ = model.step()(packed(OTHER))
    loss.backward()
    expected_loss, expected = by_autograd(model, OTHER)
    assert loss.item() == pytest.approx(expected_loss, rel=EXACT)
    assert relative_error(gradients(model), expected) < EXACT


def test_follows_parameters_that_move_or_freeze():
    model = PlainModel()
    step = model.step()
    step(packed(BATCH))[0].backward()
    model.double().zero_grad()
    frozen = [model.decoder.table.weight, model.encoder.layers[0].own.k.weight]
    for parameter in frozen:
        parameter.requires_grad_(False)
    step(packed(BATCH))[0].backward()
    assert [parameter.grad for parameter in frozen] == [None, None]
    assert relative_error(gradients(model), by_autograd(model, BATCH)[1]) < EXACT


@pytest.mark.parametrize("tied", [False, True])
def test_gradients_reported_ready_are_final(tied):
    model = PlainModel(tied=tied)
    step, flat, seen = model.step(), flatten(model), []
    step.on_gradients_ready = lambda end: seen.append(flat.gradients[:end].clone())
    step(packed(BATCH))[0].backward()
    assert len({len(front) for front in seen}) == 6
    assert all(torch.equal(front, flat.gradients[: len(front)]) for front in seen)


def test_the_summed_loss_of_15000_tokens_is_finite_in_fp16():
    model, batch = PlainModel(width=8, depth=1, vocabulary=200), sentences([2] * 500, [30] * 500, vocabulary=200)
    expected = model(*batch).item()
    loss, _ = model.half().step()(packed(batch))
    assert expected > torch.finfo(torch.float16).max
    assert loss.item() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize("token", [-1, 37, 1 << 32])
def test_ids_outside_the_vocabulary_are_refused(part, token):
    batch = [ids.clone() for ids in BATCH]
    batch[part][3, 0] = token
    with pytest.raises(UserError, match=f"token id {token} is outside the vocabulary of 37"):
        PlainModel().step()(packed(batch))


def test_sentence_longer_than_the_position_table_is_refused():
    with pytest.raises(UserError, match="33 tokens, but the model has 32 positions"):
        PlainModel(longest=32).step()(packed(BATCH))


def test_target_without_an_input_cannot_be_packed():
    target = BATCH[2].clone()
    target[2, 5] = 4
    assert pack_batch(*BATCH[:2], target, PAD) is None


def test_capacities_waste_little():
    assert all(0 <= capacity_for(tokens) - tokens < max(33, tokens / 32) for tokens in range(40_000))


def test_a_weight_that_is_computed_from_a_parameter_trains_it():
    def run(loss_of):
        model = PlainModel().double()
        expand = model.decoder.layers[0].expand
        expand.original = expand.weight
        del expand.weight
        expand.weight = 2 * expand.original
        loss_of(model).backward()
        return gradients(model)

    assert relative_error(run(lambda model: model.step()(packed(BATCH))[0]), run(lambda model: model(*BATCH))) < EXACT
