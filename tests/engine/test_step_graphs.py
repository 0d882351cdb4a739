"""The whole step in graphs: the stand-in's on the CPU, and real ones on a GPU."""

import copy
import gc
import random

import pytest
import torch

from lsaccel.engine.batch.packing import capacity_for
from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.graphs.capture import capturer_for
from lsaccel.engine.graphs.slots import MOST_SLOTS
from lsaccel.engine.params.flat import flatten
from lsaccel.engine.run import loss as head
from lsaccel.engine.run import replayed
from tests.support.backends import relative_error
from tests.support.plain_model import PAD, PlainModel, gradients, sentences

ON_GPU = torch.cuda.is_available()
SIZE = {"width": 128 if ON_GPU else 16, "heads": 2, "vocabulary": 1000 if ON_GPU else 50, "activation": "gelu"}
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
def test_sixteen_micro_batches_give_the_gradient_of_their_union(dtype, graphs, pre_norm, graph_device):
    model = PlainModel(**SIZE, pre_norm=pre_norm).to(graph_device, dtype)
    plain, step = copy.deepcopy(model).double(), model.step(graphs=graphs)
    for seed, count in enumerate([9, 2, 9, 14, 1, 5, 2, 9] * 2):
        batch = batch_of(count, seed % 8)
        expected = plain(*(ids.to(graph_device) for ids in batch))
        expected.backward()
        assert backward(step, batch) == pytest.approx(expected.item(), rel=TOLERANCES[dtype])
    assert step.replays == (16 if graphs else 0)
    assert relative_error(gradients(model), gradients(plain)) < TOLERANCES[dtype]


@pytest.mark.parametrize("shape", [{}, {"recompute": True, "tied": False, "embedding_norm": True}], ids=str)
@pytest.mark.parametrize("segmented", [False, True])
def test_replayed_and_plain_steps_give_the_same_bits(shape, segmented, graph_device):
    model = PlainModel(**SIZE, **shape, dropout=0.1).to(graph_device, torch.float16)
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


def test_long_and_short_sentences_of_one_capacity_have_graphs_of_their_own(monkeypatch, graph_device):
    model = PlainModel(**SIZE, longest=600).to(graph_device, torch.float16)
    step, recorded, side_pass = model.step(), [], replayed._to_record

    def note(plan, job, capturer, buffers, side, variant, shape):
        recorded.append((side, shape.long, shape.long_cross))
        return side_pass(plan, job, capturer, buffers, side, variant, shape)

    monkeypatch.setattr(replayed, "_to_record", note)
    for lengths in ([[50] * 12] * 2, [[600]] * 2, [[300, 300], [550, 50]], [[50] * 12] * 2):
        batch = sentences(*lengths, SIZE["vocabulary"])
        model.zero_grad()
        plain = copy.deepcopy(model).double()
        plain(*(ids.to(graph_device) for ids in batch)).backward()
        backward(step, batch)
        assert relative_error(gradients(model), gradients(plain)) < TOLERANCES[torch.float16]
    assert step.replays == 4
    # Each side's first graph sizes its pool. The third batch's targets are short, and its sources long.
    short, long = [(0, False, False)] * 2 + [(1, False, False)] * 2, [(0, True, False), (1, True, True)]
    assert recorded == [*short, *long, (1, False, True)]


def test_each_replay_draws_new_masks(graph_device):
    step = PlainModel(**SIZE, dropout=0.1).to(graph_device, torch.float16).step()
    losses = [backward(step, batch_of(8), seed) for seed in (0, 1, 0)]
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_forwards_before_a_backward_with_graphs(order, graph_device):
    model = PlainModel(**SIZE).to(graph_device)
    plain, step, batches = copy.deepcopy(model).double(), model.step(), [batch_of(6, 1), batch_of(6, 2)]
    losses = [step(pack_batch(*batch, PAD))[0] for batch in batches]
    for index in order:
        losses[index].backward()
        plain(*(ids.to(graph_device) for ids in batches[index])).backward()
    assert step.replays == 2
    assert relative_error(gradients(model), gradients(plain)) < TOLERANCES[torch.float32]


@pytest.mark.gpu
def test_graph_memory_is_counted_and_given_back():
    graph_device = torch.device("cuda", 0)
    model = PlainModel(**SIZE).to(graph_device, torch.float16)
    step = model.step()
    backward(step, batch_of(200))
    held, reserved = capturer_for(graph_device).idle_bytes(), torch.cuda.memory_reserved()
    assert held > 0
    step.reset()
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - held


def test_graphs_follow_parameters_that_move(graph_device):
    model = PlainModel(**SIZE).to(graph_device, torch.float16)
    step, batch = model.step(), batch_of(6)
    backward(step, batch)
    model.float().zero_grad()
    plain = copy.deepcopy(model).double()
    plain(*(ids.to(graph_device) for ids in batch)).backward()
    backward(step, batch)
    assert relative_error(gradients(model), gradients(plain)) < TOLERANCES[torch.float32]


def test_batches_that_fit_still_train_when_the_largest_allowed_would_not(monkeypatch, graph_device):
    batch, forward = batch_of(20), head.cross_entropy_forward
    fits = capacity_for(max(int((ids != PAD).sum()) for ids in batch))

    def run_out_above_what_fits(backend, logits, *args):
        if len(logits) > fits:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        return forward(backend, logits, *args)

    monkeypatch.setattr(head, "cross_entropy_forward", run_out_above_what_fits)
    step = PlainModel(**SIZE).to(graph_device, torch.float16).step(max_tokens=fits + 100)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        backward(step, batch)
    loss = backward(step, batch)
    assert step.replays == 1
    step.graphs = False
    assert backward(step, batch) == loss


def expected_gradients(model, device, *batches):
    plain = copy.deepcopy(model).double()
    plain.zero_grad()
    sum(plain(*(ids.to(device) for ids in batch)) for batch in batches).backward()
    return plain


@pytest.mark.parametrize("pre_norm", [False, True])
def test_one_set_of_graphs_serves_every_choice_of_layer_drop(pre_norm, graph_device):
    model, batch = PlainModel(**SIZE, pre_norm=pre_norm, tied=False).to(graph_device), batch_of(5)
    step, seconds = model.step(), set()
    for kept in (([True, True], [True, True]), ([False, True], [True, False]), ([True, True], [False, False])):
        model.zero_grad()
        step(pack_batch(*batch, PAD), kept)[0].backward()
        seconds.add(capturer_for(graph_device).seconds)
        plain = copy.deepcopy(model).double()
        plain.zero_grad()
        plain(*(ids.to(graph_device) for ids in batch), kept).backward()
        assert [p.grad is None for p in model.parameters()] == [p.grad is None for p in plain.parameters()]
        assert relative_error(gradients(model), gradients(plain)) < TOLERANCES[torch.float32]
    assert len(seconds) == 1


@pytest.mark.parametrize("segmented", [False, True])
def test_autocast_trains_fp32_weights_through_a_shadow_that_follows_them(segmented, graph_device):
    model, batches = PlainModel(**SIZE).to(graph_device), [batch_of(6, 1), batch_of(3, 2)]
    step, seen = model.step(), []
    step.on_gradients_ready = (lambda end: seen.append(flatten(model).gradients[:end].clone())) if segmented else None
    for _ in range(2):
        model.zero_grad()
        for batch in batches:
            seen.clear()
            with torch.autocast(graph_device.type, torch.bfloat16):
                backward(step, batch)
        assert all(torch.equal(front, flatten(model).gradients[: len(front)]) for front in seen)
        error = relative_error(gradients(model), gradients(expected_gradients(model, graph_device, *batches)))
        assert TOLERANCES[torch.float32] < error < TOLERANCES[torch.bfloat16]
        model.decoder.layers[0].expand.weight.data.neg_()
    assert step.replays == 4 and {p.grad.dtype for p in model.parameters()} == {torch.float32}


def test_validation_is_replayed_without_dropout_and_leaves_training_alone(graph_device):
    model, batch, larger = PlainModel(**SIZE, dropout=0.3).to(graph_device), batch_of(4), batch_of(30)
    step = model.step()
    first = backward(step, batch), gradients(model)
    model.zero_grad()
    torch.manual_seed(0)
    loss, _ = step(pack_batch(*batch, PAD))
    with torch.no_grad():
        model.eval()
        for each in (batch, larger, batch):
            wanted = model(*(ids.to(graph_device) for ids in each)).item()
            assert step(pack_batch(*each, PAD))[0].item() == pytest.approx(wanted, rel=1e-5)
    loss.backward()
    assert step.replays == 5 and loss.item() == first[0] and torch.equal(gradients(model), first[1])


def test_forward_passes_beyond_the_slots_run_without_graphs_and_say_so(graph_device, caplog):
    model, batches = PlainModel(**SIZE).to(graph_device), [batch_of(2, seed) for seed in range(MOST_SLOTS + 1)]
    step = model.step()
    sum(step(pack_batch(*batch, PAD))[0] for batch in batches).backward()
    assert step.replays == MOST_SLOTS and "await their backward passes" in caplog.text
    wanted = gradients(expected_gradients(model, graph_device, *batches))
    assert relative_error(gradients(model), wanted) < TOLERANCES[torch.float32]


def test_a_loss_that_is_dropped_frees_its_slot(graph_device):
    step, batch = PlainModel(**SIZE).to(graph_device).step(), pack_batch(*batch_of(2), PAD)
    for _ in range(MOST_SLOTS + 2):
        step(batch)
    assert step.replays == MOST_SLOTS + 2


@pytest.mark.gpu
def test_a_step_runs_on_another_stream_and_survives_the_end_of_other_graphs():
    model, batch = PlainModel(**SIZE).to("cuda", torch.float16), batch_of(100)
    step = model.step()
    first = backward(step, batch), gradients(model)
    backward(PlainModel(**SIZE).to("cuda", torch.float16).step(), batch)
    gc.collect()
    torch.cuda.empty_cache()
    model.zero_grad()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert backward(step, batch) == first[0] and torch.equal(gradients(model), first[1])


@pytest.mark.parametrize("change", ["none", "batch", "seed", "mode", "weights moved", "forgotten"])
def test_a_pass_that_was_started_ahead_serves_only_the_call_that_it_foresaw(change, graph_device, monkeypatch):
    starts, start = [], replayed.Replayed.start
    monkeypatch.setattr(replayed.Replayed, "start", lambda *args: starts.append(None) or start(*args))

    def gradients_after(starts_ahead):
        starts.clear()
        model = PlainModel(**SIZE, dropout=0.1).to(graph_device, torch.float16)
        step, batch = model.step(), pack_batch(*batch_of(9, 1), PAD)
        backward(step, batch_of(9))
        torch.manual_seed(3)
        if starts_ahead:
            step.start_ahead(batch, graph_device)
        model.zero_grad()
        if change == "batch":
            batch = pack_batch(*batch_of(9, 2), PAD)
        elif change == "seed":
            torch.rand(1)
        elif change == "mode":
            model.eval()
        elif change == "weights moved":
            model.projection.weight.data = model.projection.weight.data * 2
        elif change == "forgotten":
            step.forget_ahead()
            model.projection.weight.data *= 2
        step(batch)[0].backward()
        return gradients(model), len(starts)

    (ahead, replays), (usual, usual_replays) = gradients_after(True), gradients_after(False)
    assert torch.equal(ahead, usual)
    assert replays == usual_replays + (change != "none")
