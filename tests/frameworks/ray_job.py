"""Two actors run every collective, pass tensors, and survive each other's death."""

import os
import signal
from datetime import timedelta

import numpy
import pytest
import ray
import torch
import torch.distributed as dist
from own_ray import BACKEND, start, take_device
from ray.experimental import collective as groups
from ray.util import collective
from ray.util.collective.types import ReduceOp

from accel_plugins import SetupError
from accel_plugins.frameworks.ray import register

TIMEOUT = timedelta(seconds=120)
PATIENCE = 60  # shorter, so that a timeout can't pass for the news of a death
register(BACKEND, TIMEOUT)


@ray.remote(enable_tensor_transport=True)
class Actor:
    def __init__(self, rank):
        self.rank, self.device = rank, take_device(rank)
        register(BACKEND, TIMEOUT, self.device)

    def values(self, rank):
        return torch.tensor([2.0, 7.0, 3.0] if rank else [5.0, 1.0, 4.0]).to(self.device)

    def run_collectives(self, name):
        rank, (first, second) = self.rank, map(self.values, range(2))
        results = {
            ReduceOp.SUM: first + second,
            ReduceOp.PRODUCT: first * second,
            ReduceOp.MIN: first.minimum(second),
            ReduceOp.MAX: first.maximum(second),
        }
        for op, expected in results.items():
            collective.allreduce(tensor := self.values(rank), name, op)
            assert tensor.equal(expected)
            collective.reduce(tensor := self.values(rank), 1, name, op)
            assert tensor.equal(expected if rank else first)
            collective.reducescatter(tensor, [self.values(rank), self.values(rank).flip(0)], name, op)
            assert tensor.equal(expected.flip(0) if rank else expected)
        collective.broadcast(tensor := self.values(rank), 1, name)
        assert tensor.equal(second)
        collective.allgather(parts := [first * 0, first * 0], self.values(rank), name)
        assert parts[0].equal(first) and parts[1].equal(second)
        (collective.recv if rank else collective.send)(tensor := self.values(rank), 1 - rank, name)
        assert tensor.equal(first)
        collective.barrier(name)
        if self.device.type == "cpu":
            collective.allreduce(array := numpy.full(2, 1 + rank), name)
            assert array.tolist() == [3, 3]
        assert not dist.is_initialized()
        return dist.get_backend(collective.get_group_handle(name).process_group)

    def join_again(self, name):
        collective.destroy_collective_group(name)
        collective.init_collective_group(2, 1 - self.rank, BACKEND, name)
        collective.broadcast(tensor := self.values(self.rank), 0, name)
        assert tensor.equal(self.values(1))

    @ray.method(tensor_transport=BACKEND)
    def produce(self):
        return {"values": self.values(self.rank), "columns": torch.arange(6).to(self.device).view(2, 3).T}

    def consume(self, tensors):
        assert {each.device for each in tensors.values()} == {self.device}
        return [each.tolist() for each in tensors.values()]

    def is_told(self, name):
        with pytest.raises(dist.DistBackendError):
            collective.allreduce(self.values(self.rank), name)
        return True

    def die_at_next_send(self):
        collective.send = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def on_all(actors, method, *arguments):
    return ray.get([getattr(actor, method).remote(*arguments) for actor in actors], timeout=TIMEOUT.seconds)


def check_transport(actors):
    for rank, values in enumerate([[5, 1, 4], [2, 7, 3]]):
        passed = actors[1 - rank].consume.remote(actors[rank].produce.remote())
        assert ray.get(passed, timeout=PATIENCE) == [values, [[0, 3], [1, 4], [2, 5]]]


start()
with pytest.raises(SetupError, match="built with the SDK"):
    register("gloo")
actors = [Actor.remote(rank) for rank in range(2)]

collective.create_collective_group(actors, 2, [0, 1], BACKEND, "declared")
assert on_all(actors, "run_collectives", "declared") == [BACKEND] * 2
on_all(actors, "join_again", "declared")
groups.create_collective_group(actors, BACKEND, "direct")
check_transport(actors)

# Rank 0, which has the store, dies within a transfer. Its peer lives on, and joins a new actor.
ray.get(actors[0].die_at_next_send.remote())
with pytest.raises(dist.DistBackendError):
    ray.get(actors[1].consume.remote(actors[0].produce.remote()), timeout=PATIENCE)
assert ray.get(actors[1].is_told.remote("declared"), timeout=PATIENCE)
actors[0] = Actor.remote(0)
while groups.get_collective_groups(actors[1:]):  # until Ray has destroyed the group
    on_all(actors, "values", 0)
groups.create_collective_group(actors, BACKEND, "second")
check_transport(actors)

waiting = actors[0].is_told.remote("second")
ray.kill(actors[1])
assert ray.get(waiting, timeout=PATIENCE)
ray.shutdown()
