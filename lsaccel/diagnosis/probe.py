"""Examines one framework in a process of its own.

PyTorch and TensorFlow can crash when they share a process, and a broken one must not end the report.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from lsaccel.diagnosis.findings import Finding, Status
from lsaccel.errors import UserError

_LOG_LINES = 6


def probe(framework: str, has_gpu: bool) -> Iterator[Finding]:
    """The findings of `examine(has_gpu)` in the module `with_<framework>`, as they arrive."""
    # Unlike -m, this keeps the current folder off the import path: it may hold a clone named `fairseq`.
    script = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve({framework!r}, {has_gpu})"
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=log, text=True) as child:
            assert child.stdout is not None
            for line in child.stdout:
                if line.startswith('["'):
                    status, *rest = json.loads(line)
                    yield Finding(Status(status), *rest)
        if child.returncode:
            log.seek(0)
            ending = "".join(log.readlines()[-_LOG_LINES:])
            text = f"the check ended with status {child.returncode}:\n{ending}"
            yield Finding(Status.PROBLEM, framework, text, f"pip install --force-reinstall {framework}")


def serve(framework: str, has_gpu: bool) -> None:
    # Findings keep the real standard output; whatever libraries print goes to the log.
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        try:
            for finding in importlib.import_module(f"{__package__}.with_{framework}").examine(has_gpu):
                print(json.dumps(finding), file=channel, flush=True)
        except UserError as error:
            text, _, fix = str(error).partition(" Run: ")
            print(json.dumps(Finding(Status.PROBLEM, "path", f"training will stop: {text}", fix)), file=channel)
