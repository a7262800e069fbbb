"""The checkpoint engine that verl takes. Importing this module registers it as ``accel_plugins``."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from accel_plugins.api.errors import SetupError
from accel_plugins.frameworks import weights as transfer
from accel_plugins.frameworks.meeting import Host, Invitation
from accel_plugins.frameworks.upstream import Upstream

_VERL = Upstream("verl", "0.9.1")
with _VERL.importing():
    import ray
    from verl.checkpoint_engine import base

__all__ = ["CheckpointEngine"]


@base.CheckpointEngineRegistry.register("accel_plugins")
@_VERL.implemented_by
class CheckpointEngine(base.CheckpointEngine):
    """Each round has a new group, of the trainer's rank 0 and the rollout workers that verl then has.

    :param dist_backend: Given in ``engine_kwargs``.
    :param timeout: In seconds, for making the group and for each bucket.
    """

    def __init__(
        self, bucket_size: int, dist_backend: str = "", is_master: bool = False, timeout: float = 1800
    ) -> None:
        if not dist_backend:
            raise SetupError("name a backend in checkpoint_engine.engine_kwargs.accel_plugins.dist_backend.")
        self._bucket_bytes = bucket_size
        self._group: ProcessGroup | None = None
        self._host: Host | None = None
        if is_master:
            self._host = Host(dist_backend, ray.util.get_node_ip_address(), timedelta(seconds=timeout))

    def prepare(self) -> dict[str, Any]:
        self.finalize()  # verl doesn't, after a round that has failed
        return {"invitation": self._host.invite()} if self._host else {}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], ...]:
        shared = {"invitation": metadata[0]["invitation"], "size": 1 + rollout_world_size}
        trainers, servers = [0, *[None] * (actor_wg_world_size - 1)], [*range(1, 1 + rollout_world_size)]
        return tuple(
            {"rank": ranks, **{name: [value] * len(ranks) for name, value in shared.items()}}
            for ranks in (trainers, servers)
        )

    def init_process_group(self, invitation: Invitation, rank: int | None, size: int) -> None:
        if self._host:
            self._group = self._host.meet(invitation, size)
        elif rank is not None:
            self._group = invitation.accept(rank, size)

    def finalize(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.shutdown()

    async def send_weights(self, weights: transfer.Weights, global_steps: int | None = None) -> None:
        transfer.send_weights(self._joined() if self._host else None, weights, self._bucket_bytes)

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[tuple[str, Tensor]]:
        with contextlib.closing(transfer.receive_weights(self._joined())) as weights:
            for pair in weights:
                yield pair

    def _joined(self) -> ProcessGroup:
        if self._group is None:
            raise SetupError("the checkpoint engine has no group. Call init_process_group in each round.")
        return self._group
