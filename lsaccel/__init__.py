"""Fused CUDA training for sequence-to-sequence Transformers."""

import os as _os
import sys as _sys

from lsaccel import moved as _moved

__version__ = "0.1.0"

_sys.meta_path.append(_moved.MovedModules())


def _imported_as_user_dir() -> bool:
    """Whether fairseq's own ``--user-dir`` loader is the importer, as it is when the start-up hook is off."""
    loader = getattr(_sys.modules.get("fairseq.utils"), "import_user_module", None)
    folders = getattr(loader, "memo", ())  # it notes each folder before it imports it
    return _os.path.realpath(__path__[0]) in map(_os.path.realpath, folders)


if _imported_as_user_dir():
    __import__("lsaccel_startup").install()
    __import__("lsaccel.fairseq_ext", fromlist=["activate"]).activate()
