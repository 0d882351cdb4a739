"""A task for the tests' workers: it does what its spec says."""

import os
import signal
import time

from lsaccel.errors import UserError

_rehearsed = []


def rehearse(spec):
    if spec == "fail in rehearsal":
        raise RuntimeError("no room yet")
    _rehearsed.append(time.monotonic())


def measure(spec):
    began = time.monotonic()
    if spec == "die":
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if spec == "one rank fails":
        import torch

        if torch.distributed.get_rank() == 0:
            signal.pause()
    errors = {
        "run out": RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"),
        "raise": KeyError("bug"),
        "one rank fails": KeyError("bug"),
        "refuse": UserError("bad corpus"),
    }
    if spec in errors:
        raise errors[spec]
    return {"pid": os.getpid(), "rehearsed": _rehearsed, "span": (began, time.monotonic())}
