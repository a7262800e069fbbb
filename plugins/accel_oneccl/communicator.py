"""oneCCL's C API as a table. Its calls block, and nothing interrupts them."""

from __future__ import annotations

import itertools
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from accel_plugins import CclCommunicator, CclTable, GroupInfo, Message

# What oneCCL needs without mpirun.
_SETTINGS = {
    "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
    "CCL_ATL_TRANSPORT": "ofi",
    "CCL_PROCESS_LAUNCHER": "none",
    # Without its worker thread, a pending receive and a collective corrupt each other's requests.
    "CCL_WORKER_OFFLOAD": "1",
    # That thread spins while a call runs, and would starve ranks that share its core.
    "CCL_YIELD": "sched_yield",
    "CCL_LOG_LEVEL": "error",
}


def _wheel_libraries() -> list[Path]:
    files = (file for wheel in metadata.distributions(name="oneccl") for file in wheel.files or ())
    return [Path(str(file.locate())).resolve() for file in files if file.name == "libccl.so.2"]


class OneCclCommunicator(CclCommunicator):
    """Drives oneCCL with no MPI launcher behind it."""

    table = CclTable(
        libraries=_wheel_libraries() or ["libccl.so.2"],
        prefix="oneccl",
        symbols={"AlltoAll": "onecclAllToAll"},
        lacks=("CommAbort", "CommGetAsyncError", "Gather"),
        id_bytes=4096,
    )

    def __init__(self, group: GroupInfo) -> None:
        settings = dict(_SETTINGS)
        # Unless told otherwise, use the network interface that was chosen for torch's own CPU backend.
        if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
            settings.update(CCL_KVS_IFACE=interface, FI_PROVIDER="tcp", FI_TCP_IFACE=interface)
        for variable, value in settings.items():
            os.environ.setdefault(variable, value)
        super().__init__(group)

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> None:
        # Within one group oneCCL may swap two messages of the same peer, so each group gets only one.
        for some_sends, some_recvs in itertools.zip_longest(_rounds(sends), _rounds(recvs), fillvalue=()):
            super().transfer(some_sends, some_recvs)


def _rounds(messages: Sequence[Message]) -> list[Sequence[Message]]:
    """Return each peer's first message, then each peer's second, and so on."""
    by_peer: dict[int, list[Message]] = {}
    for message in messages:
        by_peer.setdefault(message.peer, []).append(message)
    return [[*filter(None, messages)] for messages in itertools.zip_longest(*by_peer.values())]
