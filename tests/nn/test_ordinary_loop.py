"""The fused modules replay graphs in an ordinary loop, and give torch.nn's results whatever the loop does."""

import collections
import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize

import lsaccel.nn
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.engine.graphs import capture
from lsaccel.optim import FusedAdam
from tests.nn.test_modules import ROUNDING, WIDTH, backward, outputs, pair
from tests.support.backends import relative_error
from tests.support.plain_model import gradients
from tests.support.stand_in_graphs import graph_device  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def device(graph_device):  # noqa: F811
    torch.manual_seed(0)
    return graph_device


@pytest.fixture
def counts(monkeypatch):
    """How many recordings were made, and how many were replayed."""
    counts = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (counts.update([name]), original(*args))[1])

    count(capture.Capturer, "record")
    count(capture.Recording, "replay")
    return counts


def assert_same(fused, stock, call=outputs):
    for model in (fused, stock):
        model.zero_grad()
    assert relative_error(backward(call(fused)), backward(call(stock))) < ROUNDING
    assert relative_error(gradients(fused), gradients(stock)) < ROUNDING


def test_batches_of_any_shape_train_as_in_torch(device, counts):
    shapes = [(4, 9, 8), (3, 5, 7), (2, 16, 11), (5, 3, 3), (9, 12, 10), (4, 9, 8), (6, 6, 5)]
    models = pair(device, batch_first=True)
    for model, kind in zip(models, (torch.optim.Adam, FusedAdam), strict=True):
        optimizer = kind(model.parameters(), 0.01, eps=0.1)
        generator = torch.Generator(device).manual_seed(1)
        for batch, source_length, length in shapes:
            source, target = (
                torch.randn(batch, each, WIDTH, device=device, generator=generator) for each in (source_length, length)
            )
            padding = (torch.arange(source_length) > torch.arange(batch)[:, None]).to(device)
            masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
            optimizer.zero_grad()
            recorded = counts["record"]
            backward(model(source, target, tgt_mask=model.generate_square_subsequent_mask(length, device), **masks))
            optimizer.step()
    assert counts["replay"] == 2 * len(shapes) and counts["record"] == recorded
    assert relative_error(*(torch.cat([p.flatten() for p in model.parameters()]) for model in models[::-1])) < ROUNDING


def test_the_switch_turns_graphs_off_and_on_and_copies_keep_it(device, counts):
    stock, fused = pair(device)
    assert_same(fused, stock)
    for duplicate in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same(duplicate, stock)
    assert counts["replay"] == 6
    assert_same(copy.deepcopy(lsaccel.nn.convert(fused, graphs=False)), stock)
    assert_same(lsaccel.nn.convert(fused), stock)
    assert counts["replay"] == 6
    assert_same(lsaccel.nn.convert(fused, graphs=True), stock)
    assert counts["replay"] == 8


CHANGES = {
    "epsilon": lambda model: setattr(model.encoder.layers[1].norm1, "eps", 0.5),
    "activation": lambda model: setattr(model.decoder.layers[0], "activation", nn.functional.gelu),
    "parameter": lambda model: setattr(model.encoder.norm, "bias", nn.Parameter(model.encoder.norm.bias + 1)),
    "data": lambda model: setattr(model.encoder.norm.bias, "data", model.encoder.norm.bias.data + 1),
    "layer": lambda model: model.decoder.layers.pop(0),
    "norm": lambda model: setattr(model.decoder, "norm", None),
    "hook": lambda model: model.encoder.layers[0].register_forward_hook(lambda module, args, y: 2 * y),
    "tied": lambda model: model.decoder.layers.append(model.decoder.layers[0]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_run_takes_effect_and_graphs_come_back(device, counts, change):
    stock, fused = pair(device)
    assert_same(fused, stock)
    for model in (stock, fused):
        CHANGES[change](model)
    assert_same(fused, stock)
    before = counts["replay"]
    assert_same(fused, stock)
    assert counts["replay"] - before == (3 if change == "hook" else 2)


def test_training_goes_on_after_a_capture_has_failed(device, counts, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.cuda.OutOfMemoryError

    def encode(length):
        x = torch.randn(length, 3, WIDTH, device=device)
        return lambda model: model(x)

    stock, fused = (model.encoder for model in pair(device))
    long, short = encode(30), encode(4)
    assert_same(fused, stock, long)
    with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):
        patch.setattr(FeedForward, "backward", fail)
        short(fused)
    recorded = counts["record"]
    assert_same(fused, stock, long)
    assert counts["record"] > recorded  # the pool's other graphs were dropped
    assert_same(fused, stock, short)


def test_batches_whose_graphs_would_crowd_the_card_run_without_them(device, counts, monkeypatch):
    gc.collect()  # earlier tests' models would count against the budget
    monkeypatch.setattr(capture.capturer_for(device), "free_bytes", lambda: 4 << 20)
    monkeypatch.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
    stock, fused = (model.encoder for model in pair(device))
    for length, replays in ((8, 1), (100, 1), (9, 2)):
        x = torch.randn(length, 3, WIDTH, device=device)
        assert_same(fused, stock, lambda model, x=x: model(x))
        assert counts["replay"] == replays


def test_each_dropout_follows_its_own_mode(device):
    stock, fused = pair(device, dropout=1.0)
    for module in (*stock.modules(), *fused.modules()):
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0  # on a GPU, torch gives NaN when attention drops everything
    for choose in (nn.Module.train, nn.Module.eval, lambda model: model.decoder.layers[0].dropout3.train()) * 2:
        for model in (stock, fused):
            choose(model)
        assert relative_error(outputs(fused), outputs(stock)) < ROUNDING


def test_functional_call_uses_the_weights_given_and_leaves_the_graphs(device, counts):
    def with_other_weights(scale):
        def call(model, *args, **masks):
            return functional_call(model, {name: p * scale for name, p in model.named_parameters()}, args, masks)

        return lambda model: outputs(model, call)

    stock, fused = pair(device)
    assert_same(fused, stock)
    recorded = counts["record"]
    assert_same(fused, stock, with_other_weights(0.5))
    assert_same(fused, stock)
    assert counts == {"record": recorded, "replay": 4}
    with torch.no_grad():
        for call in map(with_other_weights, (0.5, 0.6, 0.7)):
            assert relative_error(call(fused), call(stock)) < ROUNDING


def test_a_parametrized_weight_is_computed_at_every_call(device):
    stock, fused = pair(device)
    for model in (stock, fused):
        parametrize.register_parametrization(model.decoder.layers[0].linear1, "weight", nn.Tanh())
    for _ in range(3):
        with torch.no_grad():
            for model in (stock, fused):
                model.decoder.layers[0].linear1.parametrizations.weight.original.mul_(2)
            assert relative_error(outputs(fused), outputs(stock)) < ROUNDING
    assert_same(fused, stock)


def test_weights_may_be_freed_between_forward_and_backward_as_under_fsdp(device):
    stock, fused = pair(device)
    y, storage = outputs(fused), fused.encoder.layers[0].linear2.weight.untyped_storage()
    saved = storage.clone()
    storage.resize_(0)
    occupied = [torch.full((saved.nbytes(),), 255, dtype=torch.uint8, device=device) for _ in range(8)]
    storage.resize_(saved.nbytes()).copy_(saved)
    backward(y), backward(outputs(stock)), occupied.clear()
    assert relative_error(gradients(fused), gradients(stock)) < ROUNDING


def test_data_parallel_replicas_use_their_own_weights(device, monkeypatch):
    if device.type == "cpu":  # torch broadcasts only between GPUs
        module = sys.modules[nn.parallel.replicate.__module__]
        monkeypatch.setattr(
            module, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [[1 * t for t in tensors]]
        )
    stock, fused = pair(device)
    for _ in range(2):
        assert_same(fused, stock, lambda model: outputs(nn.parallel.replicate(model, [0])[0], device=device))
        assert_same(fused, stock)


@pytest.mark.gpu
def test_threads_may_share_a_model():
    stock, fused = (model.encoder.eval() for model in pair("cuda"))
    batches = [torch.randn(5 + 7 * number % 40, 3, WIDTH, device="cuda") for number in range(32)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(torch.no_grad()(fused), batches))
    assert max(relative_error(y, stock(x)) for x, y in zip(batches, found, strict=True)) < ROUNDING


def test_a_deleted_model_is_freed_without_the_cycle_collector(device):
    _, fused = pair(device)
    backward(outputs(fused))
    weight = weakref.ref(fused.encoder.layers[0].linear1.weight)
    gc.disable()
    try:
        del fused
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_decoding_cache_follows_teacher_forcing_through_reordering(device, batch_first):
    stock, fused = pair(device, dropout=0.2, batch_first=batch_first)
    swap = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    for _ in range(2):
        memory, prefix = torch.randn(3, 6, WIDTH, device=device), torch.empty(3, 0, WIDTH, device=device)
        padding = torch.tensor([[0, 0, 0, 0, 0, 0], [1, 1, 0, 0, 0, 0], [0, 1, 0, 0, 1, 1]], device=device).bool()
        cache = lsaccel.nn.DecodingCache(fused.decoder, swap(memory), padding)
        for order in ([0, 1, 2], [0, 0, 1, 2, 2], [4, 3, 0, 1, 2], [1, 4], [0, 1]):
            cache.reorder(order := torch.tensor(order, device=device))
            x = torch.randn(len(order), WIDTH, device=device)
            memory, padding, prefix = memory[order], padding[order], torch.cat([prefix[order], x[:, None]], dim=1)
            mask = stock.generate_square_subsequent_mask(prefix.shape[1], device)
            expected = swap(stock.eval().decoder(swap(prefix), swap(memory), mask, memory_key_padding_mask=padding))
            assert relative_error(cache.step(x), expected[:, -1]) < ROUNDING
        for model in (stock, fused):  # the next cache must see the new weights
            model.decoder.layers[1].multihead_attn.in_proj_weight.data.mul_(2)


def test_the_decoding_cache_refuses_what_it_cannot_run():
    stock, fused = pair("cpu")
    memory = torch.randn(4, 2, WIDTH)
    cache = lsaccel.nn.DecodingCache(fused.decoder, memory)
    with pytest.raises(ValueError, match=r"tgt must have the shape \(2, 64\)"):
        cache.step(memory)
    with pytest.raises(IndexError, match="order must lie in"):
        cache.reorder(torch.tensor([2]))
    with pytest.raises(ValueError, match="memory_key_padding_mask must have the shape"):
        lsaccel.nn.DecodingCache(fused.decoder, memory, torch.zeros(4, 2).bool())
    with pytest.raises(TypeError, match="expected an lsaccel.nn.TransformerDecoder"):
        lsaccel.nn.DecodingCache(stock.decoder, memory)
    fused.decoder.layers[0].register_forward_hook(print)
    with pytest.raises(ValueError, match="no hooks"):
        lsaccel.nn.DecodingCache(fused.decoder, memory)
