"""The fused Kullback-Leibler divergence, against PyTorch's."""

from unittest import mock

import pytest
import torch
from torch.nn import functional

from lsaccel.engine.run import kl_divergence
from lsaccel.ops.kl_divergence import kl_terms_forward

PYTORCHS = torch.kl_div
ENDINGS = {
    "mean": lambda divergence: divergence("mean"),
    "batchmean": lambda divergence: divergence("batchmean"),
    "by row": lambda divergence: divergence("none").sum(dim=-1).square().sum(),
    "by term": lambda divergence: divergence("none").square().sum(),
    "changed in place": lambda divergence: divergence("none").mul_(3).sum(),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def launches(monkeypatch):
    monkeypatch.setattr(kl_divergence, "FEWEST_TERMS", 2)
    monkeypatch.setattr(kl_divergence, "kl_terms_forward", spy := mock.Mock(wraps=kl_terms_forward))
    return spy


def logits(device="cpu"):
    return [torch.randn(3, 5, 203, generator=torch.Generator().manual_seed(seed)).to(device) for seed in (1, 2)]


def summed(log_q, target):
    return functional.kl_div(log_q, target, reduction="sum")


def assert_acts_as_pytorchs(run):
    results = []
    for function in (kl_divergence.kl_div, PYTORCHS):
        with mock.patch.object(torch, "kl_div", function):
            results.append(run())
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("trained", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("log_target", [False, True])
def test_values_and_two_derivatives_are_pytorchs(device, launches, log_target, trained, ending):
    def run():
        given = [each.requires_grad_(index in trained) for index, each in enumerate(logits(device))]
        log_q, target = given[0].log_softmax(-1), given[1].log_softmax(-1) if log_target else given[1].softmax(-1)
        loss = ENDINGS[ending](lambda kind: functional.kl_div(log_q, target, reduction=kind, log_target=log_target))
        leaves = [given[index] for index in trained]
        gradients = torch.autograd.grad(loss, leaves, retain_graph=True)
        penalty = sum(each.square().sum() for each in torch.autograd.grad(loss, leaves, create_graph=True))
        return loss, gradients, torch.autograd.grad(penalty, leaves)

    assert_acts_as_pytorchs(run)
    assert launches.call_count == 1


def test_arguments_may_change_before_the_backward_pass(device, launches):
    def run():
        leaves = [each.requires_grad_() for each in logits(device)]
        log_q, log_p = (leaf - 5 for leaf in leaves)
        loss = functional.kl_div(log_q, log_p, reduction="sum", log_target=True)
        log_q.zero_(), log_p.zero_()
        return torch.autograd.grad(loss, leaves)

    assert_acts_as_pytorchs(run)
    assert launches.call_count == 1


@pytest.mark.parametrize("log_target", [False, True])
def test_impossible_tokens_give_what_pytorch_does(device, launches, log_target):
    def run():
        log_q, p = torch.tensor([[-1, -torch.inf, -torch.inf, -1, torch.nan], [0, 0, 0.5, 0.5, 0.5]], device=device)
        given = log_q.clone().requires_grad_(), (p.log() if log_target else p.clone()).requires_grad_()
        terms = functional.kl_div(*given, reduction="none", log_target=log_target)
        return terms, torch.autograd.grad(terms.sum(), given)

    assert_acts_as_pytorchs(run)
    assert launches.call_count == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda x, t: summed(x.double(), t.double()),
        lambda x, t: summed(x, t[0]),
        lambda x, t: summed(x.mT, t.mT),
        lambda x, t: torch.vmap(summed)(x, t),
        lambda x, t: torch.func.jvp(summed, (x, t), (t, x)),
        lambda x, t: torch.compile(summed, backend="aot_eager", fullgraph=True)(x, t),
        lambda x, t: torch.kl_div(x, t),
    ],
    ids=["fp64", "broadcast", "strided", "vmap", "jvp", "compiled", "direct"],
)
def test_other_calls_are_left_to_pytorch(launches, call):
    first, second = logits()
    assert_acts_as_pytorchs(lambda: call(first, second.exp()))
    assert not launches.called


def test_it_is_fused_inside_the_block_alone_even_after_an_error(launches):
    with pytest.raises(KeyError), kl_divergence.fusing_kl_div():
        summed(*logits())
        raise KeyError
    summed(*logits())
    assert launches.call_count == 1 and torch.kl_div is PYTORCHS


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_users_own_replacement_runs_and_stays(monkeypatch, made_inside):
    theirs = mock.Mock()
    monkeypatch.setattr(torch, "kl_div", PYTORCHS if made_inside else theirs)
    with kl_divergence.fusing_kl_div():
        if made_inside:
            torch.kl_div = theirs
        assert summed(*logits()) is theirs.return_value
    assert torch.kl_div is theirs
