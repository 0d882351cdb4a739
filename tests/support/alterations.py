"""Changes that users make to a module or to its class, and that a description of its weights would miss."""

import functools

import torch
from torch.nn.utils import prune


class Squashing(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def change_class(product):
    product.__class__ = Squashing


def prune_weight(module):
    prune.l1_unstructured(module, "weight", 0.3)


def make_weight_a_buffer(module):
    weight = module.weight.detach().clone()
    del module.weight
    module.register_buffer("weight", weight)


def patch(monkeypatch, owner, name):
    """Makes a method or a function return other values, behind the original's name."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def scaling(*args, **kwargs):
        return _scaled(original(*args, **kwargs))

    monkeypatch.setattr(owner, name, scaling)


def _scaled(result):
    if isinstance(result, (tuple, list)):
        return type(result)([_scaled(result[0]), *result[1:]])
    if isinstance(result, dict):
        first = next(iter(result))
        return type(result)(**{**result, first: _scaled(result[first])})
    return 1.5 * result
