"""``shm`` across two islands of four ranks, against flat gloo, over a link of 1 Gbit/s. It needs root."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

from figure import MIB, Figure

from accel_plugins import SetupError

NBYTES, RANKS, TURNS = 32 * MIB, 8, 5
LAYOUTS = {"interleaved": ("0,2,4,6", "1,3,5,7"), "in order": ("0,1,2,3", "4,5,6,7")}


def measure() -> Iterator[Figure]:
    if os.geteuid() != 0 or not shutil.which("tc"):
        raise SetupError("network namespaces need root and iproute2")
    with two_hosts() as hosts:
        for layout, ranks in LAYOUTS.items():
            results = run_job(hosts, ranks)
            for backend, (seconds, nbytes) in results.items():
                print(f"{layout}, {backend}: {seconds * 1000:.0f} ms, {nbytes / NBYTES:.2f} tensors cross")
            speedup, least = results["gloo"][0] / results["shm"][0], 2 if layout == "interleaved" else 1
            yield Figure(f"speedup of two islands over flat gloo, ranks {layout}", speedup, at_least=least)
            yield Figure(f"tensors that cross, ranks {layout}", results["shm"][1] / NBYTES, "", at_most=2.2)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[str]]:
    hosts = [f"accel-plugins-{os.getpid()}-{node}" for node in range(2)]
    commands = [f"ip netns add {host}" for host in hosts]
    commands.append(f"ip -n {hosts[0]} link add cable type veth peer name cable netns {hosts[1]}")
    for node, host in enumerate(hosts):
        commands += [f"ip -n {host} address add 192.0.2.{node + 1}/24 dev cable"]
        commands += [f"ip -n {host} link set {device} up" for device in ("cable", "lo")]
        commands += [f"tc -n {host} qdisc add dev cable root tbf rate 1gbit burst 256kb latency 50ms"]
    try:
        for command in commands:
            subprocess.run(command.split(), check=True, timeout=30)
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], timeout=30)


def run_job(hosts: list[str], ranks: tuple[str, str]) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1"}
        launchers = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, "timeout", "300", sys.executable, __file__, folder, its_ranks],
                env={**variables, "ACCEL_PLUGINS_ISLAND": host},
            )
            for host, its_ranks in zip(hosts, ranks, strict=True)
        ]
        if any([launcher.wait() for launcher in launchers]):  # noqa: C419 (wait for both)
            raise RuntimeError("a rank failed")
        return json.loads(Path(folder, "results").read_text())


def rank_main(folder: str, rank: int) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), RANKS, rank)
    groups, tensor = {"gloo": None, "shm": dist.new_group(backend="shm")}, torch.empty(NBYTES // 4)
    turns: dict[str, list[tuple[float, int]]] = {backend: [] for backend in groups}
    for _ in range(1 + TURNS):
        for backend, group in groups.items():
            tensor.fill_(rank)
            dist.barrier()
            before, start = bytes_on_cable(), time.perf_counter()
            dist.all_reduce(tensor, group=group)
            dist.all_reduce(slowest := torch.tensor([time.perf_counter() - start]), dist.ReduceOp.MAX)
            turns[backend].append((slowest.item(), bytes_on_cable() - before))
            assert tensor.min() == tensor.max() == sum(range(RANKS))
    if rank == 0:
        medians = {
            name: [*map(statistics.median, zip(*each[1:], strict=True))] for name, each in turns.items()
        }
        Path(folder, "results").write_text(json.dumps(medians))
    dist.barrier()
    dist.destroy_process_group()


def bytes_on_cable() -> int:
    """Both directions, with the packets' headers."""
    return sum(int(Path(f"/sys/class/net/cable/statistics/{way}_bytes").read_text()) for way in ("rx", "tx"))


if __name__ == "__main__":
    import torch  # noqa: F401 (once for all of this host's ranks)

    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=rank_main, args=(sys.argv[1], int(r))) for r in sys.argv[2].split(",")]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
