"""Errors of 1% in the fused layers' logic, and faults in their kernels, which the rehearsal must find."""

import pytest
import torch

from lsaccel.blocks.attention import CrossAttention, SelfAttention
from lsaccel.blocks.embedding import Embedding
from lsaccel.blocks.feed_forward import FeedForward
from lsaccel.engine.backend import CudaBackend, ReferenceBackend

SUBLAYERS = (SelfAttention, CrossAttention, FeedForward)
LOGIC = [*((kind, half) for kind in SUBLAYERS for half in ("forward", "backward")), (Embedding, "forward")]


@pytest.fixture
def rehearsing(monkeypatch, caplog):
    """Turns the rehearsal on, and returns a function that gives its lines of the log."""
    monkeypatch.setenv("LSACCEL_NO_REHEARSAL", "")
    caplog.set_level("INFO", "lsaccel")
    return lambda: [message for message in caplog.messages if "rehearsal" in message]


def plant_in_logic(monkeypatch, kind, half):
    right = getattr(kind, half)

    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        return (1.01 * result[0], *result[1:]) if isinstance(result, tuple) else 1.01 * result

    monkeypatch.setattr(kind, half, wrong)


def plant_in_kernel(monkeypatch, source):
    """The 16-bit kernels of one source file leave the last quarter of each output at zero."""
    for backend in (ReferenceBackend, CudaBackend):

        def execute(self, call, args, outputs, right=backend.execute):
            right(self, call, args, outputs)
            for output in outputs if source in call.kernel.file else ():
                if output.dtype in (torch.float16, torch.bfloat16):
                    output.detach()[..., -max(output.shape[-1] // 4, 1) :] = 0

        monkeypatch.setattr(backend, "execute", execute)
