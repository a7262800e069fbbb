"""Plays one rank's program on the default group's backend."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from accel_plugins.replay.operation import ReplayedCall
from accel_plugins.replay.planning import ReplayPlan
from accel_plugins.replay.planning.groups import DEFAULT_GROUP
from accel_plugins.replay.planning.steps import Finish, Launch, Step
from accel_plugins.replay.results import Outcome
from accel_plugins.support.synchronizing import has_streams, synchronize

if TYPE_CHECKING:
    from accel_plugins.launch import Rank
    from accel_plugins.replay.calls import TracedGroup

#: The most bytes of buffers that a rank fills ahead of their calls.
_MAX_LOOKAHEAD = 256 << 20


class Player:
    """Runs one rank's program, in stretches of steps whose buffers fit in memory together.

    Buffers are filled before a stretch and checked after it, so that neither is timed.
    """

    def __init__(self, plan: ReplayPlan, device: torch.device, max_memory: int) -> None:
        self._device = device
        self._program = plan.program(dist.get_rank())
        spare = max(max_memory - plan.memory, 0) // plan.world_size
        self._allowance = self._program.peak_bytes + min(spare, _MAX_LOOKAHEAD)
        self._groups = _make_groups(plan)
        self._synchronize = _synchronizer(device)
        self._operations: dict[Launch, list[ReplayedCall]] = {}
        self._running: dict[Launch, tuple[float, list[Any]]] = {}

    def play(self, seed: int) -> Outcome:
        outcome = Outcome()
        for number, stretch in enumerate(self._stretches()):
            for launch in (step for step in stretch if isinstance(step, Launch)):
                self._operations[launch] = [
                    ReplayedCall(call, self._groups[call.group], self._device, seed) for call in launch.calls
                ]
            if number == 0:
                dist.barrier()
            self._synchronize()
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # Some traced forms are deprecated.
                started = time.perf_counter()
                finished = [result for step in stretch if (result := self._take(step))]
                outcome.seconds += time.perf_counter() - started
            for launch, seconds in finished:
                outcome.add_time(launch, seconds)
                for operation in self._operations.pop(launch):
                    outcome.add_check(operation.call, operation.check())
        return outcome

    def _stretches(self) -> Iterator[list[Step]]:
        stretch: list[Step] = []
        allocated = running = 0
        for step in self._program.steps:
            if isinstance(step, Finish):
                running -= step.launch.buffer_bytes
            else:
                if stretch and allocated + step.buffer_bytes > self._allowance:
                    yield stretch
                    stretch, allocated = [], running
                allocated += step.buffer_bytes
                running += 0 if step.blocking else step.buffer_bytes
            stretch.append(step)
        yield stretch

    def _take(self, step: Step) -> tuple[Launch, float] | None:
        """Take one step. If a launch ends with it, return that and how long it ran."""
        launch = step.launch if isinstance(step, Finish) else step
        try:
            if step is launch:
                self._running[launch] = (time.perf_counter(), self._start(launch))
                if not launch.blocking:
                    return None
            started, works = self._running.pop(launch)
            for work in works:
                if work is not None:
                    work.wait()
            self._synchronize()
        except Exception as error:
            raise RuntimeError(f"{launch} failed: {error}") from error
        return launch, time.perf_counter() - started

    def _start(self, launch: Launch) -> list[Any]:
        operations = self._operations[launch]
        if launch.batch:
            return dist.batch_isend_irecv([operation.as_p2p_op() for operation in operations])
        return [operations[0].start(launch.blocking)]


def _make_groups(plan: ReplayPlan) -> dict[TracedGroup, Any]:
    groups: dict[TracedGroup, Any] = {}
    for group, images in plan.groups.items():
        for ranks in images:
            is_default = group.name == DEFAULT_GROUP and len(ranks) == plan.world_size
            made = dist.group.WORLD if is_default else dist.new_group(list(ranks))
            if dist.get_rank() in ranks:
                groups[group] = made
    # Backends connect on a group's first call, which NCCL wants every member to make.
    for made in groups.values():
        dist.barrier(made)
    return groups


def _synchronizer(device: torch.device) -> Callable[[], object]:
    """Only the current stream is waited for: a receive on another may stay pending for long."""
    if not has_streams(device):
        return partial(synchronize, device)
    return torch.accelerator.current_stream(device).synchronize


def has_tags(rank: Rank) -> bool:
    return rank.plugin is None or rank.plugin.capabilities.tags


def load(rank: Rank, plan: ReplayPlan, max_memory: int) -> None:
    rank.state["player"] = Player(plan, rank.device, max_memory)


def play(rank: Rank, seed: int) -> Outcome:
    return rank.state["player"].play(seed)
