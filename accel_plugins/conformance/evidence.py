"""How much of a backend a run really exercised. The absence of failures alone shows nothing."""

from __future__ import annotations

from collections.abc import Iterator

from accel_plugins.conformance.results import CaseResult, Run

#: The shares of the cases beyond which a report says loudly that they were left out.
_MOST_SKIPPED, _MOST_REFUSED = 0.2, 0.5


def summary(run: Run) -> str:
    """Return the sentence with which every report starts."""
    wanted = [case for case in run.cases if case.substantial]
    shown = [case for case in wanted if case.verdict == "pass"]
    if not wanted:
        return "Exercised: none of the selected cases is about moving data between ranks."
    operations = " of ".join(str(len({case.op for case in cases})) for cases in (shown, wanted))
    dtypes = " of ".join(str(len(_dtypes(cases))) for cases in (shown, wanted))
    return (
        f"Exercised: {len(shown):,} of the {len(wanted):,} cases that move data passed "
        f"({100 * len(shown) // len(wanted)}%), in {operations} operations and {dtypes} dtypes."
    )


def gaps(run: Run) -> Iterator[str]:
    """Describe a mass of skips or of refusals. Neither fails a run in which something of substance passed."""
    for verdict, word, limit in (
        ("skipped", "skipped", _MOST_SKIPPED),
        ("unsupported", "refused", _MOST_REFUSED),
    ):
        if run.counts[verdict] > limit * len(run.cases):
            example = max((group for group in run.by_cause(verdict)), key=len, default=None)
            reason = f" The commonest reason: {example[0].cause}" if example else ""
            yield f"{run.counts[verdict]:,} of {len(run.cases):,} cases were {word}.{reason}"


def missing_evidence(run: Run) -> Iterator[str]:
    """Fail a run in which nothing of substance passed. If only barriers, say, were selected, those count."""
    if run.failed or all(case.verdict == "skipped" for case in run.cases):
        return  # it is no success anyway
    wanted = [case for case in run.cases if case.substantial and case.level != "faults"] or run.cases
    if not any(case.verdict == "pass" for case in wanted):
        yield f"Nothing of substance passed: all {len(wanted):,} such cases were refused, skipped or known."


def _dtypes(cases: list[CaseResult]) -> set[str]:
    return {case.needs.dtype for case in cases if case.needs.dtype}
