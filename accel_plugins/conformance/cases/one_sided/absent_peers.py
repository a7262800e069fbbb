"""A peer dies, stalls or leaves while its memory is mapped. Waits must end, and the memory stay sound."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins import empty
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.faults.dead_peers import die, survive
from accel_plugins.conformance.cases.one_sided import windows
from accel_plugins.conformance.cases.one_sided.common import is_about_islands
from accel_plugins.conformance.faults.scenario import fault_case
from accel_plugins.conformance.faults.trial import PROMPT_SECONDS, Trial, Unready
from accel_plugins.conformance.outcome import Outcome
from accel_plugins.conformance.setting import Needs, Setting

_WAITS = ("barrier", "wait_signal", "one_shot_all_reduce", "window")
_COUNT = 2**20


def cases(setting: Setting) -> Iterator[Case]:
    if not setting.has("shares_memory"):
        return

    def case(kind: str, name: str, function: Callable[..., None], victim: int | None = None) -> Case:
        made = fault_case(setting, kind, name, function, name, uses=Needs(), victim=victim, is_claimed=True)
        return replace(made, skip=made.skip or (windows.OBSTACLE if name == "window" else ""))

    for name in _WAITS:
        yield case("dead_owner", name, dies, setting.world_size - 1)
        yield case("late_owner", name, stalls)
    yield case("gone_owner", "wait_signal", leaves)
    yield case("dead_owner", "pool", dies_midway, setting.world_size - 1)


def dies(trial: Trial, name: str) -> None:
    wait, theirs = _prepare(trial, name, outlasts_prompt=True)
    if trial.rank == trial.last_rank:
        die(trial, meanwhile=lambda: time.sleep(1))
    survive(trial, "all_reduce", wait)
    if theirs.cpu().ne(trial.size).any():
        trial.breach("wrong", "wrong values", "found a dead peer's buffer changed")


def stalls(trial: Trial, name: str) -> None:
    wait, _ = _prepare(trial, name)
    if trial.rank != trial.last_rank:
        ending, naming = trial.attempt(wait), {"the absent rank": f"never arrived: [{trial.last_rank}]"}
        if ending.seconds < trial.timeout / 2:
            trial.breach("error", f"the timeout was {trial.timeout} s", str(ending))
        trial.expect_error(ending, by=ending.started + trial.timeout + PROMPT_SECONDS, naming=naming)
        trial.expect_group_to_fail_fast()
    trial.exchange()


def leaves(trial: Trial, name: str) -> None:
    """As a rank does whose program raises an exception."""
    wait, _ = _prepare(trial, name, outlasts_prompt=True)
    if trial.rank == trial.last_rank:
        dist.destroy_process_group(trial.group)
    else:
        ending = trial.attempt(wait)
        trial.expect_error(ending, by=ending.started + PROMPT_SECONDS)
    trial.exchange()


def dies_midway(trial: Trial, name: str) -> None:
    """Each call that returns is right, and the tensor is the program's again after the one that raises."""
    trial.connect(outlasts_prompt=True)
    with trial.setting_up():
        tensor, ones = empty(_COUNT, group=trial.group), trial.tensor(_COUNT)

    def call() -> None:
        dist.all_reduce(tensor.copy_(ones), group=trial.group)
        if tensor.cpu().ne(trial.size).any():
            dist.all_reduce(
                trial.tensor(1), group=trial.group
            )  # raises if that call had failed on its stream
            trial.breach("wrong", "wrong values", "got a wrong sum, and no error")

    def repeat() -> None:
        give_up = time.monotonic() + 2 * trial.timeout
        while time.monotonic() < give_up:
            call()

    trial.rehearse(call)
    if trial.rank == trial.last_rank:
        die(trial, meanwhile=call)
    survive(trial, "all_reduce", repeat)
    tensor.copy_(torch.zeros(_COUNT))
    trial.exchange(ranks=range(trial.last_rank))
    if tensor.cpu().any():
        trial.breach("wrong", "a write after the error", "found its tensor changed")


def _prepare(
    trial: Trial, name: str, outlasts_prompt: bool = False
) -> tuple[Callable[[], object], torch.Tensor]:
    """Return a call that waits for the last rank, and that rank's buffer."""
    import torch.distributed._symmetric_memory as symm_mem

    trial.connect(outlasts_prompt=outlasts_prompt)
    last, group_name = trial.last_rank, trial.group.group_name
    with trial.setting_up():
        tensor = symm_mem.empty(_COUNT, device=trial.device).copy_(trial.tensor(_COUNT, trial.rank + 1))
        trial.exchange()
        try:
            handle: Any = symm_mem.rendezvous(tensor, trial.group)
        except RuntimeError as error:
            if is_about_islands(error):
                raise Unready(Outcome("skipped", "the group has several islands")) from None
            raise
        window: Any = name == "window" and dist._new_window(tensor, trial.group)  # type: ignore[attr-defined]
    trial.rehearse(handle.barrier)
    waits: dict[str, Callable[[], object]] = {
        "barrier": handle.barrier,
        "wait_signal": lambda: handle.wait_signal(last),
        "one_shot_all_reduce": lambda: torch.ops.symm_mem.one_shot_all_reduce(tensor, "sum", group_name),
        "window": lambda: window.wait_signal(last, True).wait(),
    }
    return waits[name], handle.get_buffer(last, (_COUNT,), torch.float32)
