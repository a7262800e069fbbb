"""vLLM's device communicator, on the group of an SDK backend."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.config import CUDAGraphMode, get_current_vllm_config_or_none
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.xpu_communicator import XpuCommunicator

from accel_plugins.api.errors import SetupError
from accel_plugins.frameworks.failures import engine_groups

__all__ = ["DeviceCommunicator"]

_ALL_TO_ALL_BACKENDS = ("allgather_reducescatter", "naive")
#: The groups whose collectives are inside a model's graphs.
_CAPTURED_GROUPS = ("tp", "ep", "dcp", "pcp")


class DeviceCommunicator(XpuCommunicator):
    """Adds uneven collectives, batches of messages and expert parallelism to vLLM's base class.

    Peers are named by their rank in the group, since a stateless group knows no other.

    vLLM captures graphs only with CUDA's communicator or XPU's. So this is XPU's by descent, and runs none
    of its code.
    """

    ca_comm = None  # a custom all_reduce, which vLLM looks for at a capture
    supports_sharded_sequential_sampling = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        DeviceCommunicatorBase.__init__(self, *args, **kwargs)
        self._check_graphs()
        if self.use_all2all:
            from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

            if self.all2all_backend not in _ALL_TO_ALL_BACKENDS:
                raise SetupError(
                    f"vLLM's all2all backend {self.all2all_backend!r} needs its own kernels. "
                    f"Pass --all2all-backend {_ALL_TO_ALL_BACKENDS[0]}."
                )
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, input_: Tensor) -> Tensor:
        # vLLM may call this inside a custom operator, which must not return its input.
        return DeviceCommunicatorBase.all_reduce(self, input_.clone(memory_format=torch.contiguous_format))

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, Tensor):
            return self._all_gather(input_, dim, sizes)
        return [self._all_gather(each, dim, sizes) for each in input_]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None) -> Tensor:
        whole = input_.movedim(dim, 0).contiguous()
        parts = whole.split(sizes or [len(whole) // self.world_size] * self.world_size)
        output = torch.empty_like(parts[self.rank_in_group])
        dist.reduce_scatter(output, list(parts), group=self.device_group)
        return output.movedim(0, dim).contiguous()

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        parts = [torch.empty_like(input_) for _ in self.ranks] if self.rank_in_group == dst else None
        dist.gather(input_, parts, group=self.device_group, group_dst=dst)
        return None if parts is None else torch.cat(parts, dim)

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        dist.broadcast(tensor, group=self.device_group, group_src=src)
        return tensor

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        dst = (self.rank_in_group + 1) % self.world_size if dst is None else dst
        dist.send(tensor, group=self.device_group, group_dst=dst)

    def recv(self, size: torch.Size, dtype: torch.dtype, src: int | None = None) -> Tensor:
        src = (self.rank_in_group - 1) % self.world_size if src is None else src
        tensor = torch.empty(size, dtype=dtype, device=self.device)
        dist.recv(tensor, group=self.device_group, group_src=src)
        return tensor

    def batch_isend_irecv(self, p2p_ops: list[dist.P2POp]) -> None:
        # vLLM makes these without a group.
        ops = [
            dist.P2POp(op.op, op.tensor, group=self.device_group, group_peer=op.group_peer) for op in p2p_ops
        ]
        for work in dist.batch_isend_irecv(ops) if ops else ():
            work.wait()

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher().dispatch_router_logits(*args, **kwargs)

    def dispatch(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher().dispatch(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher().combine(*args, **kwargs)

    def _dispatcher(self) -> Any:
        """Without expert parallelism, the base class passes the tokens through."""
        return self.all2all_manager or super(XpuCommunicator, self)

    def _check_graphs(self) -> None:
        config = get_current_vllm_config_or_none()
        mode = config and config.compilation_config.cudagraph_mode
        if mode in (None, CUDAGraphMode.NONE) or self.unique_name.partition(":")[0] not in _CAPTURED_GROUPS:
            return
        for group in engine_groups(self.device_group):
            is_queued = group.plugin.capabilities.stream_ordered
            if not is_queued or len(group._layout.islands) > 1:
                raise SetupError(
                    f"vLLM would capture collectives into graphs, but the host takes part in those of "
                    f"{group.plugin.name!r}{' between islands' if is_queued else ''}. Pass --enforce-eager."
                )

    def _all_gather(self, input_: Tensor, dim: int, sizes: list[int] | None) -> Tensor:
        part = input_.movedim(dim, 0)
        sizes = sizes or [len(part)] * self.world_size
        whole = part.new_empty(sum(sizes), *part.shape[1:])
        dist.all_gather(list(whole.split(sizes)), part, group=self.device_group)
        return whole.movedim(0, dim).contiguous()
