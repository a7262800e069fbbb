"""A program of calls, as data. It loads no torch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case

Wait = Literal["blocking", "wait", "wait_twice", "poll", "future"]


@dataclass(frozen=True)
class Step:
    """One call of a program. All ranks start the steps in one order, so a right backend can't deadlock.

    :param ranks: The group's, or ``None`` for the world.
    :param number: Decides its data, which thus stays as it is when other steps are dropped.
    :param layouts: Each group rank's, in place of the call's. ``waits`` are their ways to wait.
    :param lag: How many later steps start before it is waited for.
    :param repeats: It is made so often on the same tensors, with new data.
    :param drops_inputs: Its inputs are freed as soon as it has started.
    :param thread: It is made on another thread, which is joined at once or runs beside the next steps.
    """

    call: CallSpec
    ranks: tuple[int, ...] | None = None
    number: int = 0
    layouts: tuple[str, ...] = ()
    waits: tuple[Wait, ...] = ()
    lag: int = 0
    repeats: int = 1
    drops_inputs: bool = False
    thread: Literal["", "joined", "beside"] = ""

    def call_of(self, rank: int) -> CallSpec:
        layout = self.layouts[rank] if self.layouts else self.call.layout
        return replace(self.call, layout=layout, asynchronous=self.wait_of(rank) != "blocking")

    def wait_of(self, rank: int) -> Wait:
        return self.waits[rank] if self.waits else "wait" if self.call.asynchronous else "blocking"

    def __str__(self) -> str:
        details = (
            self.layouts and f"layouts {'/'.join(self.layouts)}",
            self.waits and f"waits {'/'.join(self.waits)}",
            self.lag and f"{self.lag} later step(s) first",
            self.repeats > 1 and f"{self.repeats} times",
            self.drops_inputs and "inputs dropped",
            self.thread and f"on a thread, {self.thread}",
        )
        name = Case(op=self.call.op, variant=self.call.variant, ranks=self.ranks).id
        return ", ".join([name, *map(str, filter(None, details))])


Program = tuple[Step, ...]
