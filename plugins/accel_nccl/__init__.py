"""NVIDIA's NCCL, or AMD's RCCL on a ROCm build: through torch's backend, and straight through its C API."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
from collections.abc import Mapping

from accel_plugins import Capabilities, CclPlugin, NativePlugin, Probe, Support

# From pytorch/pytorch, torch/csrc/distributed/c10d: dtypes in NCCLUtils.hpp, reduce ops and refusals in
# ProcessGroupNCCL.cpp, supportsCoalescing() and supportsSplitting() in ProcessGroupNCCL.hpp.
_INTEGERS = ("bool", "uint8", "int8", "int32", "int64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MOVED = Support(dtypes=(*_INTEGERS, *_FLOATS, "float8_e4m3fn", "float8_e5m2"))
_REDUCED = (
    Support(dtypes=_INTEGERS, reduce_ops=("sum", "product", "min", "max")),
    Support(dtypes=_FLOATS, reduce_ops=("sum", "product", "min", "max", "avg")),
    Support(dtypes=("float16", "float32", "float64"), reduce_ops=("premul_sum",)),
)
_ENVIRONMENT = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "NCCL_SOCKET_IFNAME",
    "NCCL_LAUNCH_ORDER_IMPLICIT",
)
# NCCL refuses two ranks on one GPU of one host, so each claims a host of its own, and they talk by sockets.
_SHARING = {"NCCL_HOSTID": "accel-plugins-{rank}", "NCCL_MAX_CTAS": "4"}
_PRIORITY = -20
_THREAD_LOCAL_CAPTURE = 1
_NATIVE = Capabilities(
    ops={
        **dict.fromkeys(("transfer", "broadcast", "all_gather", "gather", "scatter"), _MOVED),
        **dict.fromkeys(("all_to_all", "all_to_all_v", "barrier"), _MOVED),
        **dict.fromkeys(("all_reduce", "reduce", "reduce_scatter"), _REDUCED),
    },
    refuses=("strided", "coalesced_list_all_gather"),
    supports_coalescing=True,
    supports_splitting=True,
    abort=True,
    stream_ordered=True,
)


class Nccl(NativePlugin):
    """The backend in torch's CUDA and ROCm builds."""

    name = "nccl"
    device_type = "cuda"
    priority = _PRIORITY
    environment = _ENVIRONMENT
    sharing_environment = _SHARING

    @property
    def capabilities(self) -> Capabilities:  # type: ignore[override]
        from torch.torch_version import __version__

        # From 2.15 the name stands for torch's second implementation, which has the coalesced form.
        return _NATIVE if __version__ < "2.15" else dataclasses.replace(_NATIVE, refuses=("strided",))

    def probe(self) -> Probe:
        import torch
        import torch.distributed as dist

        gpus = _probe_gpus()
        if gpus and not dist.is_nccl_available():
            reason = f"torch {torch.__version__} was built without NCCL"
            return Probe(0, "not built in", reason, "install a Linux build of torch that has it")
        return gpus

    def prepare_thread(self) -> None:
        """As torch's watchdog does. ``pynccl`` and ``relay`` share the device, so they get this too."""
        import torch

        library, call = ("libamdhip64.so", "hip") if torch.version.hip else ("libcuda.so.1", "cu")
        with contextlib.suppress(OSError, AttributeError):  # then only graphs in global mode suffer
            exchange = ctypes.CDLL(library)[f"{call}ThreadExchangeStreamCaptureMode"]
            exchange(ctypes.byref(ctypes.c_int(_THREAD_LOCAL_CAPTURE)))

    def versions(self) -> Mapping[str, str]:
        import torch
        import torch.distributed as dist

        versions = _toolkit_version()
        if dist.is_nccl_available():
            versions["rccl" if torch.version.hip else "nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        return versions


class PyNccl(CclPlugin):
    """NCCL's C API under the SDK's engine."""

    name = "pynccl"
    device_type = "cuda"
    communicator = "accel_nccl.pynccl:NcclCommunicator"
    default_for_device = False
    priority = _PRIORITY
    environment = (*_ENVIRONMENT, "ACCEL_PLUGINS_NCCL_LIBRARY")
    sharing_environment = _SHARING

    def probe(self) -> Probe:
        from accel_nccl.pynccl import NcclCommunicator

        if (found := _probe_gpus() and super().probe()) and (reason := NcclCommunicator.too_old()):
            return Probe(0, "package missing", reason, "install a newer one")
        return found

    def versions(self) -> Mapping[str, str]:
        return {**_toolkit_version(), **super().versions()}


def _probe_gpus() -> Probe:
    import torch

    if not (torch.version.cuda or torch.version.hip):
        reason = f"torch {torch.__version__} was built without CUDA or ROCm"
        return Probe(0, "wrong torch", reason, "if this host has a GPU, install a build of torch for it")
    count = torch.cuda.device_count()
    if not count:
        remedy = "if this host has one, check its driver and CUDA_VISIBLE_DEVICES"
        return Probe(0, "no device", "no GPU is visible", remedy)
    if not torch.cuda.is_available():
        reason = f"{count} GPU(s) are listed, but torch {torch.__version__} can't start their driver"
        return Probe(0, "probe failed", reason, "update the driver, or install a torch built for this one")
    return Probe(devices=count)


def _toolkit_version() -> dict[str, str]:
    import torch

    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return {name: version for name, version in toolkits.items() if version}
