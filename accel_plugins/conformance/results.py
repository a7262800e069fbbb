"""The results of a run, as reports show them and as JSON holds them."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from accel_plugins.api.capabilities import KnownFault
from accel_plugins.conformance.outcome import FAILURES, SOUND, Verdict
from accel_plugins.conformance.plan import RankFacts
from accel_plugins.conformance.setting import Needs


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    """One case's verdict.

    :param topic: The name of the module that defines the case.
    :param rerun: A command that runs this case alone.
    :param dimensions: What describes the call, if the case is one plain call.
    :param substantial: A pass shows that data got from rank to rank.
    :param script: The file that reproduces this failure, or one like it.
    :param route: On an SDK backend, for one case of each dtype and reduce op: ``native``, ``derived`` or
        ``host``.
    """

    id: str
    op: str
    verdict: Verdict
    seconds: float = 0.0
    message: str = ""
    level: str = "collectives"
    topic: str = ""
    cause: str = ""
    detail: str = ""
    rerun: str = ""
    declared: bool = True
    needs: Needs = field(default_factory=Needs)
    ranks: tuple[int, ...] | None = None
    dimensions: Mapping[str, str] = field(default_factory=dict)
    substantial: bool = True
    script: str = ""
    route: str = ""

    @property
    def summary(self) -> str:
        """Its own words for what its ``cause`` has in common with others, numbers included."""
        is_raised = self.verdict in ("error", "unsupported") and re.search(r"\bN\b", self.cause)
        return re.sub(r"^rank \d+: ", "", self.message).partition("\n")[0] if is_raised else self.cause

    @property
    def is_account(self) -> bool:
        """Whether this is a pass at the faults level, whose message says what the backend did."""
        return self.level == "faults" and self.verdict == "pass"

    @property
    def falls_short(self) -> bool:
        return self.is_account and self.cause != SOUND


@dataclass(frozen=True)
class FaultSighting:
    """A known fault that was seen again: in how many cases, and one of them."""

    fault: KnownFault
    seen: int
    example: str

    @property
    def scope(self) -> str:
        versions = [f"{name} {wanted}" for name, wanted in self.fault.versions.items()]
        return "; ".join(filter(None, [*versions, self.fault.link]))

    @property
    def description(self) -> str:
        return self.fault.summary + (f" ({self.scope})" if self.scope else "")


@dataclass(kw_only=True)
class Run:
    """One backend on one kind of device.

    :param kind: ``SDK``, ``native`` or ``no plugin``.
    :param problems: What fails the run besides its cases: a missing device, a loss since the baseline.
    :param notes: What the reader should know, and doesn't fail the run.
    :param setup_error: Why the backend could not be tried.
    """

    backend: str
    device: str
    world_size: int
    torch: str = ""
    kind: str = ""
    evidence: str | None = None
    supports_coalescing: bool = False
    seed: int = 0
    seconds: float = 0.0
    ranks: list[RankFacts] = field(default_factory=list)
    known_faults: list[FaultSighting] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    setup_error: str = ""
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.backend} on {self.device}"

    @property
    def counts(self) -> Counter[str]:
        return Counter(case.verdict for case in self.cases)

    @property
    def failed(self) -> bool:
        return bool(self.problems) or any(case.verdict in FAILURES for case in self.cases)

    def by_cause(self, *verdicts: str) -> list[list[CaseResult]]:
        """Group the cases with these verdicts by their cause, if they have one, the commonest first."""
        groups = defaultdict(list)
        for case in self.cases:
            if case.verdict in verdicts and case.cause and not case.is_account:
                # The same exception is grouped across operations. Wrong values, hangs and crashes are not.
                op = case.op if case.verdict in ("wrong", "hang", "crash") else ""
                groups[case.verdict, op, case.cause].append(case)
        return sorted(groups.values(), key=len, reverse=True)


def exit_status(runs: Sequence[Run]) -> int:
    if any(run.failed for run in runs):
        return 1
    ran = any(case.verdict != "skipped" for run in runs for case in run.cases)
    return 0 if ran and not any(run.setup_error for run in runs) else 2


def to_json(runs: Sequence[Run]) -> str:
    return json.dumps({"format": 1, "runs": [asdict(run) for run in runs]}) + "\n"
