"""Two unrelated backends that are both called ``hccl``: Intel Gaudi's on hpu, and Huawei Ascend's on npu."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from importlib import import_module, metadata
from pathlib import Path
from typing import TYPE_CHECKING

from accel_plugins import Capabilities, NativePlugin, Probe, SetupError, Support

if TYPE_CHECKING:
    import torch

_PRIORITY = -10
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
# Neither backend implements gather_single() or allgather_coalesced().
_LACKING = ("gather_into_tensor", "coalesced_list_all_gather")


class Gaudi(NativePlugin):
    """The ``hccl`` backend that habana-torch-plugin registers."""

    name = "hccl"
    device_type = "hpu"
    requires = ("habana_frameworks",)
    priority = _PRIORITY
    takes_device_id = False  # The card is named by HLS_MODULE_ID, and its creator is given no device.
    environment = ("HABANA_VISIBLE_MODULES", "HLS_MODULE_ID", "PT_HPU_LAZY_MODE")
    # From HabanaAI/gaudi-pytorch-bridge 1.19.0, process_group_hccl_base.cpp. It passes other dtypes than
    # these through float32, and HCCL itself has no product. It has startCoalescing(), but does not override
    # supportsCoalescing(), so torch starts a batch's sends and receives one by one.
    capabilities = Capabilities(
        ops={
            **dict.fromkeys(_MOVING, Support(dtypes=("bfloat16", "float32"))),
            **dict.fromkeys(
                _REDUCING, Support(dtypes=("bfloat16", "float32"), reduce_ops=("sum", "min", "max"))
            ),
        },
        refuses=(*_LACKING, "ragged_all_to_all"),
        supports_coalescing=False,
    )

    def probe(self) -> Probe:
        import torch.distributed as dist

        spec = importlib.util.find_spec("habana_frameworks")
        folders = [Path(folder, "torch") for folder in (spec and spec.submodule_search_locations) or ()]
        package = next((folder for folder in folders if folder.is_dir()), None)
        if package is None:
            remedy = "if this host has a Gaudi, install it with Intel's Gaudi software"
            return Probe(0, "package missing", "habana-torch-plugin is not installed", remedy)
        built_for = package / "required_version.txt"
        if (
            built_for.exists()
            and (refusal := _wrong_torch("habana-torch-plugin", built_for.read_text())) is not None
        ):
            return refusal
        cards = _visible_cards()
        if cards and _local_rank_variable() >= len(cards):
            # The import would fail an assertion. Counting the cards lets the caller say what is wrong.
            return Probe(devices=len(cards))
        self.load()
        found = super().probe()
        if found and not dist.is_backend_available(self.name):
            return Probe(0, "not built in", "habana-torch-plugin registered no hccl backend", "reinstall it")
        return Probe(devices=min(found.devices, len(cards))) if found and cards else found

    def load(self) -> None:
        import_module("habana_frameworks.torch")

    def bind(self, local_rank: int) -> torch.device:
        """Choose the card as the package does when it finds LOCAL_RANK. Every rank's card has index 0."""
        import torch

        found = self.probe()
        if local_rank >= max(found.devices, 1):
            raise SetupError(
                f"local rank {local_rank} needs a Gaudi of its own, but {found.devices} are visible. "
                "Start fewer ranks, or list more cards in HABANA_VISIBLE_MODULES."
            )
        # A card that was chosen for this very local rank, by the user or by the import, stands.
        chosen = "HLS_MODULE_ID" in os.environ and local_rank == _local_rank_variable()
        cards = _visible_cards()
        if not chosen and (cards or found.devices > 1):
            os.environ["HLS_MODULE_ID"] = cards[local_rank] if cards else str(local_rank)
        return torch.device("hpu", 0)

    def versions(self) -> Mapping[str, str]:
        return _installed_version("habana-torch-plugin")


class Ascend(NativePlugin):
    """The ``hccl`` backend that torch-npu registers."""

    name = "hccl"
    device_type = "npu"
    requires = ("torch_npu",)
    priority = _PRIORITY
    environment = ("ASCEND_RT_VISIBLE_DEVICES", "HCCL_BUFFSIZE", "HCCL_DETERMINISTIC", "HCCL_SOCKET_IFNAME")
    # From Ascend/pytorch at 9e73e70, torch_npu/csrc/distributed: supportsCoalescing() in
    # ProcessGroupHCCL.hpp; reduce ops and checkSupportedDataType() in ProcessGroupHCCL.cpp.
    capabilities = Capabilities(
        ops={
            **dict.fromkeys(
                _MOVING,
                Support(
                    dtypes=(
                        "bool",
                        "uint8",
                        "int8",
                        "int16",
                        "int32",
                        "int64",
                        "float16",
                        "bfloat16",
                        "float32",
                    )
                ),
            ),
            **dict.fromkeys(
                _REDUCING,
                (
                    Support(
                        dtypes=("int8", "int32", "int64"),
                        reduce_ops=("sum", "product", "min", "max"),
                    ),
                    Support(
                        dtypes=("float16", "float32"),
                        reduce_ops=("sum", "product", "min", "max", "avg"),
                    ),
                    # Atlas A2 has no PRODUCT for these.
                    Support(dtypes=("int16",), reduce_ops=("sum", "min", "max")),
                    Support(dtypes=("bfloat16",), reduce_ops=("sum", "min", "max", "avg")),
                ),
            ),
        },
        refuses=("strided", *_LACKING),
        supports_coalescing=True,
        stream_ordered=True,
    )

    def probe(self) -> Probe:
        import torch.distributed as dist

        if not self.installed():
            remedy = "if this host has an Ascend NPU, install the release that matches torch"
            return Probe(0, "package missing", "torch-npu is not installed", remedy)
        version = self.versions().get("torch-npu")
        if version and (refusal := _wrong_torch("torch-npu", version)) is not None:
            return refusal
        self.load()
        found = super().probe()
        # torch_npu adds this function to torch.distributed.
        if found and not getattr(dist, "is_hccl_available", lambda: True)():
            return Probe(
                0, "not built in", "torch-npu was built without HCCL", "install a release build of it"
            )
        return found

    def load(self) -> None:
        import_module("torch_npu")

    def versions(self) -> Mapping[str, str]:
        return _installed_version("torch-npu")


def _local_rank_variable() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or 0)


def _visible_cards() -> list[str]:
    return [card for card in os.environ.get("HABANA_VISIBLE_MODULES", "").split(",") if card]


def _wrong_torch(package: str, built_for: str) -> Probe | None:
    import torch

    needed = ".".join(built_for.strip().split(".")[:2])
    if torch.__version__.startswith(f"{needed}."):
        return None
    reason = f"{package} was built for torch {needed}, but this is {torch.__version__}"
    return Probe(0, "wrong torch", reason, f"install torch {needed}, or the {package} for this torch")


def _installed_version(package: str) -> dict[str, str]:
    return {package: metadata.version(package)} if any(metadata.distributions(name=package)) else {}
