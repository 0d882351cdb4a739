"""Gated linear attention as its definition has it, a token at a time."""

import torch
from torch.nn import functional


def recurrence(q, k, v, log_decay, reverse=False):
    """For one sentence of `[length, heads, size]` tensors."""
    if reverse:
        return recurrence(*(tensor.flip(0) for tensor in (q, k, v, log_decay))).flip(0)
    state, outputs = q.new_zeros(*k.shape[1:], v.shape[2]), []
    for query, key, value, decay in zip(q, k, v, log_decay.exp(), strict=True):
        state = decay[:, :, None] * state + key[:, :, None] * value[:, None, :]
        outputs.append(torch.einsum("hk,hkv->hv", query, state) * q.shape[2] ** -0.5)
    return torch.stack(outputs)


def plain_layer(weights, x, heads, epsilon=1e-5):
    """The whole layer for one sentence `[length, width]`, from the names of a `state_dict`."""

    def project(name, x=x):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    q, k, v, gate = (project(f"{name}_proj").unflatten(1, (heads, -1)) for name in "qkvg")
    out = 0
    for name, reverse in (("gk_proj", False), ("gk_proj_reverse", True)):
        if f"{name}.0.weight" in weights:
            log_decay = functional.logsigmoid(project(f"{name}.1", project(f"{name}.0"))) / 16
            out = out + recurrence(q, k, v, log_decay.view(k.shape), reverse)
    normed = out * (out.square().mean(2, keepdim=True) + epsilon).rsqrt() * weights["g_norm_swish_gate.weight"]
    return project("o_proj", (normed * functional.silu(gate)).flatten(1))
