"""Any MPI library, through mpi4py. It gives torch's wheels an MPI backend with no build from source."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from accel_plugins import Capabilities, Plugin, Probe, Support


def _most_bytes(ranks: int) -> int:
    """MPI counts in an int, and Open MPI multiplies a count by the ranks. The engine cuts what is larger."""
    return 2**30 // ranks


def _max_tag() -> int:
    from mpi4py import MPI

    return MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767


_BYTES = Support(dtypes=["uint8"], max_bytes=_most_bytes)
_BITWISE = ("band", "bor", "bxor")
_REDUCIBLE = tuple(
    Support(dtypes=dtypes, reduce_ops=reduce_ops, max_bytes=_most_bytes)
    for dtypes, reduce_ops in (
        # MPI_MIN and MPI_MAX may lose a NaN, and MPI has no 16-bit floats. The engine derives those.
        (["float32", "float64"], ["sum", "product"]),
        (["int32", "int64"], ["sum", "product", "min", "max", *_BITWISE]),
        # Open MPI's vector kernels saturate a sum of these, where torch wraps round.
        (["int8", "int16"], ["product", "min", "max", *_BITWISE]),
        # In MPI_MIN and MPI_MAX, MPICH 4.0.2 compares unsigned bytes as if they were signed.
        (["uint8"], ["product", *_BITWISE]),
    )
)
_LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID")


class Mpi(Plugin):
    """MPI's own collectives, on the CPU. torch keeps the name ``mpi`` even where it lacks that backend."""

    name = "mpi4py"
    device_type = "cpu"
    default_for_device = False
    requires = ("mpi4py",)
    communicator = "accel_mpi.communicator:MpiCommunicator"
    environment = ("MPI4PY_LIBMPI",)
    evidence = "cpu library"
    capabilities = Capabilities(
        ops={
            **dict.fromkeys(
                ["transfer", "broadcast", "all_gather", "gather", "scatter", "all_to_all"], _BYTES
            ),
            **dict.fromkeys(["all_reduce", "reduce", "reduce_scatter"], _REDUCIBLE),
            "barrier": Support(),
        },
        tags=True,
        max_tag=_max_tag,
        any_source=True,
        # No `abort`: MPI can't cancel a collective, and goes on writing to its buffers.
        independent_p2p=True,
    )

    def probe(self) -> Probe:
        # MPI knows only the very processes that its launcher started.
        was_launched = any(name in os.environ for name in _LAUNCHER_VARIABLES)
        if self.installed() and (not was_launched or "ACCEL_PLUGINS_CHILD" in os.environ):
            remedy = "start it with mpiexec, and give `accel-plugins` the option --in-process"
            return Probe(0, "no device", "this process was not started by an MPI launcher", remedy)
        return super().probe()

    def versions(self) -> Mapping[str, str]:
        # Importing it would start MPI.
        if (mpi := sys.modules.get("mpi4py.MPI")) is None:
            return {}
        vendor, version = mpi.get_vendor()
        return {"mpi4py": sys.modules["mpi4py"].__version__, vendor: ".".join(map(str, version))}
