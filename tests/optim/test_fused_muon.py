"""FusedMuon against Muon written out in float64, and against torch's."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lsaccel.errors import UserError
from lsaccel.optim import FusedAdam, FusedMuon
from lsaccel.optim.rules.muon import ITERATIONS, layer_matrices
from lsaccel.optim.rules.newton_schulz import fitted_quintics, orthogonalise, scratch_size
from tests.optim.test_fused_adam import give_gradients, train
from tests.support.backends import assert_close, relative_error
from tests.support.stand_in_graphs import graph_device  # noqa: F401

JORDANS = (3.4445, -4.7750, 2.0315)
PRODUCTS = {"cpu": 2e-4, "cuda": 2e-2}  # the error of an update whose products are in fp32, and in fp16


def network(device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 40) for _ in range(2))
    layers.append(nn.Linear(7, 9))
    layers[-1].weight.data = layers[-1].weight.data.T.contiguous().T
    model = nn.ModuleDict({"words": nn.Embedding(50, 16), "head": nn.Linear(16, 50), "layers": layers})
    return model.to(device, dtype)


def by_singular_values(x, quintics):
    u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
    for a, b, c in quintics:
        s = a * s + b * s**3 + c * s**5
    return u * s.unsqueeze(-2) @ v


def values(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def changes(model, start):
    return [now - before.to(now) for now, before in zip(values(model), start, strict=True)]


@pytest.mark.parametrize("steps", [1, ITERATIONS, 5])
def test_matches_float64_with_adamw_for_the_rest(device, steps):
    model, exact = network(device), network(dtype=torch.float64)
    start, fused = values(model), FusedMuon(model, 0.02, 0.3, ns_steps=steps, max_grad_norm=20.0)
    matrices = {p: 3 if "in_proj" in name else 1 for name, p in exact["layers"].named_parameters() if p.dim() == 2}
    momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
    adam = torch.optim.AdamW([p for p in exact.parameters() if p not in matrices], 0.02, (0.9, 0.98), weight_decay=0.3)
    for step in range(4):
        give_gradients(model.parameters(), step, scale=4.0**-step)
        give_gradients(exact.parameters(), step, scale=4.0**-step)
        fused.step()
        nn.utils.clip_grad_norm_(exact.parameters(), 20.0)
        adam.step()
        for matrix, parts in matrices.items():
            momenta[matrix] = 0.95 * momenta[matrix] + matrix.grad
            for weight, x in zip(
                matrix.data.chunk(parts), (matrix.grad + 0.95 * momenta[matrix]).chunk(parts), strict=True
            ):
                direction = by_singular_values(x / x.norm(), fitted_quintics(steps))
                weight -= 0.02 * (0.3 * weight + 0.2 * max(x.shape) ** 0.5 * direction)
    assert_close(changes(model, start), changes(exact, start), PRODUCTS[device])


@pytest.mark.parametrize("nesterov", [False, True])
def test_matches_torchs_muon_to_its_bf16_rounding(device, nesterov):
    models = [nn.ModuleList(nn.Linear(*shape, bias=False) for shape in ((24, 96), (96, 24), (32, 48))).to(device)]
    models.append(copy.deepcopy(models[0]))
    start, options = values(models[0]), {"lr": 0.02, "nesterov": nesterov, "ns_steps": 5, "ns_coefficients": JORDANS}
    fused = FusedMuon(models[0], **options)
    stock = torch.optim.Muon(models[1].parameters(), adjust_lr_fn="match_rms_adamw", **options)
    for optimizer, model in zip((fused, stock), models, strict=True):
        train(optimizer, list(model.parameters()), range(3))
    assert_close(changes(models[0], start), changes(models[1], start), 0.05)
    assert_close(*([entry["momentum_buffer"] for entry in each.state.values()] for each in (fused, stock)))


@pytest.mark.parametrize("steps", [2, 3, 4, 5, 9])
@pytest.mark.parametrize("shape", [(64, 64), (48, 192), (192, 48)])
@pytest.mark.parametrize("decay", [0.5, 1.5, 30])
def test_fp16_products_hold_for_the_steep_spectra_of_real_gradients(device, shape, steps, decay):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    spectrum = torch.arange(1.0, min(shape) + 1) ** -decay
    x = (u * (spectrum / spectrum.norm()) @ v).half()
    expected = by_singular_values(x, fitted_quintics(steps))
    scratch = torch.full((2 * scratch_size(*shape),), torch.nan, dtype=torch.half, device=device)
    result = orthogonalise(x.to(device), fitted_quintics(steps), scratch)
    assert torch.linalg.matrix_norm(result.float(), 2).max() < 1.75
    if decay < 30:  # a matrix of rank 1 has only its rounding errors to lift
        assert relative_error(result, expected) < 0.1


def test_the_layers_matrices_are_found():
    model = network()
    model["tied"], model["last"] = nn.ModuleList([nn.Linear(16, 50)]), nn.Linear(16, 3)
    model["tied"][0].weight = model["words"].weight
    found = layer_matrices(model)
    names = {name.split(".", 2)[-1]: found[p] for name, p in model.named_parameters() if p in found}
    assert len(found) == 9
    assert names == dict.fromkeys(("self_attn.out_proj.weight", "linear1.weight", "linear2.weight", "weight"), 1) | {
        "self_attn.in_proj_weight": 3
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resuming_and_pickling_are_exact(graph_device, dtype):  # noqa: F811
    whole, first, second = (network(graph_device, dtype) for _ in range(3))
    train(FusedMuon(whole, 0.01), list(whole.parameters()), range(4))
    train(interrupted := FusedMuon(first, 0.01), list(first.parameters()), range(2))
    second.load_state_dict(first.state_dict())
    (resumed := FusedMuon(second)).load_state_dict(copy.deepcopy(interrupted.state_dict()))
    for optimizer, model in (resumed, second), pickle.loads(pickle.dumps((interrupted, first))):
        assert_close(train(optimizer, list(model.parameters()), range(2, 4)), values(whole), 0)


def test_graphs_follow_the_schedule_an_overflow_and_missing_gradients(graph_device):  # noqa: F811
    from lsaccel.engine.graphs.capture import suspended

    def run(scale):
        model = network(graph_device)
        frozen = model["layers"][0].linear1.weight.requires_grad_(False)
        optimizer = FusedMuon(model, 0.05, max_grad_norm=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        scaler = torch.amp.GradScaler(graph_device.type, init_scale=scale)
        for step in range(4):
            optimizer.zero_grad()
            absent, before = model["layers"][step % 2].linear2.weight, values(model)
            trained = [p for p in model.parameters() if p is not frozen and p is not absent]
            give_gradients(trained, step, float(scaler.scale(torch.ones((), device=graph_device))))
            if step == 1:
                trained[0].grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            moved = [not torch.equal(*pair) for pair in zip(before, model.parameters(), strict=True)]
            assert moved == [step != 1 and p.grad is not None for p in model.parameters()]
        assert frozen not in optimizer.state
        return values(model)

    with suspended():
        launched = run(1.0)
    assert_close(run(1024.0), launched, 0)


def test_groups_choose_their_rule_and_it_takes_no_more_memory_than_adam():
    model = network()
    groups = [{"params": model["layers"][0].parameters(), "muon": False}, {"params": model["layers"][1].parameters()}]
    groups.append({"params": [model["head"].weight], "muon": True})
    optimizer = FusedMuon(groups, model=model)
    train(optimizer, list(model.parameters()), [0])
    counts = [sum("momentum_buffer" in optimizer.state[p] for p in g["params"]) for g in optimizer.param_groups]
    assert counts == [0, 4, 1]

    model = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in [(16, 16)] * 12 + [(16, 64), (64, 16)] * 2)
    train(optimizer := FusedMuon(model), list(model.parameters()), [0])
    (state,) = optimizer._flat._states
    assert len(state._scratch) * torch.half.itemsize < sum(p.nbytes for p in model.parameters())


def test_mistakes_are_refused():
    model = network()
    with pytest.raises(UserError, match=r"FusedMuon\(model\)"):
        FusedMuon(model.parameters())
    with pytest.raises(UserError, match="no linear layer"):
        FusedMuon(nn.Linear(3, 4))
    with pytest.raises(ValueError, match="only matrices"):
        FusedMuon([{"params": model.parameters(), "muon": True}])
    for options in {"momentum": 1.0}, {"ns_steps": 0}, {"ns_coefficients": (1, 2)}, {"lr": -1}:
        with pytest.raises(ValueError, match=next(iter(options))):
            FusedMuon(model, **options)
    with pytest.raises(UserError, match="not Muon's"):
        FusedMuon(model).load_state_dict(FusedAdam(model.parameters()).state_dict())
    train(muon := FusedMuon(model), list(model.parameters()), [0])
    with pytest.raises(ValueError, match="another optimizer"):
        FusedAdam(model.parameters()).load_state_dict(muon.state_dict())
