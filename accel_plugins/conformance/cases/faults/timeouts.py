"""A rank is alive, but never makes its call."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta

import torch.distributed as dist

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.faults import calls
from accel_plugins.conformance.faults.scenario import fault_case
from accel_plugins.conformance.faults.trial import PROMPT_SECONDS, SETTLE_SECONDS, Ending, Trial
from accel_plugins.conformance.setting import Setting


def cases(setting: Setting) -> Iterator[Case]:
    for name in calls.CALLS:
        yield fault_case(setting, "timeout", name, absent_rank, name, uses=calls.needs(name))
    summing = calls.needs("all_reduce")
    yield fault_case(setting, "timeout", "init", absent_from_init, uses=summing)
    yield fault_case(setting, "timeout", "recovery", recovery, uses=summing)
    for name in ("all_reduce", "recv"):
        yield fault_case(setting, "wait_timeout", name, expired_wait, name, uses=calls.needs(name))


def absent_rank(trial: Trial, name: str) -> None:
    trial.connect()
    call = calls.prepare(trial, name, hub=trial.last_rank)
    if trial.rank == trial.last_rank:
        return
    is_p2p = calls.needs(name).op == "transfer"
    naming = {
        # torch's own tests recognise a timeout by this.
        "the word 'timeout'": " timeout ",
        "the sequence number": "sequence number",
        "the group": trial.group.group_name,
        "the absent rank": f"rank {trial.last_rank}" if is_p2p else f"never arrived: [{trial.last_rank}]",
    }
    if name != "batch_isend_irecv":
        naming["the operation"] = "all_reduce" if name in ("work", "future", "ddp") else name
    _expect_timeout(trial, trial.attempt(call), calls.error_kind(name), naming)
    trial.expect_group_to_fail_fast()


def absent_from_init(trial: Trial) -> None:
    trial.connect()
    dist.destroy_process_group()
    trial.exchange()
    if trial.rank != trial.last_rank:
        timeout = timedelta(seconds=trial.timeout)
        ending = trial.attempt(lambda: trial.process.init_process_group(timeout=timeout))
        _expect_timeout(trial, ending, dist.DistBackendError, {"the absent rank": f"[{trial.last_rank}]"})


def recovery(trial: Trial) -> None:
    trial.connect()
    call = calls.prepare(trial, "all_reduce", hub=trial.last_rank)
    if trial.rank != trial.last_rank:
        trial.expect_error(trial.attempt(call), Exception)
    trial.expect_recovery(range(trial.size))


def expired_wait(trial: Trial, name: str) -> None:
    """``wait(timeout)`` gives up on time, and the operation still ends well once the late rank arrives."""
    trial.connect(outlasts_prompt=True)
    hub = trial.last_rank
    calls.prepare(trial, name, hub)
    tensor = trial.tensor(128, 7 if trial.rank == hub else 0)

    def start() -> list[dist.Work]:
        if name == "all_reduce":
            return [dist.all_reduce(tensor, group=trial.group, async_op=True)]
        if trial.rank == hub:
            return [dist.isend(tensor, peer, trial.group) for peer in range(hub)]  # type: ignore[misc]
        return [dist.irecv(tensor, hub, trial.group)]  # type: ignore[list-item]

    works = [] if trial.rank == hub else start()
    if works:
        ending = trial.attempt(lambda: works[0].wait(timedelta(seconds=SETTLE_SECONDS)))
        trial.expect_error(ending, by=ending.started + SETTLE_SECONDS + PROMPT_SECONDS)
    trial.exchange()
    ending = trial.attempt(lambda: [work.wait() for work in works or start()], once=True)
    if ending.error is not None:
        trial.breach("error", "an expired wait broke the group", f"waited for the late call, and {ending}")
    elif tensor.cpu().ne(7).any():
        trial.breach("wrong", "wrong values", "got the wrong result after an expired wait")


def _expect_timeout(trial: Trial, ending: Ending, kind: type[Exception], naming: dict[str, str]) -> None:
    # Ranks start a little apart, and the first to time out may stop the others.
    if ending.error is not None and ending.seconds < trial.timeout / 2:
        trial.breach("error", f"the timeout was {trial.timeout} s", str(ending))
    trial.expect_error(ending, kind, by=ending.started + trial.timeout + PROMPT_SECONDS, naming=naming)
