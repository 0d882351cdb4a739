"""Makes the `lsaccel` logger's lines visible in a script that has not set logging up."""

from __future__ import annotations

import logging


def show_log() -> None:
    """By itself Python would show only the warnings, and a fused run would say nothing."""
    logger, handler = logging.getLogger("lsaccel"), logging.StreamHandler()
    logger.setLevel(logger.level or logging.INFO)
    handler.addFilter(lambda _: not logging.root.handlers and logger.handlers == [handler])
    logger.addHandler(handler)
