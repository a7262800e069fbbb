"""Works out where this process stands in its job, from arguments and launchers' variables."""

from __future__ import annotations

import multiprocessing
import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from accel_plugins.errors import SetupError
from accel_plugins.launcher_variables import LOCAL_RANK, LOCAL_WORLD_SIZE, RANK, WORLD_SIZE, first_set


@dataclass(frozen=True)
class Placement:
    """Where one process stands in its job.

    :param ranks_here: How many ranks this host is known to have.
    """

    rank: int
    world_size: int
    local_rank: int
    ranks_here: int


def find_placement(rank: int, world_size: int, local_rank: int | None, init_method: str | None) -> Placement:
    """Fill in whatever the caller left out. As in torch, a rank or a world size of -1 is left out."""
    query = dict(parse_qsl(urlparse(init_method or "").query))
    found_rank = _first_known(rank, int(query.get("rank", -1)), RANK)
    found_size = _first_known(world_size, int(query.get("world_size", -1)), WORLD_SIZE)
    if found_size is None and (found_rank or rank == 0):
        raise SetupError(f"this is rank {found_rank}, but of how many? Pass world_size= or set WORLD_SIZE.")
    world_size = 1 if found_size is None else found_size
    if found_rank is None and world_size > 1:
        raise SetupError(f"the world has {world_size} ranks, but which is this? Pass rank= or set RANK.")
    rank = found_rank or 0
    if not 0 <= rank < world_size:
        raise SetupError(f"there is no rank {rank} in a world of {world_size}. Ranks count from 0.")

    if local_rank is not None:
        if local_rank < 0:
            raise SetupError(f"local_rank is {local_rank}. Local ranks count from 0.")
        return Placement(rank, world_size, local_rank, local_rank + 1)
    return Placement(rank, world_size, *(_launcher_local_rank(world_size) or (rank, world_size)))


def rendezvous_arguments(place: Placement) -> dict[str, Any]:
    """Return torch's arguments for meeting the other ranks, when the caller gave none."""
    if place.world_size == 1:
        return {"store": dist.HashStore()}
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if address and port:
        return {"init_method": "env://"}
    if not address and (parent := multiprocessing.parent_process()) and parent.pid:
        # Siblings share their parent's id. The ports lie below those that the kernel hands out.
        return {"init_method": f"tcp://127.0.0.1:{port or 20000 + parent.pid % 9000}"}
    raise SetupError(
        f"{place.world_size} ranks need a place to meet. Set MASTER_ADDR to rank 0's host and MASTER_PORT "
        "to a free port on it, or pass init_method=."
    )


def _first_known(argument: int, in_address: int, variables: tuple[str, ...]) -> int | None:
    for value in (argument, in_address):
        if value != -1:
            return value
    return first_set(variables)


def _launcher_local_rank(world_size: int) -> tuple[int, int] | None:
    for rank_variable, size_variable, local_size_variable in zip(
        LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, strict=True
    ):
        local_rank = first_set((rank_variable,))
        if local_rank is None:
            continue
        # LOCAL_RANK may be set alone, by hand. Other launchers always say how many ranks they started.
        started = first_set((size_variable,)) or (world_size if rank_variable == "LOCAL_RANK" else 1)
        # With more ranks than that, they were spawned by one task and have all inherited its local rank.
        if world_size <= started:
            ranks_here = first_set((local_size_variable,)) if local_size_variable else None
            return local_rank, max(ranks_here or 0, local_rank + 1)
    return None
