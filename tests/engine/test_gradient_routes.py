"""A whole step's loss behaves as any other under each of autograd's entry points, replayed or launched."""

import copy

import pytest
import torch

from lsaccel.engine.batch.tokens import pack_batch
from lsaccel.engine.params.delivery import backward_in_place, loss_is_private
from tests.support.backends import relative_error
from tests.support.plain_model import PAD, PlainModel, gradients, sentences

BATCH = sentences([5, 1, 9], [7, 3, 12])
OTHER = sentences([4, 20], [11, 2], seed=1)
ROUNDING = 1e-4


@pytest.fixture(params=[True, False], ids=["replayed", "launched"])
def trained(request, graph_device):
    """A model, its loss on a batch, and a plain copy."""
    model = PlainModel().to(graph_device)
    step = model.step(graphs=request.param)
    return model, lambda batch=BATCH: step(pack_batch(*batch, PAD))[0], copy.deepcopy(model).cpu().double()


def joined(tensors):
    return torch.cat([tensor.flatten().double().cpu() for tensor in tensors])


def exact(plain, batch=BATCH):
    return joined(torch.autograd.grad(plain(*batch), list(plain.parameters())))


def test_autograd_grad_gives_the_gradients_and_leaves_grad_alone(trained):
    model, loss, plain = trained
    assert relative_error(joined(torch.autograd.grad(loss(), list(model.parameters()))), exact(plain)) < ROUNDING
    assert all(parameter.grad is None for parameter in model.parameters())

    loss(OTHER).backward()
    held = gradients(model)
    assert relative_error(joined(torch.autograd.grad(loss(), list(model.parameters()))), exact(plain)) < ROUNDING
    assert torch.equal(gradients(model), held)


def test_backward_with_inputs_fills_only_those(trained):
    model, loss, plain = trained
    chosen = "decoder.layers.0.expand.weight"
    loss().backward(inputs=[model.get_parameter(chosen)])
    plain(*BATCH).backward()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is not None] == [chosen]
    assert relative_error(model.get_parameter(chosen).grad, plain.get_parameter(chosen).grad) < ROUNDING


def test_a_second_backward_pass_adds_the_same_again(trained):
    model, loss, plain = trained
    value = loss()
    value.backward(retain_graph=True)
    value.backward()
    assert relative_error(gradients(model), 2 * exact(plain)) < ROUNDING


@pytest.mark.parametrize("private", [False, True])
def test_a_hook_on_a_parameter_acts(trained, private):
    model, loss, plain = trained
    loss().backward()
    model.zero_grad()
    for each in (model, plain):
        each.encoder.layers[1].contract.weight.register_hook(lambda gradient: 100 * gradient)
    with loss_is_private(private):
        backward_in_place(loss())
    assert relative_error(gradients(model), exact(plain)) < ROUNDING


def test_gradients_that_someone_keeps_outlive_the_next_backward_pass(trained):
    model, loss, plain = trained
    loss().backward()
    kept = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    loss(OTHER).backward()
    assert relative_error(joined(kept), exact(plain)) < ROUNDING
    assert relative_error(gradients(model), exact(plain, OTHER)) < ROUNDING


def test_a_penalty_on_the_weights_adds_to_the_steps_gradients(trained):
    model, loss, plain = trained
    (loss() + sum(parameter.square().sum() for parameter in model.parameters())).backward()
    assert relative_error(gradients(model), exact(plain) + 2 * joined(plain.parameters())) < ROUNDING


def test_a_weight_that_changes_before_the_backward_pass_is_an_error(trained):
    model, loss, _ = trained
    value = loss()
    with torch.no_grad():
        model.decoder.norm.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        value.backward()
