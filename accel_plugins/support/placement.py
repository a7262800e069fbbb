"""Works out where this process stands in its job, from arguments and launchers' variables."""

from __future__ import annotations

import multiprocessing
import os
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlparse

from accel_plugins.api.errors import SetupError
from accel_plugins.support import launcher_variables
from accel_plugins.support.launcher_variables import TORCHRUN, number


@dataclass(frozen=True)
class Placement:
    """Where one process stands in its job.

    :param ranks_here: How many ranks this host is known to have.
    :param owns_lone_device: If it sees just one device, that one is its own, whatever its local rank.
    """

    rank: int
    world_size: int
    local_rank: int
    ranks_here: int
    owns_lone_device: bool = False


def find_placement(rank: int, world_size: int, local_rank: int | None, init_method: str | None) -> Placement:
    """Fill in whatever the caller left out. As in torch, a value of -1 is left out."""
    query = dict(parse_qsl(urlparse(init_method or "").query))
    rank = int(query.get("rank", -1)) if rank == -1 else rank
    world_size = int(query.get("world_size", -1)) if world_size == -1 else world_size
    variable = launcher_variables.rank_variable() if rank == -1 else ""
    found_rank = number(variable) if rank == -1 else rank
    found_size = launcher_variables.world_size() if world_size == -1 else world_size
    if found_size is None and variable:
        raise SetupError(
            f"{variable} says that this is rank {found_rank}, but of how many? Set WORLD_SIZE to the number "
            f"of ranks, or unset {variable} to run alone."
        )
    if found_size is None and found_rank is not None:
        raise SetupError(f"this is rank {found_rank}, but of how many? Pass world_size= or set WORLD_SIZE.")
    world_size = 1 if found_size is None else found_size
    if found_rank is None and world_size > 1:
        raise SetupError(f"the world has {world_size} ranks, but which is this? Pass rank= or set RANK.")
    rank = found_rank or 0
    if not 0 <= rank < world_size:
        source = f" {variable} is {rank}." if variable else ""
        raise SetupError(f"there is no rank {rank} in a world of {world_size}.{source} Ranks count from 0.")

    if local_rank is not None and local_rank != -1:
        if local_rank < 0:
            raise SetupError(f"local_rank is {local_rank}. Local ranks count from 0, and -1 means none.")
        return Placement(rank, world_size, local_rank, local_rank + 1)
    hidden = launcher_variables.hides_devices()
    if local := _launcher_local_rank(rank, world_size):
        return Placement(rank, world_size, *local, owns_lone_device=hidden or local[0] == 0)
    # Spawned ranks share a host. Any others may have one each, as pods do.
    spawned = not variable and multiprocessing.parent_process() is not None
    return Placement(rank, world_size, rank, world_size, owns_lone_device=hidden or not spawned)


def rendezvous_arguments(place: Placement) -> dict[str, Any]:
    """Return torch's arguments for meeting the other ranks, when the caller gave none."""
    import torch.distributed as dist  # The commands read their place without loading torch.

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


def _launcher_local_rank(rank: int, world_size: int) -> tuple[int, int] | None:
    for launcher in launcher_variables.launchers():
        if (local_rank := number(launcher.local_rank)) is None:
            continue
        started = number(launcher.world_size)
        if not started:  # LOCAL_RANK may be set alone, by hand, and PALS has no variable for the size.
            started = world_size if launcher is TORCHRUN or number(launcher.rank) == rank else 1
        # With more ranks than that, they were spawned by one task and have all inherited its local rank.
        if world_size <= started:
            return local_rank, max(number(launcher.local_size) or 0, local_rank + 1)
    return None


def local_rank_in_job(rank: int, world_size: int) -> int:
    """Return this process's local rank. Once it has a world, that counts, and not the group that is given."""
    import torch.distributed as dist

    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (rank, world_size)
    return find_placement(*place, None, None).local_rank
