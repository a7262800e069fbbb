"""A group makes its second Communicator when a rank first needs it."""

import os
import socket

import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks
from toy_backends import TransferOnly, init, store, toy


def noting():
    made = []

    class Noted(TransferOnly):
        def __init__(self, group):
            super().__init__(group)
            made.append((group.channel, group.global_ranks))

    return made, [toy(Noted)]


def first_message(rank, source, target, group=None):
    if rank == source:
        dist.send(torch.full([1], 7.0), target, group)
    elif rank == target:
        assert dist.recv(received := torch.zeros(1), source, group) == source and received.item() == 7


def own_tcp_store(rank):
    if rank == 0:
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        store().set("port", str(server.port))
        return server
    return dist.TCPStore("127.0.0.1", int(store().get("port")))


def test_collectives_need_one_and_a_first_message_needs_nothing_of_a_third_ranks_program():
    made, plugins = noting()

    def main(rank, size):
        shared = own_tcp_store(rank)
        dist.init_process_group("toy", store=shared, rank=rank, world_size=size)
        dist.barrier()
        before = list(made)
        dist.barrier()
        first_message(rank, 0, 1)
        shared.set("received", "") if rank == 1 else shared.wait(["received"])  # which holds its connection
        first_message(rank, 2, 0)
        dist.barrier()
        return before, made

    first, second = ("collectives", (0, 1, 2)), ("p2p", (0, 1, 2))
    assert run_ranks(main, 3, plugins=plugins) == [([first], [first, second])] * 3


def test_the_ranks_that_stay_connect_without_one_that_has_left():
    made, plugins = noting()

    def main(rank, size):
        if rank == 1:
            dist.destroy_process_group()
            store().set("left", "")
            return len(made)
        store().wait(["left"])
        first_message(rank, 2, 0)
        dist.send(torch.ones(1), 2) if rank == 0 else dist.recv(torch.ones(1), 0)
        if rank == 2:
            with pytest.raises(dist.DistBackendError, match="rank 1 has destroyed the group"):
                dist.recv(torch.ones(1), 1)
        return made[1]

    assert run_ranks(main, 3, "toy", plugins=plugins) == [("p2p", (0, 2)), 1, ("p2p", (0, 2))]


@pytest.mark.parametrize("world", ["shm", "gloo"])
def test_a_first_message_works_after_the_stores_host_has_left(world, capfd):
    def main(rank, size):
        shared = own_tcp_store(rank)
        port = shared.port
        dist.init_process_group(world, store=shared, rank=rank, world_size=size)
        del shared
        group = dist.new_group([1, 2], backend="shm") if world == "gloo" else None
        dist.barrier()
        if rank == 0:
            return dist.destroy_process_group()
        with pytest.raises(ConnectionError):
            while True:
                with socket.create_connection(("127.0.0.1", port)) as connection:
                    connection.recv(1)
        return first_message(rank, 1, 2, group)

    run_ranks(main, 3)
    assert "c10d" not in capfd.readouterr().err


@pytest.mark.parametrize("because", ["one rank asks", "the store is written in Python"])
def test_both_are_made_at_the_start_if(because):
    made, plugins = noting()

    def main(rank, size):
        class Forwarding(dist.Store):
            def __init__(self):
                super().__init__()
                self.inner = store()

        for name in ("set", "get", "add", "check", "wait", "compare_set", "multi_get"):
            setattr(
                Forwarding, name, lambda self, *arguments, name=name: getattr(self.inner, name)(*arguments)
            )
        if because == "one rank asks":
            os.environ["ACCEL_PLUGINS_EAGER"] = str(rank)
            init("toy", rank, size)
        else:
            dist.init_process_group("toy", store=(_kept := Forwarding()), rank=rank, world_size=size)
        channels = [channel for channel, _ in made]
        first_message(rank, 0, 1)
        dist.barrier()
        dist.destroy_process_group()
        return channels

    assert run_ranks(main, 2, plugins=plugins) == [["collectives", "p2p"]] * 2


def test_a_third_ranks_failure_to_connect_is_raised_by_the_first_message():
    class Refusing(TransferOnly):
        def __init__(self, group):
            if group.channel == "p2p" and group.rank == 2:
                raise OSError("out of queues")
            super().__init__(group)

    def main(rank, size):
        if rank < 2:
            with pytest.raises(dist.DistBackendError, match="rank 2: out of queues"):
                first_message(rank, 0, 1)
        store().set(f"done{rank}", ""), store().wait(["done0", "done1"])

    run_ranks(main, 3, "toy", plugins=[toy(Refusing)])
