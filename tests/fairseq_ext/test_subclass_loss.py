"""A user's subclass of the label-smoothed criterion gets stock's numbers from the fused `compute_loss`."""

import pickle

import pytest
import torch
from fairseq.criterions import label_smoothed_cross_entropy
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion

from lsaccel.errors import UserError
from lsaccel.fairseq_ext import subclass_loss
from tests.fairseq_ext.models import DEVICES, VOCABULARY, build, error, make_sample, make_task


class Own(LabelSmoothedCrossEntropyCriterion):
    pass


class OwnProbabilities(Own):
    def get_lprobs_and_target(self, model, net_output, sample):
        return super().get_lprobs_and_target(model, (2 * net_output[0],), sample)


@pytest.fixture
def fused_calls(monkeypatch):
    calls, fused = [], subclass_loss.cross_entropy
    monkeypatch.setattr(subclass_loss, "cross_entropy", lambda *args, **kw: calls.append(None) or fused(*args, **kw))
    return calls


def both(kind=Own, **settings):
    stock, fused = (kind(make_task(), False, 0.1, **settings) for _ in range(2))
    assert subclass_loss.fuse_compute_loss(fused)
    return stock, fused


def compare(use, criteria, device="cpu", dtype=torch.float32, tolerance=1e-5):
    """`use(compute_loss, logits)` gives a scalar. Its value and its gradient must be stock's."""
    model, sample, results = build(), make_sample(device=device), []
    for criterion in criteria:
        torch.manual_seed(0)
        leaf = torch.randn(*sample["target"].shape, VOCABULARY).to(device, dtype).requires_grad_()

        def compute_loss(logits, criterion=criterion, **options):
            return criterion.compute_loss(model, (logits,), sample, **options)

        value = use(compute_loss, leaf * 1)
        value.backward()
        results.append((value, leaf.grad))
    assert all(error(found, wanted) < tolerance for wanted, found in zip(*results, strict=True))


def weighted_tokens(compute_loss, logits):
    loss, nll = compute_loss(logits, reduce=False)
    weights = torch.arange(len(loss), device=loss.device)[:, None]
    return (weights * loss).sum() + (weights.flip(0) * nll).sum()


def changed_afterwards(compute_loss, logits):
    loss, _ = compute_loss(logits)
    logits[..., 5] = -9
    return loss + logits.div_(3).float().softmax(-1).square().sum()


def gradient_penalty(compute_loss, logits):
    loss, nll = compute_loss(logits)
    (gradient,) = torch.autograd.grad(loss + 2 * nll, logits, create_graph=True)
    return gradient.float().square().sum()


def two_backward_passes(compute_loss, logits):
    loss, _ = compute_loss(logits)
    loss.backward(retain_graph=True)
    return loss


USES = {
    "loss": lambda compute_loss, logits: compute_loss(logits)[0],
    "likelihood": lambda compute_loss, logits: compute_loss(logits)[1],
    "twice": lambda compute_loss, logits: compute_loss(logits)[0] + compute_loss(logits)[1],
    "strided": lambda compute_loss, logits: compute_loss(logits.transpose(0, 1).contiguous().transpose(0, 1))[0],
    **{use.__name__: use for use in (weighted_tokens, changed_afterwards, gradient_penalty, two_backward_passes)},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
@pytest.mark.parametrize("prefix", [0, 1])
@pytest.mark.parametrize("use", USES)
def test_losses_and_gradients_are_stocks(use, prefix, dtype, tolerance, device, fused_calls):
    compare(USES[use], both(ignore_prefix_size=prefix), device, dtype, tolerance)
    assert fused_calls


def test_an_override_of_the_probabilities_runs(fused_calls):
    compare(USES["loss"], both(OwnProbabilities))
    assert not fused_calls


def test_a_patched_loss_function_runs(monkeypatch, fused_calls):
    def likelihood_only(lprobs, target, *args, **kwargs):
        return (torch.nn.functional.nll_loss(lprobs, target),) * 2

    monkeypatch.setattr(label_smoothed_cross_entropy, "label_smoothed_nll_loss", likelihood_only)
    compare(USES["loss"], both())
    assert not fused_calls


def test_a_target_outside_the_vocabulary_is_named():
    sample = make_sample()
    sample["target"][0, 0] = VOCABULARY
    with pytest.raises(UserError, match=f"target token id {VOCABULARY} is outside"):
        both()[1](build(), sample)


def test_the_criterion_keeps_its_name_and_can_be_pickled(fused_calls):
    criterion = pickle.loads(pickle.dumps(both()[1]))
    with torch.no_grad():
        criterion(build(), make_sample())
    assert type(criterion).__name__ == "Own" and fused_calls


@pytest.mark.gpu
def test_the_logits_are_not_copied():
    model, sample, criterion = build(), make_sample(device="cuda"), both()[1]
    logits = torch.randn(*sample["target"].shape, 1 << 16, device="cuda", requires_grad=True) * 1
    before = torch.cuda.memory_allocated()
    loss, _ = criterion.compute_loss(model, (logits,), sample)
    logits.log_softmax(-1)  # reading them makes no copy either
    assert loss.requires_grad and torch.cuda.memory_allocated() - before < logits.nbytes / 4
