"""The ways in which a case can end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Verdict = Literal["pass", "wrong", "error", "hang", "crash", "unsupported", "known", "device", "skipped"]
FAILURES = ("wrong", "error", "hang", "crash")
#: The cause of a fault case in which the backend did all that is asked. Its message says what that was.
SOUND = "it behaved well"


@dataclass(frozen=True)
class Outcome:
    """How a case ended.

    :param message: What happened. On a pass, the advice.
    :param cause: The same words for every case that fails for this reason; reports group by it.
    :param detail: Stacks, and what the ranks printed.
    """

    verdict: Verdict
    message: str = ""
    cause: str = ""
    detail: str = ""
