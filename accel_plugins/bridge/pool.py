"""``empty``: a tensor from a group's pool."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from accel_plugins.api.errors import SetupError
from accel_plugins.bridge.backend import engine_backend


def empty(
    *size: int | Sequence[int], dtype: torch.dtype | None = None, group: ProcessGroup | None = None
) -> torch.Tensor:
    """Like ``torch.empty``, on the group's device and in memory that its ranks can map.

    It waits for no other rank. If the backend has no pool, the tensor is an ordinary one.

    :param group: By default, the world.
    :raises torch.OutOfMemoryError: If the pool can't grow.
    """
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise SetupError("this rank is in no such group. Call init_process_group first, or ask on a member.")
    like = torch.empty(*size, dtype=dtype, device="meta")  # type: ignore[arg-type]
    device = _device_of(group)
    backend = group._get_backend(device)
    backend = getattr(backend, "wrapped_pg", backend)
    if not backend.supports_tensor_alloc(device):
        return torch.empty_like(like, device=device)
    return backend.allocate_tensor(like.numel(), dtype=like.dtype, device=device).view(like.shape).detach()


def _device_of(group: ProcessGroup) -> torch.device:
    if backend := engine_backend(group):
        return backend.peers().device
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    types = {device.type for device in group._device_types}
    # gloo lists CUDA too, but moves its tensors through the host.
    if (
        accelerator is None
        or accelerator.type not in types
        or group._get_backend(accelerator).name() == "gloo"
    ):
        return torch.device("cpu")
    return group.bound_device_id or torch.device(accelerator.type, torch.accelerator.current_device_index())
