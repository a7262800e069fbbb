"""What the command and the ranks tell each other. It loads no torch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from accel_plugins.api.capabilities import KnownFault
from accel_plugins.conformance.calls import CallSpec
from accel_plugins.conformance.case import Case
from accel_plugins.conformance.outcome import Outcome


@dataclass(frozen=True, kw_only=True)
class SuitePlan:
    """What decides the list of cases.

    :param modules: The user's own modules of cases.
    :param dtypes: Those that the device holds. The runner fills this in, and ``known_faults``.
    """

    levels: tuple[str, ...] = ("collectives",)
    modules: tuple[str, ...] = ()
    seed: int = 0
    huge: bool = False
    dtypes: tuple[str, ...] = ()
    known_faults: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RankFacts:
    """Where one rank runs, and with what."""

    rank: int
    host: str
    device: str
    device_name: str
    visible_devices: int
    versions: Mapping[str, str]
    environment: Mapping[str, str | None]


@dataclass(frozen=True, kw_only=True)
class BackendFacts:
    """What the backend and its plugin say of themselves.

    :param known_faults: Those that apply to the installed versions.
    """

    kind: str
    evidence: str | None
    supports_coalescing: bool
    known_faults: tuple[KnownFault, ...]
    dtypes_to_try: tuple[str, ...]


@dataclass(frozen=True)
class Listed:
    """A case as the command knows it. Its ``run`` is left out, since only the ranks call that.

    :param call: Set if the case does nothing but make this call and check its tensors.
    :param is_driven: It has a ``drive``, which each command gets from its own rank.
    """

    case: Case
    level: str
    module: str
    declared: bool
    call: CallSpec | None = None
    is_driven: bool = False
    route: str = ""


@dataclass(frozen=True)
class RankOutcome:
    """How a case ended on one rank. An ``error`` is any exception; the session decides if it was a refusal.

    :param took_part: False outside the case's group, and for a bystander of other ranks' messages.
    """

    outcome: Outcome
    left_peers_waiting: bool = False
    took_part: bool = True
