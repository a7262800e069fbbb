"""What a case is. The command imports this, so it loads no torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from accel_plugins.api.errors import SetupError
from accel_plugins.conformance.outcome import Outcome
from accel_plugins.conformance.setting import Needs

if TYPE_CHECKING:
    from accel_plugins.conformance.context import Context
    from accel_plugins.launch import Ranks

LEVELS = ("collectives", "frameworks", "one-sided", "faults", "triples")


def levels_named(name: str) -> tuple[str, ...]:
    if name != "all" and name not in LEVELS:
        raise SetupError(f"there is no level {name!r}. Choose from: {', '.join(LEVELS)}, all.")
    return LEVELS if name == "all" else (name,)


@dataclass(frozen=True, kw_only=True)
class Case:
    """One check, with one verdict. Give it either ``run`` or ``drive``.

    :param op: The row of the support matrix, and the start of the id.
    :param variant: Words joined by ``-``, which ``-k`` matches.
    :param run: Called on each rank of the group. A failed assertion is ``wrong``, any other exception an
        ``error`` or, if ``needs`` is not declared, a refusal.
    :param drive: For a case that starts or ends ranks. Called in the command's process with the ranks and the
        timeout; must be picklable. The next case gets fresh ranks.
    :param ranks: The group's global ranks, in its order. ``None`` is the default group.
    :param skip: Why the case can't run here.
    :param patience: How many times ``--timeout`` it may take.
    :param ends_group: ``run`` destroys or replaces the default group, so the next case gets fresh ranks.
    :param uses_streams: Skip it on a device without streams, and run it under each of the device's schedules.
    """

    op: str
    variant: str = ""
    run: Callable[[Context], object] | None = None
    drive: Callable[[Ranks, float], Outcome] | None = None
    needs: Needs = field(default_factory=Needs)
    ranks: tuple[int, ...] | None = None
    skip: str = ""
    patience: float = 1
    ends_group: bool = False
    uses_streams: bool = False
    schedule: str = ""

    @property
    def id(self) -> str:
        group = "ranks" + ".".join(map(str, self.ranks)) if self.ranks else ""
        return f"{self.op}[{'-'.join(filter(None, (self.variant, group, self.schedule)))}]"
