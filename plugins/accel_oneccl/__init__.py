"""Intel's oneCCL on the CPU, through its C API."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib import metadata

from accel_plugins import CclPlugin, Probe

_RECIPE = (
    "run `pip install --no-deps oneccl==2022.2.0`, and only then "
    "`pip install --no-deps --force-reinstall oneccl-cpu==2022.2.0 modified-libfabric==2.6.14`"
)


class OneCcl(CclPlugin):
    """oneCCL's CPU build, from Intel's wheels."""

    name = "oneccl"
    device_type = "cpu"
    communicator = "accel_oneccl.communicator:OneCclCommunicator"
    default_for_device = False
    evidence = "cpu library"
    environment = (
        "CCL_KVS_IFACE",
        "CCL_ATL_SHM",
        "CCL_WORKER_AFFINITY",
        "CCL_WORKER_OFFLOAD",
        "FI_PROVIDER",
        "FI_TCP_IFACE",
    )

    def installed(self) -> bool:
        return _is_installed("oneccl-cpu")

    def probe(self) -> Probe:
        for package in ("oneccl", "oneccl-cpu"):
            if not _is_installed(package):
                return Probe(0, "package missing", f"{package} is not installed", _RECIPE)
        # Both wheels write libccl.so.1, and oneccl's is a SYCL build that crashes on a CPU.
        for file in metadata.files("oneccl-cpu") or ():
            if file.name != "libccl.so.1":
                continue
            if not os.path.exists(path := str(file.locate())):
                return Probe(0, "package missing", f"{path} has been removed", _RECIPE)
            if os.path.getsize(path) != file.size:
                return Probe(0, "package missing", "oneccl has overwritten oneccl-cpu's library", _RECIPE)
        return super().probe()

    def versions(self) -> Mapping[str, str]:
        return {"oneccl": metadata.version("oneccl-cpu")} if self.installed() else {}


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))
