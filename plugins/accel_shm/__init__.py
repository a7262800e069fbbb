"""``shm``: shared memory between the ranks of one host, which have one user and one process namespace.

Each Communicator maps one unnamed file in ``/dev/shm``, whose size doesn't depend on what is sent: about
1.5 MiB for each rank of a small group, and some 5 KiB for each peer once a group has hundreds of ranks.
Collectives pipeline chunks through double buffers. Messages go through a ring for each pair, which in groups
of over four borrows larger buffers from its sender. A rank holds a file lock for as long as it lives, which
is how peers see its death.

A rank may read a peer's large tensor with ``process_vm_readv``, if all ranks found that allowed, and times
that against two copies. A pooled tensor lies in an unnamed file that peers map. Either way a read counts
only once the owner confirms that it was still in the call, and an abort waits for peers' writes.

Data moves only in C++, which needs no torch and is built with the wheel. A checkout builds it again at its
first use after a change. Ranks synchronise with atomics and futexes in that file.
"""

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
