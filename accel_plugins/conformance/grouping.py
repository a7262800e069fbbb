"""Groups failures by what they share, such as "every all_reduce with float16, strided, in a subgroup"."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from accel_plugins.conformance.results import CaseResult, Run

_MOST_TRAITS = 3
_PHRASES = {
    "form": "the {} form",
    "reduce_op": "op {}",
    "size": "{} tensors",
    "layout": "{} layout",
    "root": "the {} rank as root",
    "group_size": "{} rank(s)",
    "apart": "input and output apart",
    "in_place": "input and output overlapping",
    "world": "the default group",
    "reordered": "a reordered group",
    "with_rank0": "a subgroup that has rank 0",
    "without_rank0": "a group without rank 0",
    "async": "async_op",
    "blocking": "a blocking call",
}


@dataclass(frozen=True)
class FailureGroup:
    """Failures that are likely to be one fault.

    :param description: What they share and no case that passed has. Empty if nothing sets them apart.
    """

    cases: list[CaseResult]
    description: str = ""


def failure_groups(run: Run, *verdicts: str) -> list[FailureGroup]:
    """Group the cases with these verdicts, the largest group first."""
    alike, passed = defaultdict(list), defaultdict(list)
    for case in run.cases:
        if case.dimensions and case.verdict == "pass":
            passed[case.op].append(case)
        elif case.dimensions and case.verdict in verdicts:
            alike[case.op, case.verdict, "" if case.verdict == "wrong" else case.cause].append(case)
    groups = []
    for (op, _, _), failed in alike.items():
        for traits, cases in shared_traits(failed, passed[op], _traits):
            if len(cases) > 1:
                groups.append(
                    FailureGroup(cases, " with ".join(filter(None, [f"every {op}", ", ".join(traits)])))
                )
    described = {case.id for group in groups for case in group.cases}
    rest = replace(run, cases=[case for case in run.cases if case.id not in described])
    groups += map(FailureGroup, rest.by_cause(*verdicts))
    return sorted(groups, key=lambda group: -len(group.cases))


def shared_traits(
    failed: Sequence[CaseResult],
    passed: Sequence[CaseResult],
    traits_of: Callable[[CaseResult], Sequence[str]],
) -> Iterator[tuple[tuple[str, ...], list[CaseResult]]]:
    """Yield a few traits that no passed case has together, and the failures that have them.

    The traits that explain the most come first. A failure that none explains is left out.
    """

    def subsets(case: CaseResult) -> Iterator[tuple[str, ...]]:
        traits = traits_of(case)
        for count in range(_MOST_TRAITS + 1):
            yield from itertools.combinations(traits, count)

    if all(case.substantial for case in failed):
        # That an empty call or a group of one passes says nothing about a fault in moving data.
        passed = [case for case in passed if case.substantial]
    harmless = {subset for case in passed for subset in subsets(case)}
    suspects: dict[tuple[str, ...], set[int]] = defaultdict(set)
    for index, case in enumerate(failed):
        for subset in subsets(case):
            if subset not in harmless:
                suspects[subset].add(index)
    left = set(range(len(failed)))
    while suspects := {subset: found & left for subset, found in suspects.items() if found & left}:
        best = max(suspects, key=lambda subset: (len(suspects[subset]), -len(subset)))
        left -= suspects[best]
        yield best, [failed[index] for index in sorted(suspects[best])]


def _traits(case: CaseResult) -> list[str]:
    values = case.dimensions
    traits = [_PHRASES.get(name, _PHRASES.get(value, "{}")).format(value) for name, value in values.items()]
    wider = {
        "a subgroup": values["group"] != "world",
        "peers": values["group_size"] != "1",
        "data": values["size"] != "empty",
        "a layout that is not contiguous": values["layout"] not in ("dense", "offset"),
    }
    return traits + [trait for trait, holds in wider.items() if holds]
