"""One order for the calls of all of a backend's groups on a device, as NCCL and its like need."""

from __future__ import annotations

import os

from accel_plugins.engine.execution.operation import Operation, Owner
from accel_plugins.engine.supervision.recorder import Record
from accel_plugins.engine.threads import CountedDict, first
from accel_plugins.engine.transport.declaration import Declaration

_PAUSE_SECONDS = 0.05


class LaunchOrder:
    """Each channel has a worker of its own. This has them take turns, in the order of the program's calls."""

    def __init__(self) -> None:
        #: The operations that were left to a worker and are not done, oldest first.
        self.queued = CountedDict()

    def add(self, operation: Operation) -> None:
        self.queued[operation] = None
        operation.when_done(lambda: self.queued.pop(operation, None))

    def wait_for_turn(self, record: Record, owner: Owner) -> None:
        """Return when no other channel has an earlier operation left, or when this group has failed."""
        while (oldest := first(self.queued)) and owner.health.failure is None:
            if oldest.owner is owner or oldest.records[0].created > record.created:
                return
            oldest.pause(_PAUSE_SECONDS)


_orders: dict[tuple[object, ...], LaunchOrder] = {}
os.register_at_fork(after_in_child=_orders.clear)


def launch_order(declaration: Declaration) -> LaunchOrder | None:
    """Return the order that a Communicator shares with others, if its backend has declared one."""
    if not declaration.capabilities.ordered_launches:
        return None
    return _orders.setdefault((declaration.plugin.name, declaration.device), LaunchOrder())
