"""One line of the doctor's report."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Status(str, enum.Enum):
    OK = "ok"
    NOTE = "note"  # absent or slow, which is no fault on this machine
    PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    status: Status
    subject: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        margin = f"{self.status.value:<9}{self.subject:<15}"
        lines = self.text.splitlines() + ([f"fix: {self.fix}"] if self.fix else [])
        return margin + ("\n" + " " * len(margin)).join(lines)
