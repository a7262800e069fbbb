"""The soak's rounds of kill, shrink and grow. One rank lives through them all, and shows what has grown."""

from __future__ import annotations

import json
import multiprocessing
import os
import random
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from types import SimpleNamespace

import click
import torch
import torch.distributed as dist
from figure import Figure
from soak_ranks import Mix, usage

import accel_plugins

#: A round that takes this long has hung. The groups' own timeout is half an hour.
ROUND_SECONDS = 120


def measure(backend: str, size: int, rounds: int, allowed_growth: dict[str, float]) -> Iterator[Figure]:
    if not hasattr(dist, "_reconfigure"):
        print(f"{'':7} recovery is skipped: growing a group needs torch 2.14 or later")
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "accel_plugins.bridge.factory", "accel_plugins.bench.calls"])
    processes: dict[int, multiprocessing.process.BaseProcess] = {}

    def start(worker: int, first_round: int) -> None:
        arguments = backend, store.port, worker, size, first_round, rounds
        processes[worker] = context.Process(target=work, args=arguments, daemon=True)
        processes[worker].start()

    reports = []
    try:
        for worker in range(size):
            start(worker, 0)
        for number in range(rounds):
            victim = plan(number, size).victim
            processes[victim].join(ROUND_SECONDS)
            if (status := processes[victim].exitcode) != -signal.SIGKILL:
                raise click.ClickException(f"round {number} hung or failed: its victim's status is {status}")
            start(victim, number + 1)
            keys = [f"report/{number}/{worker}" for worker in range(size) if worker != victim]
            store.wait(keys, timedelta(seconds=ROUND_SECONDS))
            reports += map(json.loads, store.multi_get(keys))
        for process in processes.values():
            process.join(ROUND_SECONDS)
        if any(statuses := [process.exitcode != 0 for process in processes.values()]):
            raise click.ClickException(f"{sum(statuses)} rank(s) hung or failed after the last round")
    except dist.DistError as error:
        raise click.ClickException(f"a survivor hung or failed: {error}") from error
    finally:
        for process in processes.values():
            process.kill()

    what, delays = f"{rounds} rounds of kill, shrink and grow", [delay for _, delay in reports]
    yield Figure(f"{what}, wrong elements or ranks", sum(wrong for wrong, _ in reports), "", at_most=0)
    yield Figure(f"{what}, median time from the kill to a collective", statistics.median(delays), " s")
    yield Figure(f"{what}, longest time from the kill to a collective", max(delays), " s", at_most=3)
    first, last = map(json.loads, store.multi_get(["usage/first", "usage/last"]))
    for name, allowed in allowed_growth.items():
        yield Figure(f"{what}, growth in {name}", last[name] - first[name], "", at_most=allowed)


def plan(number: int, size: int) -> SimpleNamespace:
    """The workers change places in every round, so any rank may die though worker 0 never does."""
    chance = random.Random(number)
    order, victim = chance.sample(range(size), size), chance.randrange(1, size)
    return SimpleNamespace(order=order, victim=victim, delay=chance.uniform(0, 0.1))


def work(backend: str, port: int, worker: int, size: int, first_round: int, rounds: int) -> None:
    torch.set_num_threads(1)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group(backend, store=store.clone(), rank=0, world_size=1, enable_reconfigure=True)

    def kill(number: int) -> None:
        store.set(f"death/{number}", str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)

    for number in range(first_round, rounds + 1):
        this = plan(number, size)
        store.set(f"handle/{number}/{worker}", dist._get_reconfigure_handle())
        handles = [store.get(f"handle/{number}/{each}").decode() for each in this.order]
        dist._reconfigure(number, handles).wait()
        if number in (max(1, rounds // 10), rounds):
            note_usage(store, worker, "last" if number == rounds else "first")
        if number == rounds:
            break
        wrong, mix = int(dist.get_rank() != this.order.index(worker)), world_mix(number)
        store.set(f"grown/{number}/{worker}", "")
        if worker == this.victim:
            store.wait([f"grown/{number}/{each}" for each in range(size)])
            threading.Timer(this.delay, kill, [number]).start()
        try:
            while True:
                wrong += mix.step()
        except dist.DistBackendError:
            lost = accel_plugins.lost_ranks()
        dist.shrink_group(lost)
        mix = world_mix(number)
        wrong += mix.step() + (lost != [this.order.index(this.victim)])
        delay = time.monotonic() - float(store.get(f"death/{number}"))
        wrong += sum(mix.step() for _ in range(5))
        store.set(f"report/{number}/{worker}", json.dumps([wrong, delay]))
    dist.barrier()
    dist.destroy_process_group()


def world_mix(seed: int) -> Mix:
    rank = SimpleNamespace(rank=dist.get_rank(), world_size=dist.get_world_size(), device=torch.device("cpu"))
    return Mix(rank, dist.group.WORLD, seed)


def note_usage(store: dist.Store, worker: int, name: str) -> None:
    dist.barrier()
    if worker == 0:
        store.set(f"usage/{name}", json.dumps(usage(None)))
    dist.barrier()
