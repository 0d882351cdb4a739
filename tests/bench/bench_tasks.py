"""Tasks for the tests' workers."""

import os
import signal
import time
from pathlib import Path

from lsaccel.bench.harness import turn
from lsaccel.errors import UserError


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def look_at_the_others(gib):
    turn.claim(gib)
    claimed = time.monotonic()
    turn.take()
    others = [state_of(pid) for pid in turn.paused]
    return {"pid": os.getpid(), "others": others, "held": (claimed, time.monotonic())}


def fail(how):
    if how == "die":
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "hang":
        signal.pause()
    if how == "run out once" and not (marker := Path("../tried")).exists():
        marker.touch()
        how = "run out"
    errors = {
        "run out": RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"),
        "raise": KeyError("bug"),
        "refuse": UserError("bad corpus"),
    }
    if how in errors:
        raise errors[how]
    return {}


def brief_quality(run):
    from lsaccel.bench.quality import worker

    worker._TIMED_UPDATES = 4
    return worker.measure(run)
