"""The kernels for the terms of a Kullback-Leibler divergence."""

import pytest
import torch

from lsaccel.ops.kl_divergence import kl_terms_backward, kl_terms_forward
from tests.support.backends import compare_with_reference, to_backend


def both_passes(backend, log_q, target, d_terms, d_rows, log_target):
    return (
        kl_terms_forward(backend, log_q, target, log_target),
        *kl_terms_backward(backend, d_terms, log_q, target, log_target),
        *kl_terms_backward(backend, d_rows, log_q, target, log_target),
        kl_terms_backward(backend, d_rows, None, target, log_target)[0],
    )


@pytest.mark.parametrize("log_target", [False, True])
@pytest.mark.parametrize("shape", [(3,), (2, 1), (5, 3), (3, 7, 211)], ids=str)
def test_the_kernels_match_their_references(kernel_backend, shape, log_target):
    log_q, log_p, d_terms = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    target = log_p if log_target else log_p.exp()
    compare_with_reference(kernel_backend, both_passes, log_q, target, d_terms, d_terms[..., 0], log_target)


@pytest.mark.parametrize("log_target", [False, True])
def test_impossible_tokens_give_what_pytorch_does(kernel_backend, log_target):
    log_q, p = torch.tensor([[-1, -torch.inf, -torch.inf, -1, torch.nan], [0, 0, 0.5, 0.5, 0.5]])
    given = log_q, p.log() if log_target else p
    results = both_passes(kernel_backend, *to_backend(kernel_backend, (*given, p + 1, p[0])), log_target)
    leaves = [each.clone().requires_grad_() for each in given]
    terms = torch.nn.functional.kl_div(*leaves, reduction="none", log_target=log_target)
    expected = terms, *torch.autograd.grad(terms, leaves, p + 1)
    torch.testing.assert_close(results[:3], expected, equal_nan=True, check_device=False)
