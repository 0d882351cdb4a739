"""The start-up hook: repairs fairseq and NeurST at the moment they are imported.

``lsaccel_startup.pth`` calls :func:`install` in every interpreter, so this module loads almost nothing. It stands
apart from ``lsaccel`` because fairseq expects to be the first to import a user directory.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # importing typing would slow every interpreter's start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

__all__ = ["install"]

# Watched module -> (its repairs, the function to call before the module runs, the one to call after).
_WATCHED = {
    "fairseq": ("fairseq_repairs", "before_import", "after_import"),
    "fairseq_cli": ("fairseq_repairs", "before_scripts", None),
    "fairseq_cli.train": ("fairseq_repairs", "before_train_script", None),
    "neurst": ("neurst_repairs", "before_import", "after_import"),
}


def install() -> None:
    """Repair fairseq and NeurST when they are imported, or now if they already are. Safe to call again."""
    if any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Watcher())
    for name, (repairs, before, after) in _WATCHED.items():
        if name in sys.modules and after:
            _call(repairs, before)
            _call(repairs, after)


def _call(repairs: str, function: str | None) -> None:
    if function:
        getattr(__import__(f"{__name__}.{repairs}", fromlist=[function]), function)()


class _Watcher:
    """Finds nothing itself: takes the other finders' answer, and runs the repairs around the module's code."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                # A bare folder of that name, such as a clone's top level, is not the toolkit.
                if spec.loader is not None and spec.origin is not None:
                    _surround(spec, *_WATCHED[name])
                return spec
        return None


def _surround(spec: ModuleSpec, repairs: str, before: str, after: str | None) -> None:
    assert spec.loader is not None
    run_module = spec.loader.exec_module

    def exec_module(module: ModuleType) -> None:
        if module.__spec__ is not spec:  # a zip file's loader serves many modules
            return run_module(module)
        _call(repairs, before)
        run_module(module)
        _call(repairs, after)

    spec.loader.exec_module = exec_module  # type: ignore[method-assign]
