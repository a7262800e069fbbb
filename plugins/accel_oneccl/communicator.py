"""oneCCL's C API as a table. Its calls block, and nothing interrupts them."""

from __future__ import annotations

import os
from importlib import metadata
from pathlib import Path

from accel_plugins import CclCommunicator, CclTable, GroupInfo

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
        # A group rewrites tables of the whole process with no lock, so two at once can crash it. It also
        # logs an error for each message, and may swap two of one peer.
        lacks=("CommAbort", "CommGetAsyncError", "Gather", "GroupStart", "GroupEnd"),
        id_bytes=4096,
        # On most CPUs it truncates bfloat16 results, which biases sums toward zero.
        reduce_dtypes=("int8", "uint8", "int32", "int64", "float16", "float32", "float64"),
    )

    def __init__(self, group: GroupInfo) -> None:
        # Without this list from Intel's mpirun, oneCCL pins its worker to one of the host's last cores, even
        # outside a cpuset. CCL_WORKER_AFFINITY, which overrides it, would need the cores of all local ranks.
        settings = {**_SETTINGS, "I_MPI_PIN_INFO": _own_cores(group.global_ranks[group.rank])}
        # Unless told otherwise, use the network interface that was chosen for torch's own CPU backend.
        if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
            settings.update(CCL_KVS_IFACE=interface, FI_PROVIDER="tcp", FI_TCP_IFACE=interface)
        for variable, value in settings.items():
            os.environ.setdefault(variable, value)
        super().__init__(group)


def _own_cores(rank: int) -> str:
    """List the cores that this process may use. oneCCL takes the last, so each rank's list ends elsewhere."""
    cores = sorted(os.sched_getaffinity(0))
    end = -rank % len(cores)
    return ",".join(map(str, cores[end:] + cores[:end]))
