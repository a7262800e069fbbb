"""Plays a program on one rank."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from accel_plugins.api.plugin import bind_device
from accel_plugins.conformance.context import Context
from accel_plugins.conformance.operands import Operands
from accel_plugins.conformance.operations import prepare
from accel_plugins.conformance.program import Program, Step, Wait

#: A repeated call takes turns among so many sets of data.
_VARIANTS = 3
#: Then it is waited for. A Work that never says that it has ended has a case of its own.
_POLLS = 1000


@dataclass
class Prepared:
    """A step's tensors on one rank, and the function that makes its call."""

    operands: Operands
    make_call: Callable[[], list[Any]]


class Player:
    """Makes the calls and checks them. The writer of scripts overrides its last six methods."""

    api: Any = dist

    def play(self, world: Context, program: Program) -> None:
        members = {step.ranks: self.member(world, step.ranks) for step in program}
        pending: list[tuple[int, Step, Callable[[], None]]] = []

        def finish(is_due: Callable[[int, Step], bool]) -> None:
            for entry in [each for each in pending if is_due(*each[:2])]:
                pending.remove(entry)
                entry[2]()

        for place, step in enumerate(program):
            # Two threads must not race for a group's order of calls.
            finish(lambda _, earlier: earlier.thread == "beside" and earlier.ranks == step.ranks)  # noqa: B023
            if member := members[step.ranks]:
                begin = partial(self._begin, member, step)
                pending.append(
                    (place + step.lag, step, self.on_thread(member, begin) if step.thread else begin())
                )
            finish(lambda due, each: due <= place or each.thread == "joined")  # noqa: B023
        finish(lambda *_: True)

    def _begin(self, member: Context, step: Step) -> Callable[[], None]:
        """Make the step's last call, and return what waits for it and checks it."""
        call, wait = step.call_of(member.rank), step.wait_of(member.rank)
        prepared = self.prepare(Operands(member, call, step.number, api=self.api))
        variants = [
            Operands(member, call, step.number + 1000 * each, api=self.api) for each in range(_VARIANTS)
        ]
        for each in variants if step.repeats > 1 else ():
            prepare(each)
        for repeat in range(1, step.repeats):
            self.finish(prepared.operands, prepared.make_call(), wait, f"{step}, call {repeat}")
            self.refill(prepared.operands, variants[repeat % _VARIANTS])
        works, operands = prepared.make_call(), prepared.operands
        if step.drops_inputs:
            del prepared
            self.drop_inputs(operands)
        return partial(self.finish, operands, works, wait, str(step))

    def member(self, world: Context, ranks: tuple[int, ...] | None) -> Context | None:
        return world.within(ranks)

    def prepare(self, operands: Operands) -> Prepared:
        return Prepared(operands, prepare(operands))

    def refill(self, operands: Operands, source: Operands) -> None:
        operands.refill(source)

    def drop_inputs(self, operands: Operands) -> None:
        sizes = [buffer.nbytes for buffer in operands.buffers if buffer.is_input]
        operands.buffers[:] = [buffer for buffer in operands.buffers if not buffer.is_input]
        for size in sizes:  # likely to land where they were
            torch.full((size,), 0x5A, dtype=torch.uint8).to(operands.context.device)

    def finish(self, operands: Operands, works: list[Any], wait: Wait, where: str) -> None:
        for work in works:
            polls = itertools.count()
            while wait == "poll" and next(polls) < _POLLS and not work.is_completed():
                time.sleep(0.0002)
            (work.get_future() if wait == "future" else work).wait()
            if wait == "wait_twice":
                work.wait()
        operands.check(where=f"{where}: ")
        operands.context.keep[:] = [each for each in operands.context.keep if each is operands.buffers]

    def on_thread(self, member: Context, begin: Callable[[], Callable[[], None]]) -> Callable[[], None]:
        def run() -> None:
            bind_device(member.device.type, member.device.index)
            begin()()

        pool = ThreadPoolExecutor(1)
        future = pool.submit(run)
        pool.shutdown(wait=False)
        return future.result
