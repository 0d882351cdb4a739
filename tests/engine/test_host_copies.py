"""Host copies spare a wait for the device, and are never stale."""

import numpy as np
import pytest
import torch

from lsaccel.engine.batch.host_copies import on_host, remember, send

IDS = np.array([[4, 5, 6], [7, 2, 1]])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def rebind(ids):
    ids.data = remember(ids + 1, IDS + 1).data


@pytest.mark.parametrize("device", DEVICES)
def test_reading_a_tensor_leaves_its_copy_in_use(device):
    ids = remember(torch.tensor(IDS, device=device), -IDS)  # a false copy shows where the answer came from
    torch.nn.functional.embedding(ids, torch.ones(8, 2, device=device))
    ids.eq(1), ids.ne(1).sum(), ids.flatten().to(torch.int32), ids.masked_fill(ids == 2, 3)
    on_host(ids)[:] = 0
    assert (on_host(ids) == -IDS).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "change",
    [
        lambda ids: ids.add_(1),
        lambda ids: ids.data.masked_fill_(ids == 5, 3),
        lambda ids: ids[0].detach().zero_(),
        lambda ids: torch.neg(ids, out=ids.data),
        lambda ids: torch.from_dlpack(ids).zero_(),
        torch.Tensor.t_,
        rebind,
    ],
)
def test_any_change_is_seen(device, change):
    ids = remember(torch.tensor(IDS, device=device), IDS)
    change(ids)
    assert on_host(ids).tolist() == ids.tolist() != IDS.tolist()


@pytest.mark.gpu
def test_what_was_sent_is_read_without_waiting_even_if_the_original_is_reused():
    original = torch.tensor(IDS)
    sent = send(original, torch.device("cuda"))
    original.zero_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert (on_host(sent) == IDS).all()
    finally:
        torch.cuda.set_sync_debug_mode("default")
