"""A whole step on the FP8 copies that Adam writes: the same bits as with casts, in the memory that FP8 saves."""

import pytest
import torch

from lsaccel.engine import fp8, fp8_copies
from lsaccel.engine.batch import pack_batch
from lsaccel.engine.flat import flatten
from lsaccel.engine.fp8_copies import chosen_weights
from lsaccel.engine.weights import constants
from lsaccel.optim import FusedAdam
from tests.support.plain_model import PAD, PlainModel, sentences

SIZE = {"width": 32, "heads": 2, "vocabulary": 48, "dropout": 0.1}
CUSTODY = object()


def train(device, custodies, max_tokens=320, edit=lambda model, update: None, autocast=None, **shape):
    """The weights after an update for each of `custodies`, and how many of them have copies."""
    model = PlainModel(**SIZE | shape).to(device, torch.float32 if autocast else torch.float16)
    model.unused = torch.nn.Parameter(model.projection.weight.new_zeros(3))
    step, optimizer = model.step(max_tokens=max_tokens), FusedAdam(model.parameters(), lr=0.01)
    for update, custody in enumerate(custodies):
        edit(model, update)
        model.zero_grad()
        for count in (1, 5):
            batch = sentences([9, 30, 4] * count, [12, 3, 25] * count, model.projection.out_features, update)
            with fp8.enabled(custody != "16 bits", custody), torch.autocast(device.type, autocast, bool(autocast)):
                step(pack_batch(*batch, PAD), seed=update)[0].backward()
        optimizer.step()
    copies = flatten(model).fp8_copies
    return flatten(model).values, 0 if copies is None else len(copies.scales)


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ({}, 22),
        ({"activation": "gelu", "pre_norm": False, "tied": False}, 22),
        ({"vocabulary": 131}, 21),
        ({"max_tokens": 36}, 3),
        ({"max_tokens": 1000}, 0),
        ({"autocast": torch.bfloat16}, 22),
        ({"autocast": torch.float16}, 22),
    ],
    ids=str,
)
def test_copies_change_no_bit(shape, count, graph_device, fp8_products):
    casting, none = train(graph_device, [None, None, "16 bits", None], **shape)
    copying, copied = train(graph_device, [CUSTODY, CUSTODY, "16 bits", CUSTODY], **shape)
    assert (none, copied) == (0, count)
    assert casting.isfinite().all() and torch.equal(casting, copying)


def test_copies_may_begin_after_graphs_were_captured(graph_device, fp8_products):
    assert torch.equal(train(graph_device, [None] * 3)[0], train(graph_device, [None, CUSTODY, CUSTODY])[0])


def test_an_edit_counts_once_custody_has_ended(graph_device, fp8_products):
    def edit(model, update):
        if update in (1, 2):
            model.decoder.layers[0].expand.weight.data[-update].neg_()

    expected, _ = train(graph_device, [None] * 3, edit=edit)
    for custodies in ([CUSTODY, None, None], [CUSTODY, None, CUSTODY], [object() for _ in range(3)]):
        assert torch.equal(train(graph_device, custodies, edit=edit)[0], expected)
    assert not torch.equal(train(graph_device, [CUSTODY] * 3, edit=edit)[0], expected), "the passes read the copies"


def test_custody_does_not_hold_once_adam_has_lost_the_flat_buffers(graph_device, fp8_products):
    def move(model, update):
        if update == 1:
            model.unused.data = model.unused.data.clone()

    expected, _ = train(graph_device, [None] * 3, edit=move)
    assert torch.equal(train(graph_device, [object(), CUSTODY, CUSTODY], edit=move)[0], expected)


@pytest.mark.parametrize(("least_room", "count"), [(0, 5), (20_000, 21), (1 << 20, 0)])
def test_without_max_tokens_the_first_batch_that_saves_enough_decides(
    least_room, count, graph_device, fp8_products, monkeypatch
):
    monkeypatch.setattr(fp8_copies, "LEAST_ROOM", least_room)
    copying, copied = train(graph_device, [CUSTODY] * 2, max_tokens=None)
    assert copied == count and torch.equal(copying, train(graph_device, [None] * 2, max_tokens=None)[0])


@pytest.mark.parametrize(
    ("rows", "recompute", "mebibytes"),
    [
        *(((rows, rows), False, size) for rows, size in {1024: 0, 3584: 0, 4096: 80, 8192: 168, 15000: 200}.items()),
        ((8192, 8192), True, 0),
        ((8192, 1024), False, 84),
        ((1024, 8192), False, 0),
    ],
    ids=str,
)
def test_transformer_big_has_copies_as_far_as_its_activations_pay_for_them(rows, recompute, mebibytes):
    with torch.device("meta"):
        model = PlainModel(width=1024, expansion=4, heads=16, depth=6, vocabulary=32768, recompute=recompute)
    weights = chosen_weights(model.describe(constants(torch.float16)), rows)
    assert sum(weight.value.numel() for weight in weights) == mebibytes << 20
