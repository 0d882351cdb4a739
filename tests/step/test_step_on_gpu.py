"""The step on real kernels, with and without CUDA graphs."""

import copy
import gc
import random

import pytest
import torch

from lsaccel.engine import passes
from lsaccel.engine.batch import capacity_for, pack_batch
from lsaccel.engine.flat import flatten
from tests.support.backends import relative_error
from tests.support.plain_model import PAD, PlainModel, gradients, sentences

pytestmark = pytest.mark.gpu

SIZE = {"width": 128, "heads": 2, "vocabulary": 1000, "activation": "gelu"}
# A dozen roundings in a row, each of 2^-24, 2^-11 or 2^-8.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def batch_of(count, seed=0):
    rng = random.Random(seed)
    return sentences(*([rng.randint(1, 60) for _ in range(count)] for _ in range(2)), SIZE["vocabulary"], seed)


def backward(step, batch, seed=0):
    torch.manual_seed(seed)
    loss, _ = step(pack_batch(*batch, PAD))
    loss.backward()
    return loss.item()


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("pre_norm", [False, True])
def test_sixteen_micro_batches_give_the_gradient_of_their_union(dtype, graphs, pre_norm):
    model = PlainModel(**SIZE, pre_norm=pre_norm).to("cuda", dtype)
    twin, step = copy.deepcopy(model).double(), model.step(graphs=graphs)
    for seed, count in enumerate([9, 2, 9, 14, 1, 5, 2, 9] * 2):
        batch = batch_of(count, seed % 8)
        expected = twin(*(ids.cuda() for ids in batch))
        expected.backward()
        assert backward(step, batch) == pytest.approx(expected.item(), rel=TOLERANCES[dtype])
    assert step.replays == (16 if graphs else 0)
    assert relative_error(gradients(model), gradients(twin)) < TOLERANCES[dtype]


@pytest.mark.parametrize("shape", [{}, {"recompute": True, "tied": False, "embedding_norm": True}], ids=str)
@pytest.mark.parametrize("segmented", [False, True])
def test_replayed_and_plain_steps_give_the_same_bits(shape, segmented):
    model = PlainModel(**SIZE, **shape, dropout=0.1).to("cuda", torch.float16)
    step, ends = model.step(), []
    step.on_gradients_ready = ends.append if segmented else None
    for seed, count in enumerate([20, 3, 20, 40, 3]):
        results = []
        for step.graphs in (True, False):
            model.zero_grad()
            flatten(model).gradients.fill_(torch.nan)
            results.append((backward(step, batch_of(count), seed), gradients(model)))
        assert results[0][0] == results[1][0]
        assert torch.equal(results[0][1], results[1][1])
    assert step.replays == 5
    assert len(ends) == (60 if segmented else 0)


def test_long_and_short_sentences_of_one_capacity_have_graphs_of_their_own():
    model = PlainModel(**SIZE, longest=600).to("cuda", torch.float16)
    step = model.step()
    for lengths in ([[50] * 12] * 2, [[600]] * 2, [[300, 300], [550, 50]], [[50] * 12] * 2):
        batch = sentences(*lengths, SIZE["vocabulary"])
        model.zero_grad()
        twin = copy.deepcopy(model).double()
        twin(*(ids.cuda() for ids in batch)).backward()
        backward(step, batch)
        assert relative_error(gradients(model), gradients(twin)) < TOLERANCES[torch.float16]
    assert step.replays == 4


def test_each_replay_draws_new_masks():
    step = PlainModel(**SIZE, dropout=0.1).to("cuda", torch.float16).step()
    losses = [backward(step, batch_of(8), seed) for seed in (0, 1, 0)]
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_forwards_before_a_backward_with_graphs(order):
    model = PlainModel(**SIZE).cuda()
    twin, step, batches = copy.deepcopy(model).double(), model.step(), [batch_of(6, 1), batch_of(6, 2)]
    losses = [step(pack_batch(*batch, PAD))[0] for batch in batches]
    for index in order:
        losses[index].backward()
        twin(*(ids.cuda() for ids in batches[index])).backward()
    assert step.replays == 1
    assert relative_error(gradients(model), gradients(twin)) < TOLERANCES[torch.float32]


def test_graph_memory_is_counted_and_given_back():
    model = PlainModel(**SIZE).to("cuda", torch.float16)
    step = model.step()
    backward(step, batch_of(200))
    held, reserved = step.graph_memory(), torch.cuda.memory_reserved()
    assert held > 0
    step.reset()
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - held


def test_graphs_follow_parameters_that_move():
    model = PlainModel(**SIZE).to("cuda", torch.float16)
    step, batch = model.step(), batch_of(6)
    backward(step, batch)
    model.float().zero_grad()
    twin = copy.deepcopy(model).double()
    twin(*(ids.cuda() for ids in batch)).backward()
    backward(step, batch)
    assert relative_error(gradients(model), gradients(twin)) < TOLERANCES[torch.float32]


def test_batches_that_fit_still_train_when_the_largest_allowed_would_not(monkeypatch):
    batch, loss = batch_of(20), passes.cross_entropy_forward
    fits = capacity_for(max(int((ids != PAD).sum()) for ids in batch))

    def run_out_above_what_fits(backend, logits, *args):
        if len(logits) > fits:
            torch.empty(1 << 50, device="cuda")
        return loss(backend, logits, *args)

    monkeypatch.setattr(passes, "cross_entropy_forward", run_out_above_what_fits)
    step = PlainModel(**SIZE).to("cuda", torch.float16).step(max_tokens=fits + 100)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        backward(step, batch)
    replayed = backward(step, batch)
    assert step.replays == 1
    step.graphs = False
    assert backward(step, batch) == replayed
