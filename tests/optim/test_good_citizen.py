"""What PyTorch and the libraries around it may assume of parameters and optimizers holds for flat ones too."""

import copy
import gc
import io

import pytest
import safetensors.torch
import torch
from torch import nn

from lsaccel.engine.params.flat import flatten
from lsaccel.engine.params.storage import stacked
from lsaccel.optim import FusedAdam
from tests.optim.test_fused_adam import make, train
from tests.support.backends import assert_close


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(6))).to(device)


def saved_size(value):
    torch.save(value, file := io.BytesIO())
    return len(file.getvalue())


def trained(device, kind, flat=False):
    model = network(device)
    optimizer = kind(model.parameters())
    if flat:
        flatten(model)
    model[:5](torch.ones(32, device=device)).sum().backward()
    if flat:
        flatten(model).gather_gradients()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("flat", [False, True], ids=["optimizer", "flattened-model"])
def test_saving_stores_what_it_would_without_lsaccel(device, flat, tmp_path):
    (model, fused), (plain, stock) = trained(device, FusedAdam, flat), trained(device, torch.optim.Adam)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    assert_close(
        *(
            [state[key].cpu() for key in plain.state_dict()]
            for state in (safetensors.torch.load_file(tmp_path / "model.safetensors"), plain.state_dict())
        )
    )
    ours, theirs = fused.state_dict(), stock.state_dict()
    assert ours["param_groups"] == theirs["param_groups"] and ours["state"].keys() == theirs["state"].keys()
    assert saved_size(model[0].state_dict()) == saved_size(plain[0].state_dict())
    assert saved_size(model[0].bias.grad) == saved_size(plain[0].bias.grad.clone())
    assert saved_size(ours["state"][1]) == saved_size(theirs["state"][1])


@pytest.mark.filterwarnings("ignore")
def test_accelerate_saves_and_restores_every_tensor(device, tmp_path):
    import accelerate

    accelerate.state.AcceleratorState._reset_state(True)
    accelerator = accelerate.Accelerator(cpu=device == "cpu")
    model, optimizer = accelerator.prepare(*trained(device, FusedAdam))
    accelerator.save_state(tmp_path)
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    parameters = list(model.parameters())
    expected = copy.deepcopy(train(optimizer, parameters, range(2)))
    accelerator.load_state(tmp_path)
    assert_close(train(optimizer, parameters, range(2)), expected, 0)
    accelerate.state.AcceleratorState._reset_state(True)


def test_neighbours_in_a_flat_buffer_stack_without_a_copy(device):
    model = network(device)
    weights = [model[0].weight, model[1].weight]
    model.parameter_groups = lambda: [[model[5].bias], weights]
    values = flatten(model).values
    gc.collect()
    joined = stacked(weights)
    values.add_(1)
    assert joined.data_ptr() == weights[0].data_ptr() and torch.equal(joined, torch.cat(weights))
    model.share_memory()
    assert torch.equal(stacked(weights), torch.cat(weights))


def test_the_optimizer_reads_a_flat_models_gradients_where_they_are(device):
    model, optimizer = trained(device, FusedAdam, flat=True)
    assert [state.flat for state in optimizer._flat._states] == [flatten(model)]


def replace(optimizer, parameters):
    for entry in optimizer.state.values():
        for name, value in entry.items():
            entry[name] = value.to(value.device, copy=True)


def replace_data(optimizer, parameters):
    moment = optimizer.state[parameters[2]]["exp_avg"]
    moment.data = moment.data * 3


def set_step(optimizer, parameters):
    optimizer.state[parameters[1]] = optimizer.state[parameters[1]] | {"step": torch.tensor(40.0), "note": "mine"}


def swap_moments(optimizer, parameters):
    entry = optimizer.state[parameters[3]]
    entry["exp_avg"], entry["exp_avg_sq"] = entry["exp_avg_sq"], entry["exp_avg"].abs_()


def load_what_was_cleared(optimizer, parameters):
    saved = optimizer.state_dict()
    optimizer.state.clear()
    train(optimizer, parameters, [9])
    optimizer.load_state_dict(saved)


def replace_a_parameter(optimizer, parameters):
    old, parameters[1] = parameters[1], nn.Parameter(parameters[1].detach() + 1)
    optimizer.param_groups[0]["params"][1] = parameters[1]
    optimizer.state[parameters[1]] = optimizer.state.pop(old)


CHANGES = {
    **{
        f.__name__: f
        for f in (replace, replace_data, set_step, swap_moments, load_what_was_cleared, replace_a_parameter)
    },
    "clear": lambda optimizer, parameters: optimizer.state.clear(),
    "clear_one": lambda optimizer, parameters: optimizer.state[parameters[2]].clear(),
    "delete_one": lambda optimizer, parameters: optimizer.state.pop(parameters[2]),
    "in_place": lambda optimizer, parameters: optimizer.state[parameters[2]]["exp_avg"].zero_(),
    "freeze": lambda optimizer, parameters: parameters[2].requires_grad_(False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_state_is_whatever_optimizer_state_says(device, change):
    results = []
    for kind in (FusedAdam, torch.optim.Adam):
        parameters = make(device)
        optimizer = kind(parameters, 0.1)
        train(optimizer, parameters, range(3))
        CHANGES[change](optimizer, parameters)
        train(optimizer, parameters, range(3, 6))
        state = optimizer.state_dict()["state"]
        assert (state[1].pop("note", None) == "mine") == (change == "set_step")
        results.append((parameters, [[state[i][name].cpu() for name in sorted(state[i])] for i in sorted(state)]))
    assert_close(*results)


def test_a_state_of_the_wrong_shape_is_refused_at_every_step(device):
    parameters = make(device)
    optimizer = FusedAdam(parameters)
    train(optimizer, parameters, [0])
    optimizer.state[parameters[1]]["exp_avg"] = torch.zeros(7)
    for _ in range(2):
        with pytest.raises(ValueError, match="exp_avg has shape"):
            optimizer.step()


def test_a_step_between_forward_and_backward_is_torchs_error(device):
    model, optimizer = trained(device, FusedAdam)
    loss = model(torch.ones(32, device=device)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("choice", ["fused", "foreach", "capturable"])
def test_torchs_choices_of_implementation_give_the_same_update(device, choice):
    ours, theirs = make(device), make(device)
    train(FusedAdam(ours, 0.1, **{choice: True}), ours, range(2))
    assert_close(ours, train(torch.optim.Adam(theirs, 0.1), theirs, range(2)))
    with pytest.raises(ValueError, match="differentiable"):
        FusedAdam(ours, differentiable=True)
