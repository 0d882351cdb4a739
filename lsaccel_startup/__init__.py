"""The start-up hook: repairs fairseq and NeurST at the moment they are imported.

``lsaccel_startup.pth`` calls :func:`install` in every interpreter, so this module loads almost nothing. It stands
apart from ``lsaccel`` because fairseq expects to be the first to import a user directory.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every interpreter's start
if TYPE_CHECKING:
    from collections.abc import Sequence
    from contextlib import AbstractContextManager
    from importlib.machinery import ModuleSpec
    from types import ModuleType

__all__ = ["install"]

# Module -> a file that the real one has in its folder, and the context manager that surrounds its import.
# The file tells the toolkit from a user's module of the same name, and from a fairseq too old for these repairs.
_HOOKED = {
    "fairseq": ("models/transformer/transformer_config.py", "fairseq_repairs.importing_fairseq"),
    "fairseq.dataclass.utils": ("configs.py", "fairseq_repairs.importing_dataclass_utils"),
    "fairseq.models.model_utils": ("transformer/transformer_config.py", "fairseq_repairs.importing_model_utils"),
    "fairseq_cli": ("hydra_train.py", "fairseq_repairs.importing_scripts"),
    "fairseq_cli.train": ("hydra_train.py", "fairseq_repairs.importing_train_script"),
    "neurst": ("cli/run_exp.py", "neurst_repairs.importing_neurst"),
}


def install() -> None:
    """Repair fairseq and NeurST when they are imported, or now if they already are. Safe to call again."""
    if any(isinstance(finder, _RepairingFinder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _RepairingFinder())
    for name in ("fairseq", "neurst"):
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec is not None and _is_toolkit(name, spec):
            with _repairs(name):
                pass


class _RepairingFinder:
    """Finds nothing itself: takes the other finders' answer, and runs the repairs around the module's code."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _HOOKED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if _is_toolkit(name, spec):
                    _repair_on_import(name, spec)
                return spec
        return None


def _is_toolkit(name: str, spec: ModuleSpec) -> bool:
    read_file = getattr(spec.loader, "get_data", None)  # unlike open(), this reads from a zip file too
    if read_file is None or spec.origin is None:
        return False
    try:
        read_file(os.path.join(os.path.dirname(spec.origin), _HOOKED[name][0]))
    except OSError:
        return False
    return True


def _repair_on_import(name: str, spec: ModuleSpec) -> None:
    assert spec.loader is not None
    run_module = spec.loader.exec_module

    def exec_module(module: ModuleType) -> None:
        if module.__spec__ is not spec:  # a zip file's loader serves many modules
            return run_module(module)
        with _repairs(name):
            run_module(module)

    spec.loader.exec_module = exec_module  # type: ignore[method-assign]


def _repairs(name: str) -> AbstractContextManager[None]:
    module, _, function = _HOOKED[name][1].partition(".")
    return getattr(__import__(f"{__name__}.{module}", fromlist=[function]), function)()
