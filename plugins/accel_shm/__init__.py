"""``shm``: shared memory between the ranks of one host."""

import sys

from accel_plugins import Capabilities, Plugin, Probe, Support

_ANY_DTYPE = Support()
_REDUCIBLE = (
    Support(
        dtypes=["float16", "bfloat16", "float32", "float64"],
        reduce_ops=["sum", "product", "min", "max", "avg"],
    ),
    Support(
        dtypes=["uint8", "int8", "int16", "int32", "int64"],
        reduce_ops=["sum", "product", "min", "max", "band", "bor", "bxor"],
    ),
)


class Shm(Plugin):
    """It reduces the common dtypes itself, and the engine derives the rest."""

    name = "shm"
    device_type = "cpu"
    default_for_device = False
    communicator = "accel_shm.communicator:ShmCommunicator"
    compiled_sources = ()
    environment = ("OMP_NUM_THREADS", "ACCEL_PLUGINS_COMPILED", "ACCEL_PLUGINS_SHM_ONE_COPY")
    evidence = "hardware"
    capabilities = Capabilities(
        ops={
            **dict.fromkeys(["transfer", "broadcast", "all_gather", "gather", "scatter"], _ANY_DTYPE),
            **dict.fromkeys(["all_to_all", "barrier"], _ANY_DTYPE),
            **dict.fromkeys(["all_reduce", "reduce", "reduce_scatter"], _REDUCIBLE),
        },
        supports_splitting=True,
        tags=True,
        any_source=True,
        abort=True,
        multi_host=False,
        independent_p2p=True,
        always_check=True,
        checks_messages=True,
        shares_memory=True,
    )

    def installed(self) -> bool:
        return sys.platform == "linux"

    def probe(self) -> Probe:
        if not self.installed():
            return Probe(0, "not built in", "it needs Linux's /dev/shm and /proc", "use the backend 'relay'")
        return super().probe()
