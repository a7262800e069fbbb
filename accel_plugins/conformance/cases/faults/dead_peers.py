"""A rank is killed. Survivors must raise by the group's timeout, and should do so within two seconds."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch.distributed as dist

from accel_plugins import lost_ranks
from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.faults import calls
from accel_plugins.conformance.faults.scenario import fault_case
from accel_plugins.conformance.faults.trial import PROMPT_SECONDS, Trial
from accel_plugins.conformance.setting import Setting

# Large enough to take a transport several steps, so that the kill lands between two of them.
_STREAMED_COUNT = 2**19


def cases(setting: Setting) -> Iterator[Case]:
    def case(variant: str, function: Callable[..., None], name: str, victim: int) -> Case:
        variant = f"{name}-{variant}-rank{victim}"
        return fault_case(
            setting, "dead_peer", variant, function, name, uses=calls.needs(name), victim=victim
        )

    last = setting.world_size - 1
    for position, name in enumerate(calls.CALLS):
        first_victim, second_victim = (0, last) if position % 2 else (last, 0)
        yield case("awaited", dies_while_awaited, name, first_victim)
        yield case("midway", dies_midway, name, second_victim)
    yield case("forked_child", dies_leaving_a_child, "all_reduce", last)
    for victim in sorted({0, last}):
        yield case("recovery", recovery, "all_reduce", victim)
    yield case("shrink", shrink, "all_reduce", 0)


def dies_while_awaited(trial: Trial, name: str) -> None:
    call = _prepare(trial, name)
    if trial.rank == trial.scenario.victim:
        die(trial, meanwhile=lambda: time.sleep(1))
    survive(trial, name, call)


def dies_midway(trial: Trial, name: str) -> None:
    call = _prepare(trial, name, _STREAMED_COUNT)
    if trial.rank == trial.scenario.victim:
        die(trial, meanwhile=call)
    give_up = time.monotonic() + 2 * trial.timeout

    def repeat() -> None:
        while time.monotonic() < give_up:
            call()
            trial.synchronize()

    survive(trial, name, repeat)


def dies_leaving_a_child(trial: Trial, name: str) -> None:
    """A forked child, such as a DataLoader's worker, keeps the dead rank's sockets open, hiding its death."""
    call = _prepare(trial, name)
    if trial.rank == trial.scenario.victim:
        if os.fork() == 0:
            os.setsid()
            time.sleep(PROMPT_SECONDS + 1)
            os._exit(0)
        die(trial, meanwhile=lambda: time.sleep(1))
    survive(trial, name, call)


def recovery(trial: Trial, name: str) -> None:
    dies_while_awaited(trial, name)
    trial.account.breaches.clear()  # the other cases judge the error
    trial.expect_recovery([rank for rank in range(trial.size) if rank != trial.scenario.victim])


def shrink(trial: Trial, name: str) -> None:
    """The survivors go on in a smaller world. On an SDK backend they also find out who was lost."""
    victim, call = trial.scenario.victim, _prepare(trial, name)
    assert victim is not None
    trial.backend_that_claims("shrinking")
    if trial.rank == victim:
        die(trial, meanwhile=lambda: time.sleep(1))
    trial.attempt(call)
    with contextlib.suppress(SetupError):
        if (lost := lost_ranks()) != [victim]:
            trial.breach("wrong", "the wrong ranks are lost", f"was told {lost}")
    dist.shrink_group([victim], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)  # type: ignore[attr-defined]
    trial.expect_world([rank for rank in range(trial.size) if rank != victim])
    trial.account.events.append(f"went on in a world of {trial.size - 1}")


def _prepare(trial: Trial, name: str, *count: int) -> Callable[[], object]:
    assert trial.scenario.victim is not None
    trial.connect(outlasts_prompt=True)
    return calls.prepare(trial, name, trial.scenario.victim, *count)


def die(trial: Trial, meanwhile: Callable[[], object]) -> None:
    def kill() -> None:
        trial.process.store.set("dying", "")
        os.kill(os.getpid(), signal.SIGKILL)

    with trial.after_settling(kill):
        while True:
            meanwhile()
            trial.synchronize()


def survive(trial: Trial, name: str, call: Callable[[], object]) -> None:
    death = _watch_for_death(trial)
    ending = trial.attempt(call)
    delay = ending.ended - death.result()
    if ending.error is not None and delay > PROMPT_SECONDS:
        trial.breach("pass", f"a death goes unseen for over {PROMPT_SECONDS:g} s", str(ending))
    trial.expect_error(ending, calls.error_kind(name), by=death.result() + trial.timeout + PROMPT_SECONDS)
    trial.expect_group_to_fail_fast()


def _watch_for_death(trial: Trial) -> Future[float]:
    """Time the death by this rank's clock, since the victim may be on another host."""
    death: Future[float] = Future()

    def watch() -> None:
        while not trial.process.store.check(["dying"]):
            time.sleep(0.02)
        death.set_result(time.monotonic())

    threading.Thread(target=watch, daemon=True).start()
    return death
