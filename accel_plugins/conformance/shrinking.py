"""Shrinks one failure of each group to its smallest form, and writes that out as a script."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.grouping import failure_groups
from accel_plugins.conformance.outcome import FAILURES, Outcome
from accel_plugins.conformance.program import Program, Step
from accel_plugins.conformance.results import CaseResult, Run
from accel_plugins.conformance.session import Session

#: How many simpler calls may fail in each way. Each hang costs a timeout, and each crash a restart.
_MOST_STEPS = {"wrong": 60, "error": 60, "crash": 10, "hang": 3}
_MOST_SCRIPTS = 50
Attempt = tuple[CallSpec, tuple[int, ...] | None]


def write_scripts(run: Run, session: Session, folder: Path) -> None:
    """Write a script for each group of failures, known ones too, and name it in the group's results."""
    groups = [*failure_groups(run, *FAILURES), *failure_groups(run, "known")]
    scripts: dict[str, str] = {}
    written: set[str] = set()
    for group in groups:
        # The plainest is the least likely to have a second fault in it.
        example = min((case for case in group.cases if case.dimensions), key=_plainness, default=None)
        if example is None or (call := session.cases[example.id].call) is None:
            continue
        if len(written) == _MOST_SCRIPTS:
            run.notes.append(f"Only the {_MOST_SCRIPTS} largest groups of failures got a script.")
            break
        (call, ranks), outcome = shrink(session, (call, example.ranks), example.declared)
        if outcome.verdict not in FAILURES:
            run.notes.append(f"{example.id} did not fail again, so it got no script.")
            continue
        case_id = Case(op=call.op, variant=call.variant, ranks=ranks).id
        heading = f"{case_id} on {run.title}, torch {run.torch}\n\n{outcome.verdict}: {outcome.message}"
        written.add(
            path := save_script(session, Step(call, ranks), folder, f"{run.title} {case_id}", heading)
        )
        scripts.update({case.id: path for case in group.cases})
    run.cases = [replace(case, script=scripts[case.id]) if case.id in scripts else case for case in run.cases]
    if written:
        run.notes.append(f"{len(written)} script(s) in {folder} reproduce the failures and known faults.")


def save_script(session: Session, program: Program | Step, folder: Path, title: str, heading: str) -> str:
    """Return the path of the script, which is named after the title."""
    path = folder / (re.sub(r"\W+", "_", title.replace(" on ", " ", 1)).strip("_") + ".py")
    if (text := session.script_for(program, heading)) and session.reports:
        try:
            folder.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            raise SetupError(f"{path} could not be written: {error.strerror}.") from error
    return str(path)


def fails_alike(result: Outcome, first: Outcome) -> bool:
    """Another exception is another matter, such as the refusal of a simpler call."""
    return result.verdict == first.verdict and (result.verdict != "error" or result.cause == first.cause)


def _plainness(case: CaseResult) -> tuple[bool, int]:
    return case.dimensions["dtype"] != "float32", case.id.count("-")


def shrink(session: Session, attempt: Attempt, declared: bool) -> tuple[Attempt, Outcome]:
    """Simplify a call for as long as it fails in the same way. Return it, and how it fails."""
    outcome = session.try_call(*attempt, declared)
    tried = {attempt}
    for _ in range(_MOST_STEPS.get(outcome.verdict, 0)):
        for simpler in simpler_calls(*attempt, len(session.rank_facts), session.plan.dtypes):
            if simpler not in tried:
                tried.add(simpler)
                result = session.try_call(*simpler, declared)
                if fails_alike(result, outcome):
                    attempt, outcome = simpler, result
                    break
        else:
            break
    return attempt, outcome


def simpler_calls(
    call: CallSpec, ranks: tuple[int, ...] | None, world_size: int, dtypes: tuple[str, ...]
) -> Iterator[Attempt]:
    """Yield valid calls that are simpler in one way each."""
    if ranks is not None:
        yield call, None
    size = len(ranks) if ranks else world_size
    calls = [
        replace(call, asynchronous=False),
        replace(call, root=0),
        replace(call, in_place=False),
        replace(call, form="", entries=0, mixes_dtypes=False),
        replace(call, mixes_dtypes=False),
        replace(call, entries=min(call.entries, 2)),
        replace(call, entries=call.entries * 3 // 4),
        replace(call, data="" if call.data == "wraps" else call.data),
        replace(call, layout="dense"),
    ]
    if "float32" in dtypes and call.reduce_op not in ("band", "bor", "bxor") and call.data != "wraps":
        calls.append(replace(call, dtype="float32"))
    calls.append(replace(call, reduce_op="sum"))
    calls += [
        replace(call, shape=shape)
        for shape in _smaller(call.shape, 3 if call.layout == "channels_last" else 1)
    ]
    yield from ((each, ranks) for each in calls if each.possible(size))


def _smaller(shape: tuple[int, ...], least_dimensions: int) -> Iterator[tuple[int, ...]]:
    shapes = [(1,), (2,), (2, 2), (2, 2, 2), (math.prod(shape),)]
    for axis, length in enumerate(shape):
        lengths = [length // 2, length - 1] if length <= 8 else [length // 16, length // 2, length * 7 // 8]
        shapes += [(*shape[:axis], each, *shape[axis + 1 :]) for each in lengths]
        shapes.append(shape[:axis] + shape[axis + 1 :])
    for each in shapes:
        if (
            len(each) >= least_dimensions
            and (math.prod(each), len(each)) < (math.prod(shape), len(shape))
            and all(each)
        ):
            yield each
