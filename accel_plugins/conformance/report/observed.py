"""Writes what a run saw as a ``Capabilities``, to start a ``NativePlugin`` from."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from accel_plugins.api.capabilities import (
    DTYPES,
    FORMS,
    OPERATIONS,
    RARE_DTYPES,
    REDUCE_OPS,
    Capabilities,
    KnownFault,
    Support,
)
from accel_plugins.conformance.grouping import shared_traits
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.results import CaseResult, Run
from accel_plugins.conformance.setting import Setting

_FLAGS = ("supports_splitting", "tags", "any_source")
_WORLD_ONLY = "lambda ranks, world_size: list(ranks) == list(range(world_size))"
Combination = tuple[str | None, str | None, str | None]


def to_python(run: Run) -> str:
    """Declare what passed, and what would still fail as known faults, so that the suite passes on it."""
    capabilities = _observe(run)
    lines = [
        f"# Observed by `accel-plugins test`: {run.title}, {run.world_size} rank(s), torch {run.torch}.",
        "from accel_plugins import Capabilities, KnownFault, Support",
        "",
        "capabilities = Capabilities(",
        "    ops={",
    ]
    for op in capabilities.ops:
        lines.append(f'        "{op}": (')
        for support in capabilities.supports(op):
            members = (f"                {member}," for member in _members(op, support))
            lines += ["            Support(", *members, "            ),"]
        lines.append("        ),")
    lines += ["    },", f"    refuses={_names(capabilities.refuses)},"]
    lines += [f"    {flag}={getattr(capabilities, flag)}," for flag in ("supports_coalescing", *_FLAGS)]
    if faults := list(_known_faults(run, capabilities)):
        lines += [
            "    # These failed. Fix each, or keep it here and say what goes wrong.",
            "    known_faults=(",
        ]
        for fault in faults:
            members = (
                f"            {name}={json.dumps(getattr(fault, name))}," for name in ("cases", "summary")
            )
            lines += ["        KnownFault(", *members, "        ),"]
        lines.append("    ),")
    return "\n".join([*lines, ")", ""])


def _observe(run: Run) -> Capabilities:
    cases = [case for case in run.cases if case.needs.op and case.verdict != "skipped"]
    plain = [case for case in cases if not (case.needs.forms or case.needs.flags)]
    working = _working(plain)
    usable = [case for case in cases if _combination(case) in working]
    ops = {}
    for op in OPERATIONS:
        of_op = [case for case in plain if case.needs.op == op and _combination(case) in working]
        if supports := list(_supports(op, working, _limits(of_op))):
            ops[op] = supports
    flags: dict[str, Any] = {"supports_coalescing": run.supports_coalescing}
    for flag in _FLAGS:
        tried = [case for case in usable if flag in case.needs.flags]
        flags[flag] = bool(tried) and all(case.verdict == "pass" and not case.message for case in tried)
    return Capabilities(ops=ops, refuses=_refused_forms(usable), **flags)


def _known_faults(run: Run, capabilities: Capabilities) -> Iterator[KnownFault]:
    """Cover the failures, and the refusals of what is now declared, with few words that match no pass."""
    setting = Setting(
        world_size=run.world_size, device_type=run.device, capabilities=capabilities, strict=False, dtypes=()
    )
    failed = [
        case
        for case in run.cases
        if case.verdict in (*FAILURES, "known")
        or (case.verdict == "unsupported" and setting.declares(case.needs, case.ranks))
    ]
    # A plugin's programs are drawn from what it declares, and so are other programs than these.
    failed = [case for case in failed if case.op != "program"]
    passed = [case for case in run.cases if case.verdict == "pass"]
    expressions: dict[str, list[str]] = defaultdict(list)
    for op in dict.fromkeys(case.op for case in failed):
        left = {case.id: case for case in failed if case.op == op}
        for words, cases in shared_traits([*left.values()], [c for c in passed if c.op == op], _words):
            expressions[cases[0].cause].append(f"({' and '.join([op, *words])})")
            left = {case_id: case for case_id, case in left.items() if case not in cases}
        for case in left.values():
            expressions[case.cause].append(case.id)
    for cause, terms in expressions.items():
        yield KnownFault(cases=" or ".join(terms), summary=cause)


def _words(case: CaseResult) -> list[str]:
    return case.id.partition("[")[2].rstrip("]").split("-")


def _combination(case: CaseResult) -> Combination:
    return case.needs.op, case.needs.dtype, case.needs.reduce_op


def _working(cases: Sequence[CaseResult]) -> set[Combination]:
    """Return what passed over twice as often as it failed. A refusal may be about size, and is ignored."""
    score: Counter[Combination] = Counter()
    for case in cases:
        if case.verdict != "unsupported" and (case.needs.dtype or case.needs.op == "barrier"):
            score[_combination(case)] += 1 if case.verdict == "pass" else -2
    return {combination for combination, points in score.items() if points > 0}


def _supports(op: str, working: set[Combination], limits: Support) -> Iterator[Support]:
    if (op, None, None) in working:
        yield limits
    dtypes_by_reduce_ops = defaultdict(list)
    for dtype in DTYPES + RARE_DTYPES:
        reduce_ops = tuple(name for name in REDUCE_OPS if (op, dtype, name) in working)
        if reduce_ops or (op, dtype, None) in working:
            dtypes_by_reduce_ops[reduce_ops].append(dtype)
    for reduce_ops, dtypes in dtypes_by_reduce_ops.items():
        yield replace(limits, dtypes=dtypes, reduce_ops=reduce_ops)


def _members(op: str, support: Support) -> Iterator[str]:
    if op != "barrier":
        yield f"dtypes={_names(support.dtypes)}"
    if "reduce" in op:
        yield f"reduce_ops={_names(support.reduce_ops)}"
    if support.multiple_of != 1:
        yield f"multiple_of={support.multiple_of}"
    if support.max_bytes is not None:
        yield f"max_bytes={support.max_bytes}"
    if support.groups is not None:
        yield f"groups={_WORLD_ONLY}"


def _limits(cases: Sequence[CaseResult]) -> Support:
    in_world = [case for case in cases if case.ranks is None]
    passed = {case.needs.nbytes or 0 for case in in_world if case.verdict == "pass"}
    refused = {case.needs.nbytes or 0 for case in in_world if case.verdict == "unsupported"}
    step, largest = math.gcd(*passed) or 1, max(passed, default=0)
    limits = Support()
    if any(size % step for size in refused):
        limits = replace(limits, multiple_of=step)
    if any(size > largest and size % step == 0 for size in refused):
        limits = replace(limits, max_bytes=largest)
    # A group of one may never reach the library.
    in_subgroups = {case.verdict for case in cases if case.ranks and len(case.ranks) > 1}
    if "unsupported" in in_subgroups and "pass" not in in_subgroups:
        limits = replace(limits, groups=lambda ranks, world_size: list(ranks) == list(range(world_size)))
    return limits


def _refused_forms(cases: Sequence[CaseResult]) -> list[str]:
    """Return the forms that were refused, or that failed and so can't be promised either.

    A refused case with several forms adds none if one of them is already known to be refused. Otherwise it
    adds those that no case tries alone, or failing that all of them.
    """
    sizes = {case.needs.nbytes for case in cases if case.verdict == "pass"} | {None}
    # In the other cases a refusal may be about something else than the form.
    cases = [case for case in cases if case.topic in ("values", "forms")]
    cases = [case for case in cases if case.ranks is None and case.needs.nbytes in sizes]
    alone = {case.needs.forms[0] for case in cases if len(case.needs.forms) == 1}
    refused: set[str] = set()
    for case in sorted(cases, key=lambda case: len(case.needs.forms)):
        forms = set(case.needs.forms)
        if case.verdict != "pass" and not forms & refused:
            refused |= forms - alone or forms
    return [form for form in FORMS if form in refused]


def _names(names: Collection[str]) -> str:
    return repr(tuple(names)).replace("'", '"')
