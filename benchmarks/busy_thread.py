"""A large asynchronous all_reduce while another thread runs pure Python, against the same without it.

There are no spare cores for it, so in the baseline the same loop runs in another process: on the same cores,
but under a GIL of its own.
"""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import partial

import torch.distributed as dist
from figure import MIB, Figure
from turns import Times, seven_calls, show, time_in_turns

from accel_plugins.launch import Rank, resolve_target, run_on_ranks

SIZES = (64 * MIB, 256 * MIB, 1024 * MIB)
CALL = "all_reduce, async"


def measure() -> Iterator[Figure]:
    times = run_on_ranks("busy_thread:rank_main", (), resolve_target("shm", "cpu", 2), timeout=900)[0]
    for cell, ratio in show(times, ["thread", "alone", "process"]).items():
        yield Figure(f"time beside a Python thread over that beside a process, {cell}", ratio, at_most=1.2)


def rank_main(rank: Rank) -> Times:
    def side(*buffers: object) -> dict[str, object]:
        return {CALL: seven_calls(dist.group.WORLD, *buffers)[CALL]}

    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            return time_in_turns(
                SIZES, [side] * 3, dist.barrier, {0: busy_thread, 2: partial(resumed, process)}
            )
        finally:
            process.kill()


@contextlib.contextmanager
def busy_thread() -> Iterator[None]:
    running = [True]

    def loop() -> None:
        while running:
            pass

    (thread := threading.Thread(target=loop)).start()
    yield
    running.clear()
    thread.join()


@contextlib.contextmanager
def resumed(process: subprocess.Popen[bytes]) -> Iterator[None]:
    process.send_signal(signal.SIGCONT)
    yield
    process.send_signal(signal.SIGSTOP)
