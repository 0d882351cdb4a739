"""`autograd.grad` and `backward(inputs=...)` on the loss of each kind of criterion."""

import pytest
import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion

from lsaccel.fairseq_ext.criterion import fuse_criterion
from lsaccel.fairseq_ext.subclass_loss import fuse_compute_loss
from tests.fairseq_ext.models import assert_same_gradients, error, make_sample, make_task, pair
from tests.support.stand_in_graphs import graph_device  # noqa: F401


class Subclass(LabelSmoothedCrossEntropyCriterion):
    pass


@pytest.mark.parametrize("staged", [False, True], ids=["plain", "hooked"])
@pytest.mark.parametrize("kind", [CrossEntropyCriterion, LabelSmoothedCrossEntropyCriterion, Subclass])
def test_they_give_stocks_gradients_and_touch_no_others(kind, staged, graph_device):  # noqa: F811
    stock, fused = pair(device=graph_device, share_all_embeddings=True)
    stocks, ours = (kind(make_task(), False, *[0.1] * (kind is not CrossEntropyCriterion)) for _ in range(2))
    assert fuse_criterion(ours) or fuse_compute_loss(ours)
    if staged:
        fused.register_forward_hook(lambda *args: None)
    sample = make_sample(device=graph_device)
    stocks(stock, sample)[0].backward()

    chosen = fused.encoder.layers[0].fc1.weight
    ours(fused, sample)[0].backward(inputs=[chosen])
    assert error(chosen.grad, stock.encoder.layers[0].fc1.weight.grad) < 1e-4
    chosen.grad = None
    gradients = torch.autograd.grad(ours(fused, sample)[0], list(fused.parameters()))
    assert all(parameter.grad is None for parameter in fused.parameters())
    ours(fused, make_sample(seed=1, device=graph_device))[0].backward()  # it must not overwrite what was returned
    for parameter, gradient in zip(fused.parameters(), gradients, strict=True):
        parameter.grad = gradient
    assert_same_gradients(fused, stock)
