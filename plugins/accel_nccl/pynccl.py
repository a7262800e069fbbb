"""NCCL's C API as a table. Checked against nccl.h; not run on a GPU."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from accel_plugins import CclCommunicator, CclTable


def _wheel_libraries() -> list[Path]:
    """Return the library of the NCCL wheel that torch brought. Its cu12 and cu13 forms share this path."""
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else None
    return [Path(folder, "nccl/lib/libnccl.so.2") for folder in folders or ()]


class NcclCommunicator(CclCommunicator):
    """Drives NCCL on torch's current CUDA stream."""

    # The table's defaults are NCCL's. They leave out ncclAvg, which rounds each input before it sums them.
    table = CclTable(
        libraries=[*_wheel_libraries(), "libnccl.so.2"],
        path_variable="ACCEL_PLUGINS_NCCL_LIBRARY",
        prefix="nccl",
        premul_sum=True,
        in_progress=7,
        nonblocking=True,
        stream_ordered=True,
        fixed_streams=True,
        ordered_launches=True,
    )

    def stream(self) -> int:
        import torch

        return torch.cuda.current_stream(self.group.device).cuda_stream
