"""The one answer to "may fused code stand in for this?" when that answer is no."""

from __future__ import annotations

import logging

logger = logging.getLogger("lsaccel")


class Obstacle(ValueError):  # noqa: N818
    """Why a part of the work must run as the toolkit's code, or the user's. The message completes "because ...".

    A check raises it before anything has changed. Whoever has stock's code to go back to catches it and tells an
    `ObstacleLog`. Where there is no such code, it reaches the user as a ValueError.
    """


class ObstacleLog:
    """Warns once of each reason."""

    def __init__(self, toolkit: str) -> None:
        self._toolkit = toolkit
        self._told: set[str] = set()

    def warn(self, part: str, obstacle: object, cost: str = "which is slower") -> None:
        if str(obstacle) not in self._told:
            self._told.add(str(obstacle))
            logger.warning("lsaccel leaves %s to %s own code, %s, because %s.", part, self._toolkit, cost, obstacle)
