"""The example's backend against the bare library, which Python drives through the same Communicator."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from figure import KIB, MIB, Figure
from turns import Run, Times, seven_calls, show, time_in_turns

from accel_plugins import Message, get_communicator
from accel_plugins.launch import Rank, resolve_target, run_on_ranks


def measure() -> Iterator[Figure]:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    target = resolve_target("ucx", "cpu", 2, ["ucx_backend"])
    for cell, ratio in show(
        run_on_ranks("against_ucx:rank_main", (), target, timeout=300)[0], ["ucx", "bare"]
    ).items():
        yield Figure(f"ucx's time over the bare library's, {cell}", ratio)


def rank_main(rank: Rank) -> Times:
    library, peer = get_communicator(dist.new_group()), 1 - rank.rank

    def bare(output: torch.Tensor, input: torch.Tensor) -> dict[str, Run]:
        sends, recvs = [Message(input, peer)], [Message(output, peer)]

        def exchange() -> None:
            handle = library.transfer(sends, recvs)
            while handle and not handle.wait(1):
                pass

        # With two ranks, that and one addition are a whole all_reduce.
        return {"batch_isend_irecv": exchange, "all_reduce": lambda: (exchange(), input.add_(output))}

    return time_in_turns((KIB, 4 * MIB), [partial(seven_calls, dist.group.WORLD), bare], dist.barrier)
