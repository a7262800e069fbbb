"""Shows, with none of the SDK's code, what torch keeps of a thread that has waited in gloo."""

from __future__ import annotations

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import heap
import torch
import torch.distributed as dist

RANKS, GROUPS = 3, 500
Gloo: Any = dist.ProcessGroupGloo


def use_group(store: dist.Store, rank: int, device: object) -> object:
    options = Gloo._Options()
    options._devices, options._threads = [device], 0
    group, peers = Gloo(store, rank, RANKS, options), set(range(RANKS)) - {rank}
    for work in [move([torch.ones(300)], peer, 0) for peer in peers for move in (group.send, group.recv)]:
        work.wait()
    return group


def growth(has_new_threads: bool) -> float:
    devices, in_use = [Gloo.create_device(interface="lo") for _ in range(RANKS)], []
    with ThreadPoolExecutor(RANKS) as kept:
        for count in (100, GROUPS):
            for _ in range(count):
                with ThreadPoolExecutor(RANKS) as new:
                    threads = new if has_new_threads else kept
                    list(threads.map(partial(use_group, dist.HashStore()), range(RANKS), devices))
            gc.collect()
            in_use.append(heap.bytes_in_use())
    return (in_use[1] - in_use[0]) / GROUPS / RANKS


if __name__ == "__main__":
    print(f"Bytes kept for each rank of a group: {growth(False):.0f} on the same threads, ", end="")
    print(f"{growth(True):.0f} on new ones")
