"""Runs the tests of collectives and messages that ship in torch, inside ranks that are already up."""

from __future__ import annotations

import re
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from accel_plugins.conformance.covering import Row
from accel_plugins.launch import Rank
from accel_plugins.torch_tests.gates import open_gates
from power import planting

_ABOUT_CALLS = re.compile(r"test_(all_|broadcast|reduce_|gather|scatter|i?send|irecv|batch_isend|coalescing)")
# These are about other things than results, and some leave the group unusable.
_LEFT_OUT = re.compile(r"object|profiler|_err|checks|unsupported|nccl|cuda|gpu")


@dataclass(frozen=True)
class Ending:
    """How a test ended on one rank, and the calls that it made."""

    passed: bool
    calls: list[tuple[str, Row]]
    left_peers_waiting: bool = False


def _loaded(rank: Rank) -> Any:
    if not rank.state.setdefault("has torch's tests", False):
        open_gates(rank.target)
        rank.state["has torch's tests"] = True
    from accel_plugins.torch_tests.in_wheel import TestDistributed

    return TestDistributed


def names(rank: Rank) -> list[str]:
    tests = _loaded(rank)
    return [
        name
        for name in unittest.TestLoader().getTestCaseNames(tests)
        if _ABOUT_CALLS.match(name)
        and not _LEFT_OUT.search(name)
        and not getattr(getattr(tests, name), "__unittest_skip__", False)
    ]


def run(rank: Rank, name: str) -> Ending:
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    test = _loaded(rank)(name)
    test.rank = rank.rank
    test._barrier = lambda *_, **__: None  # it needs the folder of torch's own runner
    failures: list[AssertionError] = []

    def going_on(check: Callable[..., None]) -> Callable[..., None]:
        def checked(*arguments: Any, **keywords: Any) -> None:
            try:
                check(*arguments, **keywords)
            except AssertionError as failure:  # raising it would leave the other ranks waiting
                failures.append(failure)

        return checked

    for check in ("assertEqual", "assertTrue", "assertFalse"):
        setattr(test, check, going_on(getattr(test, check)))
    planting.seen = calls = []
    try:
        getattr(test, name)()
    except AssertionError:
        return Ending(False, calls, left_peers_waiting=True)
    return Ending(not failures, calls)
