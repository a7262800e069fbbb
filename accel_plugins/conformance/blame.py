"""Tells a device's fault from a backend's. The proof always comes from ranks that have made no group."""

from __future__ import annotations

import re
from collections.abc import Callable

from accel_plugins.conformance.outcome import Outcome
from accel_plugins.detection import gaps
from accel_plugins.launch import Rank, Ranks, Reply
from accel_plugins.support.selection import select


class Blame:
    """Looks for a gap only once a case that needs it has failed."""

    def __init__(self, ranks: Ranks, timeout: float) -> None:
        self._ranks, self._timeout = ranks, timeout
        #: How each gap's check ended on the first rank.
        self._checks: dict[str, Reply] = {}

    def review(self, case_id: str, outcome: Outcome, run_again: Callable[[], Outcome]) -> Outcome:
        """Return the verdict ``device`` if a gap explains this failure, and otherwise the failure."""
        target = self._ranks.target
        if target.device_type == "cpu" or self._ranks.in_process:
            return outcome
        for name, gap in gaps.GAPS.items():
            if not (gap.cases and select(gap.cases, [case_id], partial_words=False)):
                continue
            shown = self._check(name)
            if not (evidence := shown.summary if shown.status == "died" else shown.value):
                continue
            words = _without_numbers(outcome.cause if outcome.verdict == "crash" else outcome.message)
            is_alike = outcome.verdict != "wrong" and _without_numbers(gap.symptom or evidence) in words
            if is_alike or (gap.repair and self._passes_repaired(name, run_again)):
                script = gap.script(f"{target.device_type}:0", target.imports)
                return Outcome("device", outcome.message, gap.sentence, f"{script}\n# {evidence}")
        return outcome

    def _check(self, name: str) -> Reply:
        if name not in self._checks:
            self._ranks.start(group_timeout=None)
            self._checks[name] = self._ranks.call(f"{__name__}:check", name, timeout=self._timeout)[0]
            self._ranks.kill()
        return self._checks[name]

    def _passes_repaired(self, name: str, run_again: Callable[[], Outcome]) -> bool:
        self._ranks.call(f"{__name__}:repair", name, True, timeout=self._timeout)
        outcome = run_again()
        if self._ranks.running:
            self._ranks.call(f"{__name__}:repair", name, False, timeout=self._timeout)
        return outcome.verdict == "pass"


def _without_numbers(text: str) -> str:
    return re.sub(r"\d+", "", text)


def check(rank: Rank, name: str) -> str:
    return gaps.check(name, rank.device)


def repair(rank: Rank, name: str, is_on: bool) -> None:
    import torch

    if is_on:
        rank.state["unrepaired"] = getattr(torch, name)
        gaps.repair(name)
    elif "unrepaired" in rank.state:
        setattr(torch, name, rank.state.pop("unrepaired"))
