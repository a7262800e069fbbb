"""How a call ended on one rank."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Reply:
    """One rank's answer to a call.

    :param status: ``unusable`` stands for a ``SetupError``, and ``raised`` for any other exception.
    :param value: What the function returned.
    :param summary: One line on what went wrong: the exception, or the signal.
    :param detail: The traceback, or the stack of a rank that hung.
    :param output: What the rank wrote during the call. After a crash that includes its stack.
    """

    rank: int
    status: Literal["returned", "raised", "unusable", "hung", "died"]
    value: Any = None
    summary: str = ""
    detail: str = ""
    output: str = ""

    @property
    def troubled(self) -> bool:
        """Whether this rank may have left its peers waiting. A returned value can say so too."""
        return self.status != "returned" or bool(getattr(self.value, "left_peers_waiting", False))

    def __str__(self) -> str:
        lines = (f"rank {self.rank} {self.summary}", self.detail.rstrip(), self.output.rstrip())
        return "\n".join(filter(None, lines))
