"""The fused optimizer beside fairseq's own, given the same gradients."""

import copy
import functools

import pytest
import torch
from fairseq import optim
from omegaconf import OmegaConf
from torch import nn

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import activate
from lsaccel.fairseq_ext.trainer.amp_optimizer import FusedAMPOptimizer
from lsaccel.fairseq_ext.trainer.fused_optimizer import FusedOptimizer
from tests.support.backends import assert_close

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def config(dtype, **common):
    adam = {"_name": "adam", "adam_betas": "(0.9, 0.98)", "adam_eps": 1e-3, "weight_decay": 0.1, "lr": [0.05]}
    precision = {"fp16": dtype == torch.float16, "bf16": dtype == torch.bfloat16, "amp": False}
    scaling = {"fp16_init_scale": 8, "fp16_scale_window": 2, "fp16_scale_tolerance": 0.0}
    limits = {"threshold_loss_scale": None, "min_loss_scale": 1e-4, "fp16_no_flatten_grads": True}
    return OmegaConf.create({"optimizer": adam | {"tpu": False}, "common": precision | scaling | limits | common})


def modules(device, dtype):
    """A model with a tied and a frozen parameter, and a criterion with parameters of its own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(5, 7), nn.Linear(33, 31))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return nn.ModuleList([model, nn.Linear(3, 1)]).to(device, dtype)


def pair(device, dtype, **common):
    cfg, ours = config(dtype, **common), modules(device, dtype)
    theirs = copy.deepcopy(ours)
    trained = [p for p in theirs.parameters() if p.requires_grad]
    if common.get("amp"):
        return (FusedAMPOptimizer(cfg, list(ours)), ours), (optim.AMPOptimizer.build_optimizer(cfg, trained), theirs)
    if dtype == torch.float32:
        stock = optim.build_optimizer(cfg.optimizer, trained)
    else:
        stock = optim.FP16Optimizer.build_optimizer(cfg, trained)
    return (FusedOptimizer(cfg, list(ours)), ours), (stock, theirs)


def backward(optimizer, network, step, factor=1.0):
    """One parameter in three gets no gradient, as under LayerDrop."""
    generator = torch.Generator().manual_seed(step)
    used = [p for index, p in enumerate(network.parameters()) if (index + step) % 3]
    terms = [(p.float() * torch.randn(p.shape, generator=generator).to(p.device)).sum() for p in used]
    optimizer.backward(sum(terms) * factor)


def update(optimizer, network, step, max_norm=0.0, factor=1.0, overlapped=False):
    optimizer.zero_grad()
    backward(optimizer, network, step, factor)
    multiply = optimizer.defer_factor if overlapped else optimizer.multiply_grads
    multiply(torch.tensor(0.25, device=next(network.parameters()).device) if step % 2 else 0.25)
    if overlapped:
        optimizer.launch_update(max_norm)
        return optimizer.finish_update()
    norm = optimizer.clip_grad_norm(max_norm)
    if norm.isfinite() or isinstance(optimizer, optim.AMPOptimizer):
        optimizer.step()
    return norm


def snapshot(optimizer, network):
    entries = optimizer.state_dict()["state"]
    state = [[torch.as_tensor(entries[i][key]) for key in ("step", "exp_avg", "exp_avg_sq")] for i in sorted(entries)]
    return copy.deepcopy(([p.detach() for p in network.parameters()], state))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("max_norm", [0.0, 0.5])
@pytest.mark.parametrize("overlapped", [False, True])
def test_updates_match_stock(device, dtype, max_norm, overlapped):
    fused, stock = pair(device, dtype)
    for step in range(6):
        norm = update(*fused, step, max_norm, overlapped=overlapped)
        assert (norm.device.type, norm.shape) == ("cpu", ())
        assert_close(norm, update(*stock, step, max_norm))
    assert_close(snapshot(*fused), snapshot(*stock))
    assert fused[0].state_dict().get("loss_scale") == stock[0].state_dict().get("loss_scale")
    if dtype != torch.float32:
        assert_close(fused[0].master_weights(), stock[0].fp32_params)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("overlapped", [False, True])
def test_an_overflow_leaves_weights_moments_and_step_counts(device, dtype, overlapped):
    fused, _ = pair(device, dtype)
    update(*fused, 0)
    before = snapshot(*fused)
    if dtype == torch.float16:
        with pytest.raises(OverflowError, match="setting loss scale to: 4"):
            update(*fused, 1, factor=1e9, overlapped=overlapped)
    else:
        assert not update(*fused, 1, factor=float("inf"), overlapped=overlapped).isfinite()
    assert_close(snapshot(*fused), before, 0)


def test_the_minimum_loss_scale_stops_the_run(device):
    fused, _ = pair(device, torch.float16, min_loss_scale=5.0)
    with pytest.raises(FloatingPointError, match="Minimum loss scale"):
        update(*fused, 0, factor=1e9, overlapped=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_task_may_rescale_between_batches_and_drop_gradients_after_clipping(device, dtype):
    runs = pair(device, dtype)
    for optimizer, network in runs:
        optimizer.zero_grad()
        backward(optimizer, network, 0)
        optimizer.multiply_grads(0.125)
        backward(optimizer, network, 1)
        optimizer.clip_grad_norm(1.0)
        if dtype == torch.float32:
            network[0][2].weight.grad = None
        optimizer.step()
    assert_close(*(snapshot(*run) for run in runs))


def test_state_follows_parameters_that_move(device):
    fused, stock = pair(device, torch.float16)
    for step in range(4):
        if step == 2:
            fused[1].float().half()
        update(*fused, step)
        update(*stock, step)
    assert_close(snapshot(*fused), snapshot(*stock))


@pytest.fixture
def amp_pair(device, monkeypatch):
    monkeypatch.setattr(torch.cuda.amp, "GradScaler", functools.partial(torch.amp.GradScaler, device))
    activate()
    scaling = {"fp16_init_scale": 1024, "amp_init_scale": 8, "amp_scale_window": 2}
    return functools.partial(pair, device, torch.float32, amp=True, **scaling)


@pytest.mark.parametrize("max_norm", [0.0, 0.5])
@pytest.mark.parametrize("overlapped", [False, True])
def test_amp_makes_fp32s_updates_at_a_large_loss_scale(amp_pair, device, max_norm, overlapped):
    (fused, stock), (_, plain) = amp_pair(amp_init_scale=65536), pair(device, torch.float32)
    for step in range(3):
        update(*fused, step, max_norm, overlapped=overlapped)
        update(*stock, step, max_norm), update(*plain, step, max_norm)
    assert_close(snapshot(*fused), snapshot(*plain))
    assert_close(snapshot(*stock), snapshot(*plain))


@pytest.mark.parametrize("max_norm", [0.0, 0.5])
@pytest.mark.parametrize("overlapped", [False, True])
def test_amp_matches_stock_through_overflows_and_growth(amp_pair, max_norm, overlapped):
    fused, stock = amp_pair()
    scales = []
    for step in range(8):
        factor = float("inf") if step in (1, 2) else 1.0
        norm = update(*fused, step, max_norm, factor, overlapped)
        expected = update(*stock, step, max_norm, factor)
        assert bool(norm.isfinite()) == bool(expected.isfinite()) == (factor == 1.0)
        if factor == 1.0:
            assert_close(norm, expected)
        scales.append(fused[0].scaler.get_scale())
        assert scales[-1] == stock[0].scaler.get_scale()
    assert scales == [8, 4, 2, 2, 4, 4, 8, 8]
    assert_close(snapshot(*fused), snapshot(*stock))
    assert isinstance(fused[0], optim.AMPOptimizer) and fused[0].state_dict().keys() == stock[0].state_dict().keys()


def test_amp_without_clipping_unscales_once_and_stops_at_the_minimum_scale(amp_pair):
    runs = amp_pair(min_loss_scale=3.0)
    for optimizer, network in runs:
        for step, factor in enumerate([1.0, float("inf"), 1.0]):
            optimizer.zero_grad()
            backward(optimizer, network, step, factor)
            optimizer.step()
        with pytest.raises(FloatingPointError, match="Minimum loss scale"):
            update(optimizer, network, 3, factor=float("inf"))
    assert_close(*(snapshot(*run) for run in runs))


def test_state_from_apex_is_read():
    (fused, network), (stock, stock_network) = pair("cpu", torch.float16)
    update(stock, stock_network, 0)
    state = copy.deepcopy(stock.state_dict())
    state["param_groups"][0].update(step=1, bias_correction=True)
    for entry in state["state"].values():
        del entry["step"]
        entry.update(exp_avg=entry["exp_avg"] / 4, exp_avg_scale=4.0)
    fused.load_state_dict(state, {"lr": 0.5})
    assert_close(snapshot(fused, network)[1], snapshot(stock, stock_network)[1], 0)
    assert fused.get_lr() == 0.5


def test_another_optimizers_state_is_refused():
    (fused, _), _ = pair("cpu", torch.float16)
    with pytest.raises(UserError, match="another optimizer's state"):
        fused.load_state_dict({"state": {0: {"momentum_buffer": torch.zeros(1)}}, "param_groups": [{"params": [0]}]})
    with pytest.raises(UserError, match="amsgrad"):
        fused.load_state_dict(fused.state_dict(), {"amsgrad": True})
