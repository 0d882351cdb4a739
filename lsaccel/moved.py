"""Finds classes that have moved, under the names by which earlier releases pickled them."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType

_MODEL = "lsaccel.fairseq_ext.model"
_FLAT = dict.fromkeys(("FlatParameters", "Transient"), "lsaccel.engine.params.flat")
# For each module that is gone, the classes that stored pickles name in it, and where each of them is now.
MOVED = {
    "lsaccel.nn.flat": _FLAT,
    "lsaccel.engine.flat": _FLAT,
    "lsaccel.fairseq_ext.coders": {"FusedEncoder": f"{_MODEL}.encoder", "FusedDecoder": f"{_MODEL}.decoder"},
    "lsaccel.fairseq_ext.layers": dict.fromkeys(("FusedEncoderLayer", "FusedDecoderLayer"), f"{_MODEL}.layers"),
    "lsaccel.fairseq_ext.whole_step": {"WholeStep": f"{_MODEL}.whole_step"},
    "lsaccel.fairseq_ext.twins": dict.fromkeys(
        ("LSTransformerModel", "LSBARTModel", "LSTransformerLanguageModel"), "lsaccel.fairseq_ext.registry"
    ),
    "lsaccel.fairseq_ext.optimizer": {"LSAdam": "lsaccel.fairseq_ext.registry"},
}


class MovedModules:
    """An import finder and loader. It comes last, so Python asks it only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own empty module will do."""

    def exec_module(self, module: ModuleType) -> None:
        for name, home in MOVED[module.__name__].items():
            setattr(module, name, getattr(importlib.import_module(home), name))
