"""Finds classes that have moved, under the names by which earlier releases pickled them."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

# A module that is gone -> the modules that now hold its classes.
MOVED = {
    "lsaccel.nn.flat": ["lsaccel.engine.flat"],
    "lsaccel.nn.backend": ["lsaccel.engine.backend"],
    "lsaccel.optim.launches": ["lsaccel.engine.launches"],
    "lsaccel.fairseq_ext.coders": ["lsaccel.fairseq_ext.model.encoder", "lsaccel.fairseq_ext.model.decoder"],
    "lsaccel.fairseq_ext.layers": ["lsaccel.fairseq_ext.model.layers"],
    "lsaccel.fairseq_ext.whole_step": ["lsaccel.fairseq_ext.model.whole_step"],
    "lsaccel.fairseq_ext.twins": ["lsaccel.fairseq_ext.registry"],
    "lsaccel.fairseq_ext.optimizer": ["lsaccel.fairseq_ext.registry"],
    "lsaccel.fairseq_ext.optimizer_fused": ["lsaccel.fairseq_ext.trainer.fused_optimizer"],
}


class MovedModules:
    """An import finder and loader. It comes last, so Python asks it only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own empty module will do."""

    def exec_module(self, module: ModuleType) -> None:
        for home in map(importlib.import_module, MOVED[module.__name__]):
            vars(module).update((name, value) for name, value in vars(home).items() if not name.startswith("__"))
