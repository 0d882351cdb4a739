"""What the tests of the training loop, of several ranks and of faults share."""

import json
import re
import textwrap
from pathlib import Path

import pytest
import torch

from tests.support.fairseq_runs import load_checkpoint

LSACCEL = ("--user-dir", "lsaccel")
DEVICES = [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]
# A prelude under which the CPU path records and replays graphs.
STAND_IN_GRAPHS = f"""
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.support import stand_in_graphs
capturer = stand_in_graphs.install()
"""
AMP_ON_A_CPU = """
import functools, torch
from lsaccel.fairseq_ext.trainer import update
from lsaccel_startup.fairseq_repairs.patching import overlay
def on_the_cpu(device, enabled):
    print("autocast", torch.float16)
    return torch.autocast("cpu", torch.float16)
update.torch = overlay(torch, autocast=on_the_cpu)
torch.cuda.amp.GradScaler = functools.partial(torch.amp.GradScaler, "cpu")
"""
_CLOCKS = ("wps", "ups", "wall", "gb_free")

_NOTES = """
import json, os, sys, torch
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer
RANK = int(os.environ.get("RANK", 0))

def note(name, value):
    print(f"NOTE {name} {json.dumps(value)}\\n", end="", flush=True)  # one write, since the saver's thread logs too

def around(owner, name):
    def install(wrapper):
        inner = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(inner, *args, **kwargs))
    return install
"""


def script(*sources):
    """A prelude in which `note(name, value)` reports to `notes`, and `@around(owner, name)` wraps a method."""
    return "\n".join([_NOTES, *map(textwrap.dedent, sources)])


def notes(run, name):
    return [json.loads(text) for text in re.findall(rf"^NOTE {name} (.*)$", run.stdout, re.MULTILINE)]


def assert_same_logs(ours, stock, tags=("train_inner", "train", "valid")):
    """The same keys in the same order and, clocks and memory apart, the same values to one unit of the last digit."""
    assert stock.updates
    for tag in tags:
        for got, expected in zip(ours.records(tag), stock.records(tag), strict=True):
            assert list(got) == list(expected)
            for key, value in expected.items():
                if not key.endswith(_CLOCKS):
                    unit = 0 if key.endswith("lr") else 0.011 if key.endswith("ppl") else 0.0011
                    assert got[key] == pytest.approx(value, abs=unit, rel=1e-5), (tag, key)


def weights(folder):
    return load_checkpoint(folder / "checkpoint_last.pt")["model"]


def distance(ours, expected):
    """The relative error over our tensors. A key bias has no gradient but rounding, which Adam magnifies."""
    names = [name for name in ours if not name.endswith(("k_proj.bias", "_float_tensor", "version"))]
    got, wanted = (torch.cat([tensors[name].flatten().double() for name in names]) for tensors in (ours, expected))
    return float((got - wanted).norm() / wanted.norm())
