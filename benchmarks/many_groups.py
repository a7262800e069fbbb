"""What 100 groups of 4 ranks cost when idle, and the time to make one, over stock gloo's."""

from __future__ import annotations

import math
import os
import socket
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from figure import Figure

from accel_plugins.launch import Rank, resolve_target, run_on_ranks

GROUPS, FILE_GROUPS, RANKS = 100, 20, 4
#: Idle threads get the first to end, and the processor's time is counted over the second.
SETTLE_SECONDS, IDLE_SECONDS = 3, 3

Costs = dict[str, float]


def measure() -> Iterator[Figure]:
    costs = {backend: worst_rank(backend) for backend in ("gloo", "shm", "relay")}
    for backend in ("shm", "relay"):
        for use, its in costs[backend].items():
            for what, value in its.items():
                ratio = value / costs["gloo"][use][what]
                yield Figure(
                    f"{backend} over gloo, groups {use}: {what}",
                    ratio,
                    at_most=1.5 if what in ("threads", "descriptors") else math.inf,
                )


def worst_rank(backend: str) -> dict[str, Costs]:
    ranks = run_on_ranks("many_groups:rank_main", (), resolve_target(backend, "cpu", RANKS), timeout=600)
    worst = {
        use: {what: max(each[use][what] for each in ranks) for what in its} for use, its in ranks[0].items()
    }
    for use, its in worst.items():
        print(f"{backend} {use}:", ", ".join(f"{what} {value:.4g}" for what, value in its.items()))
    return worst


def rank_main(rank: Rank) -> dict[str, Costs]:
    # Gloo sleeps for 10 ms whenever a file store lacks a key, so the two kinds of store differ widely.
    costs = {"on a file store": {"ms to make one": 1000 * make_groups(FILE_GROUPS)[1] / FILE_GROUPS}}
    dist.destroy_process_group()
    rank.init_process_group(store=tcp_store(rank))

    groups, seconds = make_groups(GROUPS)
    for group in groups:
        work = dist.all_reduce(total := torch.ones(1), group=group, async_op=True)
        work.get_future().then(lambda _: None).wait()
        assert total.item() == RANKS
    costs["with collectives"] = costs_at_rest(seconds)

    # The engine connects for messages only now, so the first ones count towards the time to make a group.
    start, peers = time.perf_counter(), [peer for peer in range(RANKS) if peer != rank.rank]
    for group in groups:
        values = torch.full((RANKS, 1), rank.rank)
        works = [dist.irecv(values[peer], peer, group) for peer in peers]
        works += [dist.isend(values[rank.rank], peer, group) for peer in peers]
        for work in works:
            work.wait()
        assert values.flatten().tolist() == list(range(RANKS))
    costs["with messages too"] = costs_at_rest(seconds + time.perf_counter() - start)
    return costs


def tcp_store(rank: Rank) -> dist.Store:
    if rank.rank:
        return dist.TCPStore("127.0.0.1", int(rank.store.get("port")))
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    rank.store.set("port", str(port))
    return dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())


def make_groups(count: int) -> tuple[list[dist.ProcessGroup], float]:
    dist.barrier()
    start = time.perf_counter()
    groups = [dist.new_group() for _ in range(count)]
    seconds = time.perf_counter() - start
    dist.barrier()
    return groups, seconds


def costs_at_rest(seconds_to_make: float) -> Costs:
    dist.barrier()
    time.sleep(SETTLE_SECONDS)
    start = time.process_time()
    time.sleep(IDLE_SECONDS)
    costs = {
        "idle CPU in %": 100 * (time.process_time() - start) / IDLE_SECONDS,
        "threads": len(os.listdir("/proc/self/task")),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "ms to make one": 1000 * seconds_to_make / GROUPS,
    }
    dist.barrier()
    return costs
