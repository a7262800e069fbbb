"""What a vendor's vLLM platform needs for distributed work.

vLLM loads a platform in the middle of its own import, so this module imports nothing of vLLM at first.
"""

from __future__ import annotations

import contextlib
from datetime import timedelta

from torch.distributed import ProcessGroup, Store

from accel_plugins.bridge.standalone import create_group

__all__ = ["PlatformMixin"]

ENGINE_NAME = "accel_plugins"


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


def register_weight_transfer() -> None:
    """Every process of vLLM calls this, as a plugin. So it only names the engines, and suits any release."""
    with contextlib.suppress(ImportError):
        from vllm.distributed.weight_transfer import factory

        for kind, engine in (("Engine", "WorkerEngine"), ("Trainer", "TrainerEngine")):
            # The name may be there already. If the factory has changed, vLLM refuses the name when it is
            # used.
            with contextlib.suppress(ValueError, AttributeError, TypeError):
                register = getattr(factory, f"WeightTransfer{kind}Factory").register_engine
                register(ENGINE_NAME, f"{__name__}.weight_transfer", engine)
