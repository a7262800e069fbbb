"""NCCL's C API as a table. Checked against nccl.h; not run on a GPU."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

import torch
from packaging.version import Version

from accel_plugins import CclCommunicator, CclTable, GroupInfo, SetupError

# Before it, a non-blocking call's state belongs to the calling thread, and the watchdog's polls would reset
# it.
_LEAST_VERSION = "2.27"


def _libraries() -> list[Path | str]:
    """Return the library that torch brought, and the system's. NVIDIA's cu12 and cu13 wheels share a path."""
    if torch.version.hip:
        return [Path(torch.__file__).with_name("lib") / "librccl.so", "librccl.so.1"]
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else None
    return [*(Path(folder, "nccl/lib/libnccl.so.2") for folder in folders or ()), "libnccl.so.2"]


class NcclCommunicator(CclCommunicator):
    """Drives NCCL on torch's current CUDA stream."""

    # The table's defaults are NCCL's. They leave out ncclAvg, which rounds each input before it sums them.
    table = CclTable(
        libraries=_libraries(),
        path_variable="ACCEL_PLUGINS_NCCL_LIBRARY",
        prefix="nccl",
        premul_sum=True,
        in_progress=7,
        nonblocking=True,
        stream_ordered=True,
        fixed_streams=True,
        ordered_launches=True,
    )

    def __init__(self, group: GroupInfo) -> None:
        if reason := self.too_old():
            raise SetupError(f"{reason}. Name a newer one in {self.table.path_variable}.")
        # One order of calls on the host keeps NCCL's communicators from deadlock only with this.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
        super().__init__(group)

    @classmethod
    def too_old(cls) -> str:
        version = cls.table.library.version()
        return f"the library is NCCL {version}, and pynccl needs {_LEAST_VERSION}" * (
            Version(version) < Version(_LEAST_VERSION)
        )

    def stream(self) -> int:
        return torch.cuda.current_stream(self.group.device).cuda_stream
