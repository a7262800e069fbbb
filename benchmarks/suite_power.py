"""Plants faults in a right backend, one at a time, and counts how many the suite's default level catches.

    python benchmarks/suite_power.py --faults 1000 --seed 7
    pip install expecttest && python benchmarks/suite_power.py --torch-tests

A fault is one of 12 ways to spoil a result, in one of 13 operations, under one or two conditions drawn from
the suite's dimensions: "gather drops the sign of zero if layout is strided and root is last". Those that can
never change anything are dropped. Each is planted around `torch.distributed` on `shm`, and reads its
conditions from the call's real arguments. It is caught if a case of its operation is `wrong` with it and
passes without it, with 4 ranks. torch's own tests are those of `distributed_test.py`.

The exit status is 1 if it catches under 99%.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

import click
from figure import Figure
from power.faults import Fault, draw

from accel_plugins.conformance.dimensions import describe
from accel_plugins.conformance.plan import SuitePlan
from accel_plugins.conformance.session import Session
from accel_plugins.launch import Ranks, Target, values

_SECONDS = 300


def switch(ranks: Ranks, fault: Fault | None) -> None:
    values(ranks.call("power.planting:switch", fault, timeout=_SECONDS))


def missed_by_the_suite(ranks: Ranks, faults: Sequence[Fault]) -> Iterator[Fault]:
    """A fault is caught if a case of its operation is ``wrong`` with it, and passes without it."""
    session = Session(ranks, SuitePlan(), _SECONDS)
    rows = {
        case_id: describe(listed.call, listed.case.ranks, ranks.target.world_size) if listed.call else {}
        for case_id, listed in session.cases.items()
    }
    for fault in faults:
        cases = [case_id for case_id, listed in session.cases.items() if listed.case.op == fault.op]
        # The order only saves time.
        cases.sort(key=lambda case_id: not fault.matches(fault.op, rows[case_id]))
        switch(ranks, fault)
        results = (session.run(case_id) for case_id in cases if "bad_call" not in case_id)
        failure = next((result for result in results if result.verdict not in ("pass", "skipped")), None)
        switch(ranks, None)
        if failure is None:
            yield fault
        elif failure.verdict != "wrong" or session.run(failure.id).verdict != "pass":
            raise click.ClickException(
                f"{fault}: {failure.id} fails for another reason: {failure.message}\n{failure.detail}"
            )


def missed_by_torch(ranks: Ranks, faults: Sequence[Fault]) -> Iterator[Fault]:
    """Each test runs once with no fault, which shows its calls, and then with each fault that those meet."""

    def run(name: str) -> tuple[bool, list[tuple[str, dict[str, str]]]]:
        replies = ranks.call("power.torch_tests:run", name, timeout=_SECONDS)
        if any(reply.status == "returned" and not reply.value.passed for reply in replies):
            return False, []
        return True, [call for ending in values(replies) for call in ending.calls]

    ranks.start()  # without the suite's groups
    calls_of = {}
    for name in values(ranks.call("power.torch_tests:names", timeout=_SECONDS))[0]:
        passed, calls_of[name] = run(name)
        if not passed:
            raise click.ClickException(f"torch's {name} fails with no fault planted.")
    print(f"{sum(map(bool, calls_of.values()))} of torch's tests make calls")
    for fault in faults:
        switch(ranks, fault)
        if all(
            run(name)[0] for name, calls in calls_of.items() if any(fault.matches(*call) for call in calls)
        ):
            yield fault


@click.command(help=__doc__)
@click.option("--faults", "count", type=click.IntRange(1, 10_000), default=1000, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--world-size", type=click.IntRange(min=3), default=4, show_default=True)
@click.option("--torch-tests", is_flag=True, help="Also give the same faults to torch's own backend tests.")
def main(count: int, seed: int, world_size: int, torch_tests: bool) -> None:
    faults, dropped = draw(count, seed, world_size)
    print(f"{count} faults from seed {seed}; {dropped} more could never fire", flush=True)
    with Ranks(
        Target(backend="shm", device_type="cpu", world_size=world_size, imports=("power.planting",))
    ) as ranks:
        missed = list(missed_by_the_suite(ranks, faults))
        for fault in missed:
            print(f"missed: {fault}")
        power = Figure("caught by the default level", 100 - 100 * len(missed) / count, "%", at_least=99)
        print(power, flush=True)
        if torch_tests:
            missed = list(missed_by_torch(ranks, faults))
            print(Figure("caught by torch's own tests", 100 - 100 * len(missed) / count, "%"))
    sys.exit(0 if power.met else 1)


if __name__ == "__main__":
    main()
