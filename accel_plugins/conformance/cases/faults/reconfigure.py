"""A group's members change through ``dist._reconfigure``, on a backend that claims to support it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.faults import calls
from accel_plugins.conformance.faults.scenario import fault_case
from accel_plugins.conformance.faults.trial import Trial
from accel_plugins.conformance.setting import Setting

c10d: Any = dist
#: Worlds that exist side by side. A rank that is in none sits the step out.
Step = Sequence[Sequence[int]]


def cases(setting: Setting) -> Iterator[Case]:
    everyone = list(range(setting.world_size))
    half, singles = setting.world_size // 2, [[rank] for rank in everyone]
    histories: dict[str, list[Step]] = {
        "sum": [[everyone]],
        "drop_last": [[everyone], [everyone[:-1]]],
        "drop_middle": [[everyone], [everyone[:half] + everyone[half + 1 :]]],
        "down_and_up": [singles, [everyone], singles],
        "singles_to_all": [singles, [everyone]],
        "same_members": [[everyone], [everyone], [everyone[::-1]]],
        "late_join": [[everyone[:half]], [everyone]],
        "split_and_merge": [[everyone[:half], everyone[half:]], [everyone]],
    }
    plays: list[tuple[Any, ...]] = [(name, history, steps) for name, steps in histories.items()]
    plays += [(each.__name__, each) for each in (first, messages, after_abort, after_timeout, reused_uuid)]
    for variant, *play in plays:
        uses = calls.needs("recv" if variant == "messages" else "all_reduce")
        case = fault_case(setting, "reconfigure", variant, *play, uses=uses, is_claimed=True)
        yield case if hasattr(dist, "_reconfigure") else replace(case, skip="it needs torch 2.14 or later")


class _World:
    """The default group, made for reconfiguring."""

    def __init__(self, trial: Trial) -> None:
        with trial.setting_up():
            trial.process.init_process_group(enable_reconfigure=True)
        self.backend = trial.backend_that_claims("reconfigure")
        trial.group = c10d.group.WORLD
        self._trial, self._uuids = trial, 0

    def change(self, *worlds: Sequence[int]) -> None:
        """All ranks call this. Each checks its new world."""
        handles = self._trial.exchange(c10d._get_reconfigure_handle())
        for members in worlds or [range(self._trial.size)]:
            self._uuids += 1
            if self._trial.rank in members:
                c10d._reconfigure(self._uuids, [handles[rank] for rank in members]).wait()
                self._trial.expect_world(members)
                self._trial.account.events.append(f"was rank {dist.get_rank()} of {dist.get_world_size()}")
        self._trial.exchange()


def history(trial: Trial, steps: list[Step]) -> None:
    world = _World(trial)
    for step in steps:
        world.change(*step)


def first(trial: Trial) -> None:
    """Until its first reconfigure the group refuses calls."""
    world = _World(trial)
    trial.expect_error(trial.attempt(lambda: dist.all_reduce(trial.tensor(1))), RuntimeError)
    world.change()


def messages(trial: Trial) -> None:
    members = list(reversed(range(trial.size)))
    _World(trial).change(members)
    rank, received = dist.get_rank(), trial.tensor(4, -1)
    if rank > 0:
        dist.recv(received, rank - 1)
        if received.tolist() != [members[rank - 1]] * 4:
            trial.breach("wrong", "wrong values", f"got {received.tolist()} from rank {members[rank - 1]}")
    if rank < trial.last_rank:
        dist.send(trial.tensor(4, trial.rank), rank + 1)
    trial.synchronize()
    trial.exchange()


def after_abort(trial: Trial) -> None:
    world = _World(trial)
    world.change()
    world.backend.abort()
    world.change()


def after_timeout(trial: Trial) -> None:
    world = _World(trial)
    world.change()
    if trial.rank != 0:
        world.backend.set_timeout(timedelta(seconds=0.5))
        trial.expect_error(trial.attempt(lambda: dist.all_reduce(trial.tensor(1))), RuntimeError)
        world.backend.set_timeout(dist.constants.default_pg_timeout)
    world.change()


def reused_uuid(trial: Trial) -> None:
    _World(trial).change(*([rank] for rank in range(trial.size)))
    ending = trial.attempt(lambda: c10d._reconfigure(trial.rank + 1, [c10d._get_reconfigure_handle()]).wait())
    trial.expect_error(ending, RuntimeError, naming={"the words 'already used'": "already used"})
    trial.expect_world([trial.rank])
