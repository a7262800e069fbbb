"""Mutates the C library of the `ccl` template, and counts how many mutants the suite's default level catches.

    python benchmarks/suite_mutants.py --mutants 200 --seed 31337

A mutant has one operator, bound, offset or constant changed, or one statement dropped, in the code that moves
or computes data; connecting and the checks of arguments are left alone. It is caught if a case fails with 3
ranks. A sample of the level's plain calls runs first.

The exit status is 1 if it catches under 97% of those that benchmarks/power/harmless.json doesn't excuse.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
from figure import Figure
from power.mutants import Mutant, in_random_order

from accel_plugins import scaffold
from accel_plugins.conformance.outcome import FAILURES
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.session import Session
from accel_plugins.conformance.verdicts import judge
from accel_plugins.launch import RankFailure, Ranks, Target

#: For each reason, the changed lines that it excuses.
HARMLESS = json.loads(Path(__file__).with_name("power").joinpath("harmless.json").read_text())
_SECONDS = 3


def compiles(source: str, library: Path) -> bool:
    command = ["cc", "-shared", "-fPIC", "-fwrapv", "-pthread", "-O1", "-w", "-x", "c", "-", "-o", library]
    library.unlink(missing_ok=True)
    return not subprocess.run(command, input=source, text=True, capture_output=True, check=False).returncode


class Judge:
    """Runs the default level's cases until one fails. Those that have caught a mutant come first."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._session = ranks, Session(ranks, SuitePlan(), _SECONDS)
        ranks.init_seconds = _SECONDS
        kinds = {}
        for case_id, listed in self._session.cases.items():
            if (call := listed.call) and not listed.case.skip and not listed.case.ranks and call.nbytes:
                size = call.nbytes.bit_length() // 7 if call.dtype == "float32" else 0
                kinds.setdefault((call.op, call.dtype, call.reduction, size, call.data), case_id)
        self._sample = [
            each
            for (_, dtype, *_), each in kinds.items()
            if dtype[-2:] in ("32", "64") or dtype == "bfloat16"
        ]

    def catcher(self, is_whole: bool) -> str | None:
        """A sample of the level that catches a mutant shows that all of it does."""
        self._ranks.kill()
        for case_id in self._session.cases if is_whole else list(self._sample):
            if self._fails(case_id):
                self._sample = [case_id, *(each for each in self._sample if each != case_id)]
                return case_id
        return None

    def _fails(self, case_id: str) -> bool:
        listed, session = self._session.cases[case_id], self._session
        if listed.case.skip:
            return False
        if listed.call is None:
            return session.run(case_id).verdict in FAILURES
        try:
            arguments = session.plan, listed.call, listed.case.ranks, 0
            replies = self._ranks.call(
                "accel_plugins.conformance.rank_side:run_call", *arguments, timeout=_SECONDS, grace=0.1
            )
        except RankFailure:
            return True
        return judge(replies).verdict in FAILURES and listed.declared


def compiled(source: str, seed: int, library: Path) -> Iterator[Mutant]:
    """Leave each mutant's library in place. One whose machine code has come up before is no mutant."""
    seen = {library.read_bytes()}
    for mutant in in_random_order(source, seed):
        if compiles(mutant.applied_to(source), library) and (code := library.read_bytes()) not in seen:
            seen.add(code)
            yield mutant


@click.command(help=__doc__)
@click.option("--mutants", "count", type=click.IntRange(1), default=200, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--sample-only", is_flag=True, help="Give a survivor of the sample no run of the whole level.")
def main(count: int, seed: int, sample_only: bool) -> None:
    with contextlib.ExitStack() as cleanup:
        os.chdir(folder := Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
        package = scaffold.write_package("mutant", "ccl").parent.resolve()
        with (package / "backend.py").open("a") as file:
            file.write("\n__import__('accel_plugins').register(MutantPlugin)\n")
        sys.path.append(str(package.parent))
        source, library = (folder / "mutant/standin/standin.c").read_text(), package / "libstandin.so"
        assert compiles(source, library)
        target = Target(backend="mutant", device_type="cpu", world_size=3, imports=("accel_mutant.backend",))
        suite = Judge(cleanup.enter_context(Ranks(target)))
        if failure := suite.catcher(is_whole=False):
            raise click.ClickException(f"{failure} fails with no mutation.")
        caught = missed = harmless = 0
        for _, mutant in zip(range(count), compiled(source, seed, library), strict=False):
            reason = next((reason for reason, lines in HARMLESS.items() if str(mutant) in lines), None)
            if suite.catcher(False) or (not (reason or sample_only) and suite.catcher(True)):
                caught += 1
            else:
                missed, harmless = missed + (not reason), harmless + bool(reason)
                print(f"line {mutant.line + 1}: {mutant}\n    {reason or 'MISSED'}", flush=True)
    print(f"seed {seed}: {caught} caught, {missed} missed, {harmless} harmless")
    power = Figure(
        "caught, of those that can change a result", 100 * caught / (caught + missed), "%", at_least=97
    )
    print(power)
    sys.exit(0 if power.met else 1)


if __name__ == "__main__":
    main()
