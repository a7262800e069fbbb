"""Writes what a run saw as a ``Capabilities``, to start a ``NativePlugin`` from."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from accel_plugins.capabilities import DTYPES, FORMS, OPERATIONS, RARE_DTYPES, REDUCE_OPS
from accel_plugins.conformance.results import CaseResult, Run

_FLAGS = ("supports_splitting", "tags", "any_source")
_WORLD_ONLY = "lambda ranks, world_size: list(ranks) == list(range(world_size))"
Combination = tuple[str | None, str | None, str | None]


def to_python(run: Run) -> str:
    """Declare what passed. No ``KnownFault`` is written for a failure: the user adds those."""
    cases = [case for case in run.cases if case.needs.op and case.verdict != "skipped"]
    plain = [case for case in cases if not (case.needs.forms or case.needs.flags)]
    working = _working(plain)
    usable = [case for case in cases if _combination(case) in working]
    lines = [
        f"# Observed by `accel-plugins test`: {run.title}, {run.world_size} rank(s), torch {run.torch}.",
        "from accel_plugins import Capabilities, Support",
        "",
        "capabilities = Capabilities(",
        "    ops={",
    ]
    for op in OPERATIONS:
        of_op = [case for case in plain if case.needs.op == op and _combination(case) in working]
        if supports := list(_supports(op, working, _limits(of_op))):
            lines += [f'        "{op}": (', *supports, "        ),"]
    lines += ["    },", f"    refuses={_names(_refused_forms(usable))},"]
    lines.append(f"    supports_coalescing={run.supports_coalescing},")
    for flag in _FLAGS:
        tried = [case for case in usable if flag in case.needs.flags]
        lines.append(
            f"    {flag}={bool(tried) and all(c.verdict == 'pass' and not c.message for c in tried)},"
        )
    return "\n".join([*lines, ")", ""])


def _combination(case: CaseResult) -> Combination:
    return case.needs.op, case.needs.dtype, case.needs.reduce_op


def _working(cases: Sequence[CaseResult]) -> set[Combination]:
    """Return what passed over twice as often as it failed. A refusal may be about size, and is ignored."""
    score: Counter[Combination] = Counter()
    for case in cases:
        if case.verdict != "unsupported" and (case.needs.dtype or case.needs.op == "barrier"):
            score[_combination(case)] += 1 if case.verdict == "pass" else -2
    return {combination for combination, points in score.items() if points > 0}


def _supports(op: str, working: set[Combination], limits: list[str]) -> Iterator[str]:
    if (op, None, None) in working:
        yield f"            Support({', '.join(limits)}),"
    dtypes_by_reduce_ops = defaultdict(list)
    for dtype in DTYPES + RARE_DTYPES:
        reduce_ops = tuple(name for name in REDUCE_OPS if (op, dtype, name) in working)
        if reduce_ops or (op, dtype, None) in working:
            dtypes_by_reduce_ops[reduce_ops].append(dtype)
    for reduce_ops, dtypes in dtypes_by_reduce_ops.items():
        members = [
            f"dtypes={_names(dtypes)}",
            *[f"reduce_ops={_names(reduce_ops)}"] * bool(reduce_ops),
            *limits,
        ]
        yield from (
            "            Support(",
            *(f"                {member}," for member in members),
            "            ),",
        )


def _limits(cases: Sequence[CaseResult]) -> list[str]:
    in_world = [case for case in cases if case.ranks is None]
    passed = {case.needs.nbytes or 0 for case in in_world if case.verdict == "pass"}
    refused = {case.needs.nbytes or 0 for case in in_world if case.verdict == "unsupported"}
    step, largest = math.gcd(*passed) or 1, max(passed, default=0)
    limits = []
    if any(size % step for size in refused):
        limits.append(f"multiple_of={step}")
    if any(size > largest and size % step == 0 for size in refused):
        limits.append(f"max_bytes={largest}")
    # A group of one may never reach the library.
    in_subgroups = {case.verdict for case in cases if case.ranks and len(case.ranks) > 1}
    if "unsupported" in in_subgroups and "pass" not in in_subgroups:
        limits.append(f"groups={_WORLD_ONLY}")
    return limits


def _refused_forms(cases: Sequence[CaseResult]) -> list[str]:
    """Return the forms that were refused.

    A refused case with several forms adds none if one of them is already known to be refused. Otherwise it
    adds those that no case tries alone, or failing that all of them.
    """
    sizes = {case.needs.nbytes for case in cases if case.verdict == "pass"} | {None}
    cases = [case for case in cases if case.ranks is None and case.needs.nbytes in sizes]
    alone = {case.needs.forms[0] for case in cases if len(case.needs.forms) == 1}
    refused: set[str] = set()
    for case in sorted(cases, key=lambda case: len(case.needs.forms)):
        forms = set(case.needs.forms)
        if case.verdict == "unsupported" and not forms & refused:
            refused |= forms - alone or forms
    return [form for form in FORMS if form in refused]


def _names(names: Sequence[str]) -> str:
    return repr(tuple(names)).replace("'", '"')
