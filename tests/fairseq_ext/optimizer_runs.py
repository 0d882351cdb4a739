"""Shared by the optimizer, checkpoint and export tests."""

import torch

from lsaccel_startup.fairseq_repairs import WEIGHT_COPIES
from tests.support.backends import relative_error
from tests.support.fairseq_runs import load_checkpoint

LSACCEL = ("--user-dir", "lsaccel")
ONLY_OPTIMIZER = (*LSACCEL, "--lsaccel-parts", "optimizer")
LS_NAMES = ("--arch", "ls_transformer", "--criterion", "ls_label_smoothed_cross_entropy", "--optimizer", "ls_adam")
FP16 = ("--fp16", "--fp16-init-scale", 4)
# The keys' biases have a gradient of zero plus rounding noise, which Adam's usual epsilon would turn into full steps.
STEADY = ("--adam-eps", 1e-4)

# Stock looks up its flat fp32 weights by GPU index, and a CPU tensor's index is None.
# A patch of `current_device` itself would count as a change to stock's optimizer, and keep the fused one out.
FLATTEN_ON_CPU = "import torch; torch.cuda._lazy_init = torch._C._cuda_getDevice = lambda: None"

# Makes the installed fairseq build models as its git version does.
WITHOUT_COPIES = """
from fairseq.tasks.translation import TranslationTask
from lsaccel_startup.fairseq_repairs import strip_weight_copies
build = TranslationTask.build_model
TranslationTask.build_model = lambda *args, **kwargs: strip_weight_copies(build(*args, **kwargs))
"""

FROZEN_AND_LEARNING_CRITERION = """
import torch
from fairseq.tasks.translation import TranslationTask
build_model, build_criterion = TranslationTask.build_model, TranslationTask.build_criterion

def freeze(*args, **kwargs):
    model = build_model(*args, **kwargs)
    model.encoder.layers[0].requires_grad_(False)
    model.decoder.embed_tokens.requires_grad_(False)
    return model

def temper(*args, **kwargs):
    criterion = build_criterion(*args, **kwargs)
    criterion.gain = torch.nn.Parameter(torch.ones(()))
    criterion.register_forward_hook(lambda self, _, out: (out[0] * self.gain, *out[1:]))
    return criterion

TranslationTask.build_model, TranslationTask.build_criterion = freeze, temper
"""


def last(folder):
    return folder / "checkpoint_last.pt"


def weights(path):
    """A checkpoint's weights as one vector, without the unused copies."""
    model = load_checkpoint(path)["model"]
    names = [name for name in model if name.endswith((".weight", ".bias")) and not name.endswith(WEIGHT_COPIES)]
    return torch.cat([model[name].flatten() for name in sorted(names)])


def drift(actual, expected, start):
    """How far two checkpoints are apart, as a part of the way that the second has come from `start`."""
    origin = weights(start)
    return relative_error(weights(actual) - origin, weights(expected) - origin)


def column(run, key):
    return [update[key] for update in run.updates]
