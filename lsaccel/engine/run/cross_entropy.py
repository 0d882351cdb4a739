"""The fused loss on logits that the caller has made.

It allows whatever autograd would: a gradient through the plain likelihood, and a second derivative.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from lsaccel.engine.backend import backend_for
from lsaccel.engine.params.weights import without_autocast
from lsaccel.engine.torch_private import copy_on_write
from lsaccel.ops.cross_entropy import CORRECT, LOSS, NLL, Smoothing, cross_entropy_backward, cross_entropy_forward


class Losses(NamedTuple):
    """For each row, in fp32."""

    loss: torch.Tensor  # smoothed
    nll: torch.Tensor
    correct: torch.Tensor


def cross_entropy(
    logits: torch.Tensor, targets: torch.Tensor, smoothing: Smoothing, ignore_index: int, shared: bool = False
) -> Losses:
    """With `shared`, the user's code may change the logits before the backward pass, as it may after a log-softmax."""
    logits, ids = logits.contiguous(), targets.to(torch.int32, copy=True)
    with without_autocast(logits.device):
        results = cross_entropy_forward(backend_for(logits), logits.detach(), ids, smoothing, ignore_index)
    if not (torch.is_grad_enabled() and logits.requires_grad):
        return Losses(results[LOSS], results[NLL], results[CORRECT])
    # The clone comes after the launch, because asking for a tensor's address counts as a write.
    loss, nll = _Losses.apply(copy_on_write(logits) if shared else logits, ids, results, smoothing, ignore_index)
    return Losses(loss, nll, results[CORRECT])


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: torch.Tensor, ids: torch.Tensor, results: torch.Tensor, smoothing: Smoothing, ignored: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(logits, ids, results)
        ctx.set_materialize_grads(False)
        ctx.smoothings, ctx.ignored = (smoothing, Smoothing()), ignored
        return results[LOSS].clone(), results[NLL].clone()

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor | None) -> tuple[Any, ...]:
        gradient = _differentiable_gradient if torch.is_grad_enabled() else _fused_gradient
        total = None
        for d_rows, smoothing in zip(d_outputs, ctx.smoothings, strict=True):
            if d_rows is not None:
                term = gradient(d_rows, ctx.saved_tensors, smoothing, ctx.ignored)
                total = term if total is None else total + term
        return total, None, None, None, None


def _fused_gradient(d_rows: torch.Tensor, saved: Any, smoothing: Smoothing, ignored: int) -> torch.Tensor:
    logits, ids, results = saved
    backend = backend_for(logits)
    with without_autocast(logits.device):
        return cross_entropy_backward(backend, d_rows.contiguous(), logits.detach(), ids, results, smoothing, ignored)


def _differentiable_gradient(d_rows: torch.Tensor, saved: Any, smoothing: Smoothing, ignored: int) -> torch.Tensor:
    logits, ids, _ = saved
    columns = torch.arange(logits.shape[1], device=logits.device)
    wanted = smoothing.target * (columns == ids[:, None]) + smoothing.uniform
    gradient = logits.softmax(1, dtype=torch.float32) * wanted.sum(1, keepdim=True) - wanted
    return (gradient * (d_rows * (ids != ignored))[:, None]).to(logits.dtype)
