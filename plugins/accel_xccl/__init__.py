"""Intel GPUs: torch's own XCCL, or oneCCL's older bindings beside intel-extension-for-pytorch.

The extension is only ever looked up in its metadata: imported under another torch, it ends the process.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module, metadata

from accel_plugins import Capabilities, KnownFault, NativePlugin, Probe, Support

_EXTENSION = "intel-extension-for-pytorch"
_BINDINGS = "oneccl-bind-pt"
# Below NVIDIA's and AMD's, because many hosts with such a card also have an integrated Intel GPU.
_PRIORITY = -30
_ENVIRONMENT = ("ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "CCL_ATL_TRANSPORT", "FI_PROVIDER")
_INTEGERS = ("uint8", "int8", "int32", "int64")
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_MOVING = (
    "transfer",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "all_to_all",
    "all_to_all_v",
    "barrier",
)
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_ARITHMETIC = ("sum", "product", "min", "max")
# Neither backend implements gather_single() or allgather_coalesced().
_REFUSED = ("strided", "gather_into_tensor", "coalesced_list_all_gather")
# The last release for which Intel built the extension and the bindings.
_LAST_TORCH = "2.8"


class Xccl(NativePlugin):
    """The backend in torch's XPU builds."""

    name = "xccl"
    device_type = "xpu"
    priority = _PRIORITY
    environment = _ENVIRONMENT
    # From intel/torch-xpu-ops at ab84f92, src/xccl: dtypes and reduce ops in xccl.h, and
    # supportsCoalescing() in ProcessGroupXCCL.hpp, which has no split, abort or receive from any source.
    capabilities = Capabilities(
        ops={
            **dict.fromkeys(
                _MOVING, Support(dtypes=("bool", *_INTEGERS, *_FLOATS, "float8_e4m3fn", "float8_e5m2"))
            ),
            **dict.fromkeys(
                _REDUCING,
                (
                    Support(dtypes=("bool", *_INTEGERS), reduce_ops=_ARITHMETIC),
                    Support(dtypes=_FLOATS, reduce_ops=(*_ARITHMETIC, "avg")),
                ),
            ),
        },
        refuses=_REFUSED,
        supports_coalescing=True,
        stream_ordered=True,
    )

    def probe(self) -> Probe:
        import torch
        import torch.distributed as dist

        gpus = _probe_gpus()
        if gpus and not dist.is_xccl_available():
            remedy = "install an XPU build that has it"
            if _minor(torch.__version__) == _LAST_TORCH:
                remedy += f", or {_EXTENSION} and {_BINDINGS} for the ccl backend"
            return Probe(0, "not built in", f"torch {torch.__version__} was built without XCCL", remedy)
        return gpus

    def versions(self) -> Mapping[str, str]:
        return _installed_versions("oneccl", "intel-sycl-rt")


class Ccl(NativePlugin):
    """The backend of oneCCL's bindings for PyTorch, which ended with torch 2.8."""

    name = "ccl"
    device_type = "xpu"
    requires = ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch")
    default_for_device = False
    priority = _PRIORITY
    environment = _ENVIRONMENT
    # From intel/torch-ccl at 1fc0c38: dtypes and reduce ops in src/utils.cpp. src/ProcessGroupCCL.hpp does
    # not override supportsCoalescing(), so torch starts a batch's sends and receives one by one.
    capabilities = Capabilities(
        ops={
            **dict.fromkeys(_MOVING, Support(dtypes=("bool", "int16", *_INTEGERS, *_FLOATS))),
            **dict.fromkeys(
                _REDUCING, Support(dtypes=("int16", *_INTEGERS, *_FLOATS), reduce_ops=_ARITHMETIC)
            ),
        },
        refuses=_REFUSED,
        supports_coalescing=False,
        stream_ordered=True,
        known_faults=(
            # From pointToPoint() in src/utils.h: a lone message first waits to make a communicator of two.
            KnownFault(
                cases="batch_isend_irecv and not "
                "(alternating or self_send or two_ranks_only or supports_coalescing or bad_call)",
                summary="A ring of three or more ranks that all send first, or all receive first, deadlocks "
                "on its first use. This was read in the source, and not seen in a run.",
            ),
        ),
    )

    def probe(self) -> Probe:
        import torch

        versions = self.versions()
        if _EXTENSION not in versions:
            remedy = f"it is needed only on torch {_LAST_TORCH} without XCCL"
            return Probe(0, "package missing", f"{_EXTENSION} is not installed", remedy)
        for package, version in versions.items():
            if (needed := _minor(version)) != _minor(torch.__version__):
                reason = f"{package} {version} needs torch {needed}, but this is {torch.__version__}"
                remedy = (
                    f"uninstall {package}, which ended with torch {_LAST_TORCH}, and use torch's own xccl"
                )
                return Probe(0, "wrong torch", reason, remedy)
        gpus = _probe_gpus()
        if not gpus:
            reason = f"{_EXTENSION} {versions[_EXTENSION]} is installed, but there is no XPU: {gpus.reason}"
            return Probe(0, "no device", reason, gpus.remedy)
        if _BINDINGS not in versions:
            remedy = "install it from Intel's package index"
            return Probe(0, "package missing", f"{_BINDINGS} is not installed", remedy)
        return gpus

    def load(self) -> None:
        for module in self.requires:
            import_module(module)

    def versions(self) -> Mapping[str, str]:
        return _installed_versions(_EXTENSION, _BINDINGS)


def _probe_gpus() -> Probe:
    import torch

    if not torch.version.xpu:
        reason = f"torch {torch.__version__} was built without XPU support"
        return Probe(0, "wrong torch", reason, "if this host has an Intel GPU, install torch's XPU build")
    if count := torch.xpu.device_count():
        return Probe(devices=count)
    remedy = "if this host has one, check its driver and ZE_AFFINITY_MASK"
    return Probe(0, "no device", "no Intel GPU is visible", remedy)


def _installed_versions(*packages: str) -> dict[str, str]:
    return {name: metadata.version(name) for name in packages if any(metadata.distributions(name=name))}


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
