"""A message concerns two ranks: which Communicators a group makes, when, and on which ranks."""

import os
import socket
import time

import pytest
import torch
import torch.distributed as dist

from every_backend import ALL, GENERATED, on, run_on
from losing_ranks import NEVER, die, meet
from ranks import run_ranks
from toy_backends import TransferOnly, init, store, toy


def noting(**capabilities):
    made = []

    class Noted(TransferOnly):
        def __init__(self, group):
            super().__init__(group)
            made.append((group.channel, group.global_ranks))

    return made, [toy(Noted, **capabilities)]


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


def test_a_first_message_makes_a_communicator_on_its_two_ranks_and_on_no_other():
    made, plugins = noting()

    def main(rank, size):
        shared = own_tcp_store(rank)
        dist.init_process_group("toy", store=shared, rank=rank, world_size=size)
        first_message(rank, 2, 1), first_message(rank, 2, 1)
        shared.set("received", "") if rank == 1 else shared.wait(["received"])  # which holds its connection
        first_message(rank, 1, 2)
        dist.barrier()
        return made

    first, edge = ("collectives", (0, 1, 2)), ("p2p", (1, 2))
    assert run_ranks(main, 3, plugins=plugins) == [[first], [first, edge, edge], [first, edge, edge]]


@on(*ALL)
def test_a_pending_receive_holds_up_no_other_message(kind):
    def main(rank, device):
        def exchange(source, target, in_batch):
            received, sent = (torch.full([1 << 17], float(rank), device=device) for _ in range(2))
            ops = [dist.P2POp(dist.irecv, received, source), dist.P2POp(dist.isend, sent, target)]
            for work in (
                dist.batch_isend_irecv(ops) if in_batch else [op.op(op.tensor, op.peer) for op in ops]
            ):
                work.wait()
            assert received.cpu().unique().tolist() == [source]

        for in_batch in (False, rank == 1, True):
            exchange((rank - 1) % 3, (rank + 1) % 3, in_batch)
            rank and exchange(3 - rank, 3 - rank, in_batch)

    run_on(kind, main, 3)


@on(*GENERATED, "simccl")
@pytest.mark.parametrize("deed", ["died", "destroyed or aborted the group"])
def test_a_first_message_to_a_rank_that_is_gone_fails_without_a_timeout(kind, deed):
    def main(rank, device):
        meet("made", rank, range(3))
        if rank == 1:
            die() if deed == "died" else dist.destroy_process_group()
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match=f"rank 1 has ({deed}|closed its link)"):
                dist.recv(torch.ones(1, device=device), 1)
        meet("raised", rank, [0, 2])

    run_on(kind, main, 3, may_die=[1], **NEVER)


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


@pytest.mark.parametrize(
    "declared",
    [{}, {"independent_p2p": True}, {"any_source": True}, {"ordered_launches": True}],
    ids=lambda declared: next(iter(declared), "one rank asks"),
)
def test_one_for_all_ranks_is_made_at_the_start_where_it_serves(declared):
    made, plugins = noting(**declared)

    def main(rank, size):
        os.environ["ACCEL_PLUGINS_EAGER"] = str(int(rank == 1 and not declared))
        init("toy", rank, size)
        before = list(made)
        first_message(rank, 0, 1)
        dist.barrier()
        return before == made and made

    assert run_ranks(main, 3, plugins=plugins) == [[("collectives", (0, 1, 2)), ("p2p", (0, 1, 2))]] * 3


def test_a_store_that_is_written_in_python_serves_a_first_message():
    def main(rank, size):
        class Forwarding(dist.Store):
            def __init__(self):
                super().__init__()
                self.inner = store()

        for name in ("set", "get", "add", "check", "wait", "compare_set", "multi_get"):
            setattr(
                Forwarding, name, lambda self, *arguments, name=name: getattr(self.inner, name)(*arguments)
            )
        dist.init_process_group("toy", store=(_kept := Forwarding()), rank=rank, world_size=size)
        first_message(rank, 0, 1)
        dist.barrier()
        dist.destroy_process_group()

    run_ranks(main, 2, plugins=[toy()])


def test_a_peers_failure_to_connect_is_raised_by_the_first_message():
    class Refusing(TransferOnly):
        def __init__(self, group):
            if group.channel == "p2p" and group.rank == 1:
                raise OSError("out of queues")
            super().__init__(group)

    def main(rank, size):
        with pytest.raises(dist.DistBackendError, match="out of queues"):
            first_message(rank, 0, 1)
        meet("done", rank, range(2))

    run_ranks(main, 2, "toy", plugins=[toy(Refusing)], **NEVER)


def test_a_frozen_store_holds_up_no_groups_destroy():
    def main(rank, size):
        def freeze(*arguments):
            asked.append(arguments)
            time.sleep(600)

        groups, asked = [dist.new_group() for _ in range(5)], []
        first_message(rank, 0, 1, groups[0])
        meet("made", rank, range(size))
        for name in ("set", "get", "add", "check", "compare_set"):
            setattr(dist.Store, name, freeze)
        dist.destroy_process_group()
        return len(asked)

    assert max(run_ranks(main, 2, "toy", plugins=[toy()], timeout=60)) <= 1  # the heartbeat's


def test_a_process_makes_one_communicator_for_messages_at_a_time():
    inside, most = [], []

    class Counted(TransferOnly):
        def __init__(self, group):
            inside.append(self)
            most.append(len(inside))
            time.sleep(0.02)
            super().__init__(group)
            inside.remove(self)

    def main(rank, size):
        peers = [(rank + 1) % size, (rank - 1) % size]
        places = [(group, peer, torch.zeros(1)) for group in (None, dist.new_group()) for peer in peers]
        works = [dist.irecv(tensor, peer, group) for group, peer, tensor in places]
        works += [dist.isend(torch.ones(1) * rank, peer, group) for group, peer, _ in places]
        assert all(work.wait() for work in works)
        assert all(tensor.item() == peer for _, peer, tensor in places)
        return max(most), len(most)

    assert run_ranks(main, 3, "toy", plugins=[toy(Counted)]) == [(1, 10)] * 3
