"""The operation-by-dtype matrix that every report shows."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from accel_plugins.capabilities import DTYPES
from accel_plugins.conformance.case import FAILURES
from accel_plugins.conformance.results import Run

_OTHER = "other"
_SHORT_NAMES = "bool u8 i8 i16 i32 i64 e4m3 e5m2 f16 bf16 f32 f64 c64 c128"
#: The heading of each column, by dtype.
COLUMNS = {**dict(zip(DTYPES, _SHORT_NAMES.split(), strict=True)), _OTHER: _OTHER}
#: The symbol and the meaning of each state.
LEGEND = {
    "pass": ("✓", "all pass"),
    "partial": ("◐", "some refused"),
    "unsupported": ("○", "all refused"),
    "known": ("!", "known fault"),
    "failed": ("✗", "failed"),
    "skipped": ("·", "skipped"),
}


@dataclass(frozen=True)
class Cell:
    counts: Counter[str]

    @property
    def state(self) -> str:
        counts = self.counts
        if any(counts[verdict] for verdict in FAILURES):
            return "failed"
        if counts["known"]:
            return "known"
        if counts["unsupported"]:
            return "partial" if counts["pass"] else "unsupported"
        return "pass" if counts["pass"] else "skipped"

    @property
    def symbol(self) -> str:
        return LEGEND[self.state][0]

    @property
    def summary(self) -> str:
        return summarize(self.counts)


def matrix(run: Run) -> dict[str, list[Cell | None]]:
    """Return each operation's cells, in the order of ``COLUMNS``."""
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for case in run.cases:
        counts[case.op][case.needs.dtype if case.needs.dtype in DTYPES else _OTHER][case.verdict] += 1
    rows = {op: [Cell(row[name]) if name in row else None for name in COLUMNS] for op, row in counts.items()}
    return dict(
        sorted(rows.items(), key=lambda item: sum(cell is not None for cell in item[1]) < len(DTYPES))
    )


def summarize(counts: Counter[str]) -> str:
    order = ("pass", *FAILURES, "known", "unsupported", "skipped")
    return ", ".join(f"{counts[verdict]:,} {verdict}" for verdict in order if counts[verdict])
