"""Whether a piece of a toolkit's source is as one of its releases has it.

An installed release has a hash of each file in its `RECORD`. A manifest, `manifests/PACKAGE.json`, has a digest of
each binding in the releases that fused code was compared with, so it also serves checkouts and edited files.
"""

from __future__ import annotations

import base64
import enum
import functools
import hashlib
import json
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from lsaccel.engine.checks.sources import Binding, Source

_MANIFESTS = Path(__file__).with_name("manifests")


class Verdict(enum.Enum):
    RELEASED = enum.auto()
    EDITED = enum.auto()
    UNKNOWN = enum.auto()  # as in a checkout of a version that has yet to be released


def verdict_on(binding: Binding, source: Source, module: str) -> Verdict:
    package = module.partition(".")[0]
    manifest = _manifest(package)
    # Anyone can build a wheel from an edited fork, so the record counts only where there may be newer releases.
    recorded = None if manifest["archived"] else _is_as_recorded(source, module)
    digests = manifest["modules"].get(module)
    if recorded or (digests is not None and binding.digest() in digests.split()):
        return Verdict.RELEASED
    listed = digests is not None and getattr(sys.modules[package], "__version__", None) in manifest["versions"]
    return Verdict.EDITED if manifest["archived"] or listed or recorded is False else Verdict.UNKNOWN


@functools.cache
def _manifest(package: str) -> dict[str, Any]:
    path = _MANIFESTS / f"{package}.json"
    return json.loads(path.read_text()) if path.is_file() else {"archived": False, "versions": [], "modules": {}}


@functools.cache
def _is_as_recorded(source: Source, module: str) -> bool | None:
    """None unless the module was installed from an index."""
    recorded = _record(module.partition(".")[0]).get(getattr(sys.modules.get(module), "__file__", ""))
    digest = base64.urlsafe_b64encode(hashlib.sha256(source.text).digest()).decode().rstrip("=")
    return None if not recorded else recorded == f"sha256={digest}"


@functools.cache
def _record(package: str) -> dict[str, str]:
    """The hash of each Python file, by its path."""
    distribution = next(iter(metadata.distributions(name=package)), None)
    if distribution is None or distribution.read_text("direct_url.json") is not None:
        return {}
    root = str(distribution.locate_file(""))
    rows = (line.rsplit(",", 2) for line in (distribution.read_text("RECORD") or "").splitlines())
    return {f"{root}/{row[0]}": row[1] for row in rows if row[0].endswith(".py")}
