"""FusedAdam against torch's Adam and AdamW, on the CPU path and on a GPU."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch import nn

from lsaccel.engine.params.flat import flatten
from lsaccel.optim import FusedAdam
from tests.support.backends import assert_close
from tests.support.fairseq_runs import run_python

SHAPES = [(), (3,), (33, 31), (1025,), (0, 4), (2, 3, 4, 5)]


def make(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).to(device, dtype) for shape in SHAPES]
    tensors[-1] = tensors[-1].contiguous(memory_format=torch.channels_last)
    return [nn.Parameter(tensor) for tensor in tensors]


def give_gradients(parameters, step, scale=1.0):
    """Multiples of 1/16, which every float type holds exactly."""
    generator = torch.Generator().manual_seed(step)
    for parameter in parameters:
        parameter.grad = (torch.randint(-32, 33, parameter.shape, generator=generator) / 16 * scale).to(parameter)


def train(optimizer, parameters, steps, scheduler=None):
    for step in steps:
        give_gradients(parameters, step)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return parameters


def moments(optimizer, parameters):
    return [[optimizer.state[p][name].clone() for name in ("step", "exp_avg", "exp_avg_sq")] for p in parameters]


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "betas": (0.5, 0.6)}, {"maximize": True}, {"eps": 0.3}])
def test_matches_torch(device, decoupled, options):
    ours, theirs = make(device), make(device)
    options = {"lr": 0.1, "weight_decay": 0.3, **options}
    fused = FusedAdam(ours, decoupled_weight_decay=decoupled, **options)
    stock = (torch.optim.AdamW if decoupled else torch.optim.Adam)(theirs, **options)
    assert_close(train(fused, ours, range(6)), train(stock, theirs, range(6)))
    assert_close(moments(fused, ours), moments(stock, theirs))
    assert ours[-1].is_contiguous(memory_format=torch.channels_last)


def test_groups_schedulers_and_missing_gradients(device):
    results = []
    for kind in (FusedAdam, torch.optim.Adam):
        parameters = make(device)
        parameters[0].requires_grad_(False)
        optimizer = kind([{"params": parameters[:4:2], "weight_decay": 0.5}, {"params": parameters[1:4:2]}])
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=10)
        for step in range(8):
            if step == 3:
                parameters[0].requires_grad_(True)
            if step == 6:
                optimizer.add_param_group({"params": parameters[4:], "lr": 0.2, "amsgrad": True})
            optimizer.zero_grad()
            give_gradients([p for i, p in enumerate(parameters) if p.requires_grad and (i + step) % 3], step)
            optimizer.step()
            if step < 5:
                scheduler.step()
        results.append(parameters)
    assert_close(*results)


def test_a_tensor_learning_rate_follows_its_scheduler(device):
    results = []
    for kind, rate in ((FusedAdam, torch.tensor(0.1, device=device)), (torch.optim.Adam, 0.1)):
        parameters = make(device)
        optimizer = kind(parameters, rate)
        results.append(train(optimizer, parameters, range(4), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)))
    assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_parameters_keep_updates_too_small_for_them(device, dtype):
    ours = make(device, dtype)
    theirs = [nn.Parameter(p.detach().float()) for p in ours]
    fused = FusedAdam(ours, 1e-4)
    train(fused, ours, [0] * 20)
    masters = [fused.state[p]["master"] for p in ours]
    assert_close(masters, train(torch.optim.Adam(theirs, 1e-4), theirs, [0] * 20), 1e-6)
    assert_close(ours, [master.to(dtype) for master in masters], 0)

    ours[1].data.fill_(8.0)
    train(fused, ours, [0])
    assert ours[1].tolist() == [8.0] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_resuming_is_exact(device, dtype):
    whole, first = make(device, dtype), make(device, dtype)
    straight, interrupted = FusedAdam(whole, 0.01, amsgrad=True), FusedAdam(first, 0.01, amsgrad=True)
    train(straight, whole, range(20))
    train(interrupted, first, range(10))
    file = io.BytesIO()
    torch.save([[p.detach() for p in first], interrupted.state_dict()], file)
    weights, state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)

    second = [nn.Parameter(torch.zeros_like(p)) for p in first]
    resumed = FusedAdam(second)
    resumed.load_state_dict(state)
    for parameter, weight in zip(second, weights, strict=True):
        parameter.data.copy_(weight)
    assert_close(train(resumed, second, range(10, 20)), whole, 0)
    assert_close(moments(resumed, second), moments(straight, whole), 0)


@pytest.mark.parametrize("order", [1, -1], ids=["to-torch", "from-torch"])
def test_state_moves_to_and_from_torch(device, order):
    expected, parameters = make(device), make(device)
    train(torch.optim.AdamW(expected, 0.1, weight_decay=0.2), expected, range(6))
    fused = FusedAdam(parameters, 0.1, weight_decay=0.2, decoupled_weight_decay=True)
    before, after = (fused, torch.optim.AdamW(parameters, 0.1, weight_decay=0.2))[::order]
    train(before, parameters, range(3))
    after.load_state_dict(copy.deepcopy(before.state_dict()))
    assert_close(train(after, parameters, range(3, 6)), expected)


def test_loading_an_earlier_state_rewinds(device):
    parameters = make(device)
    optimizer = FusedAdam(parameters, 0.1)
    start, weights = copy.deepcopy(optimizer.state_dict()), [p.detach().clone() for p in parameters]
    expected = [p.detach().clone() for p in train(optimizer, parameters, range(3))]
    optimizer.load_state_dict(start)
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.data.copy_(weight)
    assert_close(train(optimizer, parameters, range(3)), expected, 0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_trains_on_alone(device, duplicate):
    parameters = make(device)
    optimizer = FusedAdam(parameters, 0.1, max_grad_norm=1.0)
    train(optimizer, parameters, range(2))
    copied, copied_parameters = duplicate((optimizer, parameters))
    assert_close(train(copied, copied_parameters, range(2, 4)), train(optimizer, parameters, range(2, 4)), 0)


@pytest.mark.parametrize("scale", [1.0, 128.0, 65536.0])
@pytest.mark.parametrize("max_norm", [None, 0.5])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_and_clipping(device, scale, max_norm, unscale_first):
    ours, theirs = make(device), make(device)
    fused, stock = FusedAdam(ours, 0.1, eps=0.1, max_grad_norm=max_norm), torch.optim.Adam(theirs, 0.1, eps=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=scale)
    for step in range(4):
        give_gradients(ours, step, float(scaler.scale(torch.ones((), device=device))))
        if step == 1:
            ours[2].grad[5, 5] = float("inf")
        else:
            give_gradients(theirs, step)
            norm = nn.utils.clip_grad_norm_(theirs, max_norm or 1e9)
            stock.step()
        if unscale_first:
            scaler.unscale_(fused)
        scaler.step(fused)
        scaler.update()
    assert scaler.get_scale() == scale / 2
    assert_close((ours, moments(fused, ours)), (theirs, moments(stock, theirs)))
    if max_norm:
        assert_close(fused.grad_norm, norm)


def test_a_flat_model_stays_where_it_is_and_two_optimizers_can_share_it(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3)).to(device)
    copied = copy.deepcopy(model)
    fused = [FusedAdam(layer.parameters(), 0.1, max_grad_norm=1.0) for layer in model]
    stock = [torch.optim.Adam(layer.parameters(), 0.1) for layer in copied]
    for step in range(4):
        give_gradients(model.parameters(), step)
        give_gradients(copied.parameters(), step)
        if step > 0:  # flattening moves parameters that the optimizers have already stepped
            flat = flatten(model)
            flat.gather_gradients()
        for layer in copied:
            nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        for optimizer in fused + stock:
            optimizer.step()
    assert flat.intact() and flatten(model) is flat
    assert_close(list(model.parameters()), list(copied.parameters()))


def test_a_closure_and_mixed_types(device):
    parameters = [nn.Parameter(torch.ones(3, device=device, dtype=dtype)) for dtype in (torch.float32, torch.half)]
    optimizer = FusedAdam(parameters, 0.25, max_grad_norm=10.0)

    def closure():
        loss = sum(p.sum() for p in parameters)
        loss.backward()
        return loss.detach()

    assert optimizer.step(closure) == 6
    assert float(optimizer.grad_norm) == pytest.approx(6**0.5)
    assert torch.cat(parameters).tolist() == pytest.approx([0.75] * 6)


def test_its_memory_is_freed_without_the_cycle_collector():
    parameters = make("cpu")
    optimizer = FusedAdam(parameters)
    train(optimizer, parameters, [0])
    reference = weakref.ref(optimizer)
    gc.disable()
    try:
        del optimizer
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"eps": -1}, {"weight_decay": float("nan")}, {"betas": (0.9, 1.0)}, {"max_grad_norm": 0}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        FusedAdam(make("cpu"), **options)


def test_unsupported_parameters_and_gradients_are_refused():
    with pytest.raises(TypeError, match="complex64"):
        FusedAdam([nn.Parameter(torch.zeros(2, dtype=torch.complex64))])
    with pytest.raises(ValueError, match="dense"):
        FusedAdam([nn.Parameter(torch.zeros(4, 4)[:, :2])])
    shared = torch.zeros(4)
    with pytest.raises(ValueError, match="share their memory"):
        FusedAdam([nn.Parameter(shared), nn.Parameter(shared)])
    embedding = nn.Embedding(4, 2, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        FusedAdam(embedding.parameters()).step()


DDP_SCRIPT = """
import copy, torch
from lsaccel.optim import FusedAdam
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))
alone = copy.deepcopy(model)
wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
fused, stock = FusedAdam(wrapped.parameters(), 0.1), torch.optim.Adam(alone.parameters(), 0.1)
for batch in torch.randn(4, 2, 6, 5):
    for network, optimizer, rows in ((wrapped, fused, batch[torch.distributed.get_rank()]), (alone, stock, batch)):
        optimizer.zero_grad()
        network(rows).square().mean().backward()
        optimizer.step()
print(max((a - b).abs().max().item() for a, b in zip(model.parameters(), alone.parameters())))
"""


def test_two_ranks_equal_one_on_their_joint_batch():
    assert all(float(rank.stdout.split()[-1]) < 1e-5 for rank in run_python(DDP_SCRIPT, ranks=2).ranks)


@pytest.mark.gpu
@pytest.mark.parametrize("tensor_rate", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_graph_follows_the_scheduler_and_a_loaded_state(dtype, tensor_rate):
    results = []
    for captured in (False, True):
        parameters, sources = make("cuda", dtype), make("cuda", dtype)
        optimizer = FusedAdam(parameters, torch.tensor(0.1).cuda() if tensor_rate else 0.1, max_grad_norm=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        train(optimizer, parameters, [0], scheduler)
        step = optimizer.step
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            step = graph.replay
        for index in range(1, 6):
            give_gradients(sources, index)
            torch._foreach_copy_([p.grad for p in parameters], [p.grad for p in sources])
            step()
            scheduler.step()
            if index == 2:
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        results.append((parameters, moments(optimizer, parameters), optimizer.grad_norm))
    assert_close(*results, 0)


@pytest.mark.gpu
def test_a_step_under_grad_scaler_never_waits_for_the_gpu():
    parameters = make("cuda")
    optimizer, scaler = FusedAdam(parameters, max_grad_norm=1.0), torch.amp.GradScaler("cuda")
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            scaler.scale(sum(p.sum() for p in parameters)).backward()
            optimizer.param_groups[0]["lr"] /= 2
            scaler.step(optimizer)
            scaler.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[parameters[0]]["step"] == 2


def test_apexs_state_continues_from_the_count_in_its_group(device):
    expected, parameters = make(device), make(device)
    train(FusedAdam(expected, 0.1), expected, range(6))
    train(first := FusedAdam(parameters, 0.1), parameters, range(3))
    saved = copy.deepcopy(first.state_dict())
    group = {key: saved["param_groups"][0][key] for key in ("params", "lr", "betas", "eps", "weight_decay")}
    saved["param_groups"] = [group | {"bias_correction": True, "step": 3}]
    for entry in saved["state"].values():
        del entry["step"]
    (second := FusedAdam(parameters)).load_state_dict(saved)
    assert_close(train(second, parameters, range(3, 6)), expected, 0)
    saved["param_groups"][0]["bias_correction"] = False
    with pytest.raises(ValueError, match="bias_correction"):
        second.load_state_dict(saved)
