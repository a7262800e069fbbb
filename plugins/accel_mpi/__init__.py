"""Any MPI library, through mpi4py. It gives torch's wheels an MPI backend with no build from source."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from accel_plugins import Capabilities, Plugin, Probe, Support

# MPI counts in an int. The engine cuts up anything larger.
_MOST_BYTES = 2**30
_BYTES = Support(dtypes=["uint8"], max_bytes=_MOST_BYTES)
_REDUCIBLE = (
    # MPI_MIN and MPI_MAX may lose a NaN, and MPI has no 16-bit floats. The engine derives those.
    Support(dtypes=["float32", "float64"], reduce_ops=["sum", "product"], max_bytes=_MOST_BYTES),
    Support(
        dtypes=["int8", "int16", "int32", "int64"],
        reduce_ops=["sum", "product", "min", "max", "band", "bor", "bxor"],
        max_bytes=_MOST_BYTES,
    ),
    # In MPI_MIN and MPI_MAX, MPICH 4.0.2 compares unsigned bytes as if they were signed.
    Support(dtypes=["uint8"], reduce_ops=["sum", "product", "band", "bor", "bxor"], max_bytes=_MOST_BYTES),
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
        any_source=True,
        abort=True,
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
