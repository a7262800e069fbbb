"""Makes a group's Communicators, within the group's timeout."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Literal

from torch.distributed import DistBackendError, PrefixStore

from accel_plugins.communicator import GroupInfo
from accel_plugins.engine.supervision.health import Health
from accel_plugins.engine.threads import Abandoned, call_with_timeout
from accel_plugins.engine.transport import devices
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.engine.transport.transport import Transport
from accel_plugins.errors import SetupError


def connect(
    own: Declaration, fallback: Declaration | None, info: GroupInfo, health: Health, patience: float
) -> list[Transport]:
    """Return the transports for collectives, the vendor's own first, and last the one for messages."""
    transports: list[Transport] = []

    def connect_one(declaration: Declaration, channel: Literal["collectives", "p2p"]) -> None:
        store = PrefixStore(f"{declaration.plugin.name}/{channel}", info.store)
        pg_options = info.pg_options if declaration is own else None
        its = replace(info, store=store, channel=channel, device=declaration.device, pg_options=pg_options)
        transports.append(Transport(declaration, its, health))

    def connect_all() -> None:
        devices.make_current(info.device)
        for declaration in filter(None, (own, fallback)):
            connect_one(declaration, "collectives")
        connect_one(fallback or own, "p2p")

    try:
        call_with_timeout("init", connect_all, patience)
    except BaseException as error:
        for transport in list(transports):
            with contextlib.suppress(Exception):
                transport.close(0)
        if isinstance(error, Abandoned):
            where = f"{own.communicator_class.__name__}()"
            problem = f"init timed out after {info.timeout.total_seconds():g} s inside {where}."
            raise DistBackendError(f"{health.label}: {problem}") from None
        if isinstance(error, Exception) and not isinstance(error, SetupError):
            raise DistBackendError(
                f"{health.label}: init failed with {type(error).__name__}: {error}"
            ) from error
        raise
    return transports
