"""Keeps the training log on standard output, whatever the order of imports.

Two of fairseq's tasks call ``logging.basicConfig`` as they are imported. Only the first such call counts, so once
``fairseq`` is loaded, the train script's own call (standard output, ``$LOGLEVEL``) would do nothing.
"""

from __future__ import annotations

import logging

_root = logging.getLogger()
_unconfigured_before_import = False
_stray_handlers: list[logging.Handler] = []


def note_state_before_import() -> None:
    global _unconfigured_before_import
    _unconfigured_before_import = not _root.handlers


def note_stray_handlers() -> None:
    if _unconfigured_before_import:
        _stray_handlers[:] = _root.handlers


def drop_stray_handlers() -> None:
    """Handlers that the user set up stay, and then so does fairseq's: the script would not replace it."""
    if _root.handlers == _stray_handlers:
        _root.handlers.clear()
