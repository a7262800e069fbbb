"""Gaudi's HCCL as a table. It has run only against a stand-in library, never on a Gaudi.

For that reason it has no entry point. Importing this module registers it, as ``pyhccl``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from accel_hccl import Gaudi
from accel_plugins import CclCommunicator, CclPlugin, CclTable, Probe, register

if TYPE_CHECKING:
    import torch


class GaudiCommunicator(CclCommunicator):
    """Drives HCCL on Gaudi's compute stream."""

    # From HabanaAI/HCL 1.21: hcl/include/hccl.h, hccl_types.h, and the checks in hcl/src/hccl.
    table = CclTable(
        libraries=["libSynapse.so", "/usr/lib/habanalabs/libSynapse.so"],
        path_variable="ACCEL_PLUGINS_HCCL_LIBRARY",
        prefix="hccl",
        symbols={"GetLastError": "hcclGetLastErrorMessage"},
        # hcclCommAbort exists, but only destroys: it would free what a blocked call is using.
        lacks=("CommAbort", "Gather", "Scatter"),
        arguments={"GetLastError": ()},
        id_bytes=1032,
        dtypes={"int32": 2, "float16": 6, "float32": 7, "bfloat16": 9},
        reduce_dtypes=("int32", "float32", "bfloat16"),
        reduce_ops={"sum": 0, "min": 2, "max": 3},
        all_to_all_counts_total=True,
        ordered_launches=True,  # all communicators share the compute stream
    )

    def stream(self) -> int:
        from habana_frameworks.torch.utils import experimental

        return experimental._compute_stream()

    def acquire(self, tensor: torch.Tensor) -> int:
        """Pin the buffer. ``data_ptr()`` is only a handle to memory that the runtime is free to move."""
        from habana_frameworks.torch.utils import experimental

        return experimental._data_ptr(tensor)

    def synchronize(self) -> None:
        from habana_frameworks.torch import hpu

        hpu.synchronize()


@register
class PyHccl(CclPlugin):
    """HCCL's C API under the SDK's engine, on the cards that ``Gaudi`` finds."""

    name = "pyhccl"
    device_type = "hpu"
    communicator = GaudiCommunicator
    default_for_device = False
    priority = Gaudi.priority
    environment = (*Gaudi.environment, "ACCEL_PLUGINS_HCCL_LIBRARY")

    def probe(self) -> Probe:
        return Gaudi().probe() and super().probe()

    def bind(self, local_rank: int) -> torch.device:
        return Gaudi().bind(local_rank)
