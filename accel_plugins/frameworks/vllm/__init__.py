"""What a vendor's vLLM platform needs for distributed work.

vLLM loads a platform in the middle of its own import, so this module imports nothing of vLLM.
"""

from __future__ import annotations

from datetime import timedelta

from torch.distributed import ProcessGroup, Store

from accel_plugins.bridge.standalone import create_group

__all__ = ["PlatformMixin"]


class PlatformMixin:
    """List it before vLLM's ``Platform`` among the bases, and set ``dist_backend`` to an SDK backend."""

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__name__}.communicator.DeviceCommunicator"

    @classmethod
    def stateless_init_device_torch_dist_pg(
        cls, backend: str, prefix_store: Store, group_rank: int, group_size: int, timeout: timedelta
    ) -> ProcessGroup:
        return create_group(backend, store=prefix_store, rank=group_rank, size=group_size, timeout=timeout)
