"""The support matrix, for a vendor's README."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from accel_plugins.conformance import evidence
from accel_plugins.conformance.grouping import failure_groups
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.report.matrix import COLUMNS, legend, matrix, summarize
from accel_plugins.conformance.results import Run


def to_markdown(runs: Sequence[Run]) -> str:
    return "\n\n".join(["# Support matrix", *(block for run in runs for block in _blocks(run))]) + "\n"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def plain(text: str) -> str:
    """Keep someone else's words from being read as markup."""
    return re.sub(r"([\\`*\[\]<>|&~]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def _blocks(run: Run) -> Iterator[str]:
    yield f"## {plain(run.title)}"
    if run.setup_error:
        yield f"Not {'finished' if run.cases else 'run'}: {plain(run.setup_error)}"
    if not run.cases:
        return
    yield evidence.summary(run)
    yield from (f"**{plain(gap)}**" for gap in evidence.gaps(run))
    devices = ", ".join(sorted({rank.device_name for rank in run.ranks}))
    versions = ", ".join(f"{name} {value}" for rank in run.ranks[:1] for name, value in rank.versions.items())
    yield plain(f"{run.world_size} rank(s) on {devices or run.device}; {versions}.")
    yield f"{len(run.cases):,} cases: {summarize(run.counts)}."
    rows = (
        [plain(op), *(cell.symbol if cell else "" for cell in cells)] for op, cells in matrix(run).items()
    )
    yield table(["Operation", *COLUMNS.values()], rows)
    yield ", ".join(f"{symbol} {meaning}" for symbol, meaning in legend(run).values())
    sections = {
        "Failures": [
            f"{len(group.cases)} x {group.description or group.cases[0].id}: {group.cases[0].summary}"
            for group in failure_groups(run, *FAILURES)
        ]
        + run.problems,
        "Known faults": [sighting.description for sighting in run.known_faults],
        "The device's, not the backend's": [
            f"{len(group)} x {group[0].id}: {group[0].cause}" for group in run.by_cause("device")
        ],
        "Refused": [
            f"{len(group)} x {group[0].id}: {group[0].summary}" for group in run.by_cause("unsupported")
        ],
        "When a rank fails": [f"{case.id}: {case.message}" for case in run.cases if case.falls_short],
        "Notes": run.notes,
    }
    for heading, items in sections.items():
        if items:
            yield f"### {heading}"
            yield "\n".join(f"- {plain(item)}" for item in items)
