"""Connects a group's ranks through gloo. A device has a thread that never rests, so groups share one."""

from __future__ import annotations

import os
import time
import weakref
from datetime import timedelta
from typing import Any

from torch.distributed import ProcessGroupGloo, Store

from accel_plugins import GroupInfo
from accel_relay.sockets import Sockets

#: When a wait expires gloo closes its connections, so real waits never expire.
FOREVER = timedelta(days=3650)

_Gloo: Any = ProcessGroupGloo
#: By network interface. A device ends with its last group.
_devices: weakref.WeakValueDictionary[str, Sockets[Any]] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_devices.clear)


class Mesh(Sockets[Any]):
    """Its ``owner`` is a gloo group, which can only send and receive."""

    def __init__(self, group: GroupInfo) -> None:
        self._device = _device()
        options, store = _Gloo._Options(), _TimedStore(group)
        # If gloo gave up on a peer that then connects after all, the device would call a freed object.
        options._devices, options._threads, options._timeout = [self._device.owner], 0, FOREVER
        super().__init__(lambda: _Gloo(store, group.rank, group.size, options))


class _TimedStore(Store):
    """Holds gloo's waits to the group's timeout, and lets other threads use the store meanwhile."""

    def __init__(self, group: GroupInfo) -> None:
        super().__init__()
        self._store, self._deadline = group.store, time.monotonic() + group.timeout.total_seconds()

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        pause = 0.0002
        while not self._store.check(keys):
            if time.monotonic() > self._deadline:
                raise TimeoutError("a rank has not given its address within the group's timeout")
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05)


def _device() -> Sockets[Any]:
    # With several devices gloo would choose one by the tag, and a cut would close only that one's sockets.
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]

    def make() -> Any:
        if interface:
            return _Gloo.create_device(interface=interface, lazy_init=False)
        return _Gloo.create_default_device(lazy_init=False)

    if "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER" in os.environ:  # a device then can't tell its groups apart
        return Sockets(make)
    return _devices.get(interface) or _devices.setdefault(interface, Sockets(make))
