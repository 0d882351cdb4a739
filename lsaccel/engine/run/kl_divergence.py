"""A stand-in for `torch.kl_div` in users' criteria, where PyTorch's makes a dozen passes over the vocabulary.

It allows whatever autograd would: changing an argument afterwards, and a second derivative.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lsaccel.engine.backend import backend_for
from lsaccel.engine.torch_private import builtin_kl_div, copy_on_write, in_function_transform
from lsaccel.ops.kl_divergence import kl_terms_backward, kl_terms_forward

FEWEST_TERMS = 1 << 20  # below this, the launches take longer than the passes
_NONE, _MEAN, _SUM = range(3)


@contextmanager
def fusing_kl_div() -> Iterator[None]:
    """Replaces `torch.kl_div` for a `with` block. A user's own replacement stays, even one made in the block."""
    if torch.kl_div is builtin_kl_div:
        torch.kl_div = kl_div
    try:
        yield
    finally:
        if torch.kl_div is kl_div:
            torch.kl_div = builtin_kl_div


def kl_div(input: Any, target: Any, *args: Any, **options: Any) -> torch.Tensor:
    """Fuses the calls that `torch.nn.functional.kl_div` makes, which name the reduction and then `log_target`."""
    usual = args in ((_NONE,), (_MEAN,), (_SUM,)) and options in ({"log_target": False}, {"log_target": True})
    if not (usual and _gains_by_fusing(input, target)):
        return builtin_kl_div(input, target, *args, **options)
    (reduction,), log_target = args, options["log_target"]
    terms = kl_terms_forward(backend_for(target), input.detach(), target.detach(), log_target)
    if torch.is_grad_enabled() and (input.requires_grad or target.requires_grad):
        if log_target:  # after the launch, because asking for a tensor's address counts as a write
            input, target = _as_it_is_now(input) if target.requires_grad else input, _as_it_is_now(target)
        terms = _Terms.apply(input, target, [terms], log_target)
    return terms if reduction == _NONE else terms.mean() if reduction == _MEAN else terms.sum()


def _gains_by_fusing(log_q: Any, target: Any) -> bool:
    return (
        not (torch.compiler.is_compiling() or in_function_transform())
        and all(_is_plain(tensor) for tensor in (log_q, target))
        and (log_q.shape, log_q.device) == (target.shape, target.device)
        and target.numel() >= FEWEST_TERMS
    )


def _is_plain(tensor: Any) -> bool:
    return (
        type(tensor) is torch.Tensor
        and (tensor.dtype, tensor.layout, tensor.is_nested) == (torch.float32, torch.strided, False)
        and (tensor.is_cuda or tensor.is_cpu)
        and tensor.is_contiguous()
    )


def _as_it_is_now(tensor: torch.Tensor) -> torch.Tensor:
    """A log-softmax keeps its result for its own backward pass, so that nobody may change it anyway."""
    is_kept = tensor.grad_fn is not None and tensor.grad_fn.name().startswith("LogSoftmaxBackward")
    return tensor if is_kept else copy_on_write(tensor)


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, log_q: torch.Tensor, target: torch.Tensor, terms: list[torch.Tensor], log_target: bool
    ) -> torch.Tensor:
        """In a list, `terms` is no input to autograd, so that the caller may change it in place."""
        ctx.save_for_backward(log_q if target.requires_grad else None, target)
        ctx.log_target = log_target
        return terms.pop()

    @staticmethod
    def backward(ctx: Any, d_terms: torch.Tensor) -> tuple[Any, ...]:
        log_q, target = ctx.saved_tensors
        if torch.is_grad_enabled():
            return *_differentiable_gradients(d_terms, log_q, target, ctx.log_target), None, None
        if d_terms.stride(-1) == 0:  # as after a sum
            d_terms = d_terms[..., 0]
        return *kl_terms_backward(backend_for(target), d_terms, log_q, target, ctx.log_target), None, None


def _differentiable_gradients(
    d_terms: torch.Tensor, log_q: torch.Tensor | None, target: torch.Tensor, log_target: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    weighted = d_terms * (target.exp() if log_target else target)
    if log_q is None:
        return -weighted, None
    return -weighted, weighted * (target - log_q + 1) if log_target else d_terms * (target.log() - log_q + 1)
