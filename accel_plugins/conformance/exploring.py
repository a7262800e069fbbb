"""``--explore``: runs random programs until the time is up, and shrinks those that fail."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from accel_plugins.conformance.outcome import FAILURES, Outcome
from accel_plugins.conformance.program import Program, Step
from accel_plugins.conformance.results import CaseResult
from accel_plugins.conformance.session import Session
from accel_plugins.conformance.shrinking import fails_alike, save_script, simpler_calls

#: A backend that fails so often has shown enough.
_MOST_FAILURES = 3
#: How many simpler programs are tried. Each hang costs a timeout.
_MOST_ATTEMPTS = {"wrong": 200, "error": 200, "crash": 100, "hang": 12}


def explore(session: Session, seconds: float, title: str, folder: Path) -> Iterator[CaseResult]:
    """Yield a result for each program. Their seeds count up from the plan's, and at least one runs."""
    deadline, failures = time.monotonic() + seconds, 0
    for seed in itertools.count(session.plan.seed):
        started = time.monotonic()
        program, is_over = session.draw(seed, started > deadline)
        if (is_over and seed > session.plan.seed) or failures == _MOST_FAILURES or session.has_lost_ranks:
            return
        outcome, script, case_id = session.try_program(program), "", f"program[seed{seed}]"
        if is_failure := outcome.verdict in FAILURES:
            failures += 1
            program, outcome = _shrink(session, program, outcome)
            outcome = replace(
                outcome, detail="\n".join([outcome.detail, "The steps:", *map(str, program)]).strip()
            )
            if not session.has_lost_ranks:
                heading = f"{case_id} on {title}\n\n{outcome.verdict}: {outcome.message}"
                script = save_script(session, program, folder, f"{title} {case_id}", heading)
        yield CaseResult(
            id=case_id,
            op="program",
            seconds=round(time.monotonic() - started, 5),
            rerun=session.command("--explore", "0", seed=seed) * is_failure,
            substantial=len(session.rank_facts) > 1,
            script=script,
            **vars(outcome),
        )


def _shrink(session: Session, program: Program, outcome: Outcome) -> tuple[Program, Outcome]:
    """Each attempt gets fresh ranks, as the script will."""
    if session.has_lost_ranks:
        return program, outcome
    if not fails_alike(session.try_program(program, afresh=True), outcome):
        note = " (not again on fresh ranks: it is a race, or needs the programs before it)"
        return program, replace(outcome, message=outcome.message + note)
    tried, attempts = {program}, _MOST_ATTEMPTS[outcome.verdict]
    while True:
        for simpler in (each for each in _simpler(program, session) if each not in tried):
            if len(tried) > attempts or session.has_lost_ranks:
                return program, outcome
            tried.add(simpler)
            if fails_alike(result := session.try_program(simpler, afresh=True), outcome):
                program, outcome = simpler, result
                break
        else:
            return program, outcome


def _simpler(program: Program, session: Session) -> Iterator[Program]:
    """Yield the program without runs of steps, the longest first, and then with one step made simpler."""
    for length in (-(-len(program) // parts) for parts in (2, 4, 8, len(program)) if len(program) > 1):
        yield from (program[:start] + program[start + length :] for start in range(0, len(program), length))
    for place, step in enumerate(program):
        yield from ((*program[:place], each, *program[place + 1 :]) for each in _simpler_steps(step, session))


def _simpler_steps(step: Step, session: Session) -> Iterator[Step]:
    yield Step(step.call, step.ranks, step.number)
    plain = Step(step.call)
    for name in ("thread", "drops_inputs", "lag", "waits", "layouts", "repeats"):
        yield replace(step, **{name: getattr(plain, name)})
    yield from (replace(step, repeats=max(step.repeats * eighths // 8, 1)) for eighths in (4, 7))
    for call, ranks in simpler_calls(step.call, step.ranks, len(session.rank_facts), session.plan.dtypes):
        if ranks == step.ranks or not (step.layouts or step.waits):
            yield replace(step, call=call, ranks=ranks)
