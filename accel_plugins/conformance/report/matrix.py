"""The operation-by-dtype matrix that every report shows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from accel_plugins.api.capabilities import DTYPES
from accel_plugins.conformance.case import LEVELS
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.results import CaseResult, Run

#: The modules whose cases vary the dtype. Those of the others go into the last two columns.
_ABOUT_DTYPES = ("values", "groups", "numerics", "combinations", "triples")
_SHORT_NAMES = "bool u8 i8 i16 i32 i64 e4m3 e5m2 f16 bf16 f32 f64 c64 c128"
#: The heading of each column, by dtype. ``forms`` has layouts, tags and the like.
COLUMNS = {**dict(zip(DTYPES, _SHORT_NAMES.split(), strict=True)), "forms": "forms", "other": "other"}
_LEGEND = {
    "pass": ("✓", "all pass"),
    "mixed": ("◈", "all pass; some reduce ops are not native"),
    "derived": ("◆", "all pass, derived by the SDK"),
    "host": ("⌂", "all pass, through host memory"),
    "partial": ("◐", "some refused"),
    "unsupported": ("○", "all refused"),
    "short": ("△", "falls short when a rank fails"),
    "known": ("!", "known fault"),
    "device": ("d", "the device can't"),
    "failed": ("✗", "failed"),
    "skipped": ("·", "skipped"),
}


@dataclass(frozen=True)
class Cell:
    """The cases of one operation in one column of the matrix."""

    cases: Sequence[CaseResult]

    @property
    def state(self) -> str:
        verdicts = {case.verdict for case in self.cases}
        if verdicts.intersection(FAILURES):
            return "failed"
        if excuses := [each for each in ("known", "device") if each in verdicts]:
            return excuses[0]
        if any(case.falls_short for case in self.cases):
            return "short"
        if "unsupported" in verdicts:
            return "partial" if "pass" in verdicts else "unsupported"
        routes = {case.route for case in self.cases if case.route}
        if routes - {"native"}:
            return "mixed" if "native" in routes else "host" if "host" in routes else "derived"
        return "pass" if "pass" in verdicts else "skipped"

    @property
    def symbol(self) -> str:
        return _LEGEND[self.state][0]

    @property
    def summary(self) -> str:
        return summarize(Counter(case.verdict for case in self.cases))


def matrix(run: Run) -> dict[str, list[Cell | None]]:
    """Return each operation's cells, in the order of ``COLUMNS``. Rows that span dtypes come first."""
    rows: dict[str, dict[str, list[CaseResult]]] = defaultdict(lambda: defaultdict(list))
    levels: dict[str, int] = {}
    for case in run.cases:
        rows[case.op][_column(case)].append(case)
        levels.setdefault(case.op, (*LEVELS, case.level).index(case.level))
    order = sorted(rows, key=lambda op: (len(rows[op]) <= 2, levels[op], op))
    return {op: [Cell(rows[op][name]) if name in rows[op] else None for name in COLUMNS] for op in order}


def _column(case: CaseResult) -> str:
    needs = case.needs
    # Every case of all_to_all has the list form, so that form alone doesn't put it under "forms".
    if case.topic == "forms" or set(needs.forms) - {"list_all_to_all"} or needs.flags:
        return "forms"
    if case.topic in _ABOUT_DTYPES and needs.dtype in DTYPES and f"[{needs.dtype}-" in case.id:
        return needs.dtype
    return "other"


def legend(run: Run) -> dict[str, tuple[str, str]]:
    """Return the symbol and the meaning of each state that the matrix shows."""
    states = {cell.state for cells in matrix(run).values() for cell in cells if cell}
    is_native = any(case.route == "native" for case in run.cases)
    entries = _LEGEND | ({"pass": ("✓", "all pass (natively, under a dtype)")} if is_native else {})
    return {state: entry for state, entry in entries.items() if state in states}


def summarize(counts: Counter[str]) -> str:
    order = ("pass", *FAILURES, "known", "device", "unsupported", "skipped")
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in order if counts[verdict])
