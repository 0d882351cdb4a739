"""Fused CUDA training for sequence-to-sequence Transformers."""

import sys as _sys

from lsaccel import moved as _moved

__version__ = "0.1.0"

_sys.meta_path.append(_moved.MovedModules())


def _imported_as_user_dir() -> bool:
    """Whether fairseq's own ``--user-dir`` loader is the importer, as it is when the start-up hook is off."""
    frame = _sys._getframe(1).f_back
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
        frame = frame.f_back
    return frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) == (
        "fairseq.utils",
        "import_user_module",
    )


if _imported_as_user_dir():
    __import__("lsaccel_startup").install()
    __import__("lsaccel.fairseq_ext", fromlist=["activate"]).activate()
