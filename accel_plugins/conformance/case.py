"""What a case is, and what it may ask about the backend. The command imports this, so it loads no torch."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from accel_plugins.capabilities import Capabilities
from accel_plugins.errors import SetupError

if TYPE_CHECKING:
    from accel_plugins.conformance.context import Context
    from accel_plugins.launch import Ranks

Verdict = Literal["pass", "wrong", "error", "hang", "crash", "unsupported", "known", "skipped"]
FAILURES = ("wrong", "error", "hang", "crash")
LEVELS = ("collectives", "frameworks", "faults")


def levels_named(name: str) -> tuple[str, ...]:
    if name != "all" and name not in LEVELS:
        raise SetupError(f"there is no level {name!r}. Choose from: {', '.join(LEVELS)}, all.")
    return LEVELS if name == "all" else (name,)


@dataclass(frozen=True)
class Outcome:
    """How a case ended.

    :param message: What happened. On a pass, the advice.
    :param cause: The same words for every case that fails for this reason; reports group by it.
    :param detail: Stacks, and what the ranks printed.
    """

    verdict: Verdict
    message: str = ""
    cause: str = ""
    detail: str = ""


@dataclass(frozen=True)
class Needs:
    """What a case uses, in the terms of ``Capabilities``. A backend that declares less may refuse it.

    :param op: A name from ``OPERATIONS``.
    :param forms: Names from ``FORMS``.
    :param flags: Boolean members of ``Capabilities``, such as ``tags``.
    :param nbytes: The size of one rank's part.
    """

    op: str | None = None
    dtype: str | None = None
    reduce_op: str | None = None
    forms: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    nbytes: int | None = None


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
    needs: Needs = Needs()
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


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a module's ``cases(setting)`` may depend on. It is the same on every rank.

    :param capabilities: The backend's declaration, or ``None`` if it has no plugin.
    :param strict: The backend is built with the SDK, so what is advice to others is a failure.
    :param dtypes: Those that came back unchanged from the device.
    :param known_faults: The ``-k`` expressions of the known faults that apply to the installed versions.
    :param huge: The user asked for tensors of over 2^31 elements.
    """

    world_size: int
    device_type: str
    capabilities: Capabilities | None
    strict: bool
    dtypes: Collection[str]
    has_streams: bool = False
    known_faults: tuple[str, ...] = ()
    seed: int = 0
    huge: bool = False

    def has(self, flag: str) -> bool:
        """Say whether a boolean member of ``Capabilities`` is declared."""
        return self.capabilities is not None and getattr(self.capabilities, flag)

    def declares(self, needs: Needs, ranks: tuple[int, ...] | None = None) -> bool:
        """Say whether the backend has promised this, on the group of these ranks."""
        if not all(self.has(flag) for flag in needs.flags):
            return False
        if self.strict or needs.op is None:
            return True
        if self.capabilities is None or any(form in self.capabilities.refuses for form in needs.forms):
            return False
        support = self.capabilities.find(needs.op, needs.dtype, needs.reduce_op)
        ranks = ranks or tuple(range(self.world_size))
        if support is None or (support.groups and not support.groups(ranks, self.world_size)):
            return False
        if needs.nbytes is None:
            return support.multiple_of == 1
        limit = support.byte_limit(len(ranks))
        return needs.nbytes % support.multiple_of == 0 and (limit is None or needs.nbytes <= limit)
