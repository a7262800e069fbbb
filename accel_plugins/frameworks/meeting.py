"""Makes a group of processes that share no store. Their framework only has to deliver an ``Invitation``."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch.distributed import DistBackendError, PrefixStore, ProcessGroup, Store, TCPStore

from accel_plugins.bridge.device import require_usable
from accel_plugins.bridge.standalone import create_group
from accel_plugins.engine.stores import poll
from accel_plugins.loading.registry import registry


@dataclass
class Invitation:
    """To one group, whose rank 0 has a store at this address. It can be sent as JSON."""

    backend: str
    address: str
    port: int
    token: str
    seconds: float

    def accept(self, rank: int, size: int, device: torch.device | None = None) -> ProcessGroup:
        # Raise before rank 0 counts on this one.
        require_usable(registry.find(self.backend, device.type if device else None))
        store = TCPStore(self.address, self.port, timeout=timedelta(seconds=self.seconds))
        store.add(self.token, 1)
        return _join(self, store, rank, size, device)


class Host:
    """Rank 0, which keeps the store for one group after another.

    :param address: This host's, as the other ranks reach it.
    :param port: 0 takes a free one.
    """

    def __init__(self, backend: str, address: str, timeout: timedelta, port: int = 0) -> None:
        require_usable(registry.find(backend))
        self._backend, self._timeout = backend, timeout
        self._store = TCPStore(address, port, is_master=True, timeout=timeout, wait_for_workers=False)

    def invite(self) -> Invitation:
        store, seconds = self._store, self._timeout.total_seconds()
        return Invitation(self._backend, store.host, store.port, uuid.uuid4().hex, seconds)

    def meet(
        self,
        invitation: Invitation,
        size: int,
        device: torch.device | None = None,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> ProcessGroup:
        """Return the group once all have accepted. ``meanwhile`` is called until then, and may raise."""
        end = time.monotonic() + invitation.seconds

        def count() -> int:
            return 1 + self._store.add(invitation.token, 0)

        def gives_up() -> bool:
            meanwhile()
            return time.monotonic() > end

        if not poll(lambda: count() >= size, 1, gives_up):
            raise DistBackendError(
                f"only {count()} of the {size} ranks of a {self._backend} group reached "
                f"{invitation.address}:{invitation.port} in {invitation.seconds:g} s."
            )
        return _join(invitation, self._store, 0, size, device)


def _join(
    invitation: Invitation, store: Store, rank: int, size: int, device: torch.device | None
) -> ProcessGroup:
    store, timeout = PrefixStore(invitation.token, store), timedelta(seconds=invitation.seconds)
    return create_group(invitation.backend, store=store, rank=rank, size=size, timeout=timeout, device=device)
