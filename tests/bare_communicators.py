"""Drives the shipped Communicators with no engine above them."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from accel_plugins import GroupInfo
from toy_backends import store


def connect(kind, rank, size, channel="collectives", name="group", seconds=60):
    return kind(
        GroupInfo(
            store=dist.PrefixStore(f"{name}/{channel}", store()),
            rank=rank,
            size=size,
            global_ranks=tuple(range(10, 10 + size)),
            name=name,
            device=torch.device("cpu"),
            timeout=timedelta(seconds=seconds),
            channel=channel,
        )
    )


def meet(name, rank, ranks):
    store().set(f"{name}{rank}", "")
    store().wait([f"{name}{each}" for each in ranks])


def check_for(communicator, seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        communicator.check()
        time.sleep(0.02)


def finish(handle):
    deadline = time.monotonic() + 30
    while not handle.wait(0.05):
        assert time.monotonic() < deadline
