"""How much of a backend a run really exercised. The absence of failures alone shows nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator

from accel_plugins.conformance.results import CaseResult, Run

#: The shares of the cases beyond which a report says loudly that they were left out.
_MOST_SKIPPED, _MOST_REFUSED = 0.2, 0.5
_ALONE = "One rank moves no data between ranks, so this run is no pass for the backend."


def summary(run: Run) -> str:
    """Return the sentence with which every report starts."""
    if run.world_size == 1:
        return _ALONE
    wanted = [case for case in run.cases if case.substantial and case.verdict != "skipped"]
    shown = [case for case in wanted if case.verdict == "pass"]
    if not wanted:
        return "Exercised: none of the cases that ran is about moving data between ranks."
    counts = [[len({case.op for case in cases}), len(_dtypes(cases))] for cases in (shown, wanted)]
    scope = " and ".join(
        f"{f'{some} of ' * (some < most)}{most} {noun}{'s' * (most > 1)}"
        for noun, some, most in zip(("operation", "dtype"), *counts, strict=True)
        if most
    )
    if len(shown) == len(wanted) == 1:
        return f"Exercised: the 1 case that moves data and can run here passed, in {scope}."
    share = "all" if len(shown) == len(wanted) else f"{len(shown):,} of the"
    return f"Exercised: {share} {len(wanted):,} cases that move data and can run here passed, in {scope}."


def gaps(run: Run) -> Iterator[str]:
    """Describe a mass of skips or of refusals. Neither fails a run in which something of substance passed."""
    for verdict, word, limit in (
        ("skipped", "skipped", _MOST_SKIPPED),
        ("unsupported", "refused", _MOST_REFUSED),
    ):
        # A case for another number of ranks says nothing of the backend.
        groups = [
            group for group in run.by_cause(verdict) if not re.fullmatch(r"it needs .*ranks", group[0].cause)
        ]
        if (count := sum(map(len, groups))) > limit * len(run.cases):
            reason = f" The commonest reason: {groups[0][0].summary}"
            yield f"{count:,} of {len(run.cases):,} cases were {word}.{reason}"


def missing_evidence(run: Run) -> Iterator[str]:
    """Fail a run in which nothing of substance passed. If only barriers, say, were selected, those count."""
    if run.failed or all(case.verdict == "skipped" for case in run.cases):
        return  # it is no success anyway
    if run.world_size == 1:
        yield f"{_ALONE} Use --world-size 2, with --share-devices if there is one device."
        return
    wanted = [case for case in run.cases if case.substantial and case.level != "faults"] or run.cases
    if not any(case.verdict == "pass" for case in wanted):
        yield f"Nothing of substance passed: all {len(wanted):,} such cases were refused, skipped or known."


def _dtypes(cases: list[CaseResult]) -> set[str]:
    return {case.needs.dtype for case in cases if case.needs.dtype}
