"""Names the stretches of a run in which only lsaccel's Adam can change the weights.

An edit of `weight.data` leaves no trace, so FP8 copies of the weights last only while none of the user's code runs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence


class Custody:
    def __init__(self) -> None:
        self._watched: list[object] | None = None
        self._token: object | None = None

    def end(self) -> None:
        """The user's code is about to run, or may be."""
        self._watched = None

    def token(self, watched: Sequence[object], is_safe: Callable[[], bool]) -> object | None:
        """What `fp8.enabled` takes. `is_safe` is asked once a stretch, which also ends when `watched` changes."""
        if list(watched) != self._watched:
            self._watched, self._token = list(watched), object() if is_safe() else None
        return self._token
