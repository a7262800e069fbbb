"""``relay`` posts some receives before it knows what is sent, and has threads wait in gloo."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from ranks import run_ranks
from toy_backends import store

SMALL, LARGE = 8, 5000


def full(length, value):
    return torch.full((length,), float(value))


def make_known(rank, lengths, group=None):
    """Send one message of each length, so that a later receive for its like is posted at once."""
    for length in lengths:
        dist.send(full(length, 0), 1, group) if rank == 0 else dist.recv(full(length, 0), 0, group)


@pytest.mark.parametrize("seed", range(3))
def test_messages_of_few_kinds_match_in_order_whichever_end_is_first(seed):
    def main(rank, size):
        shared, own = random.Random(seed), random.Random(seed * 2 + rank)
        for _ in range(25):
            kinds = [
                (shared.randrange(3), shared.choice([SMALL, LARGE, LARGE, LARGE + 1])) for _ in range(12)
            ]
            sources = [shared.choice([0, 0, 0, None]) for _ in kinds]
            # Each end starts its tags in an order of its own.
            tags = own.sample(range(3), 3)
            numbers = sorted(range(len(kinds)), key=lambda number: tags.index(kinds[number][0]))
            tensors, works = [full(length, -1 if rank else at) for at, (_, length) in enumerate(kinds)], []
            for number in numbers:
                time.sleep(own.choice([0, 0, 0.001]))
                start, peer = (dist.irecv, sources[number]) if rank else (dist.isend, 1)
                works.append(start(tensors[number], peer, tag=kinds[number][0]))
            for work in works:
                work.wait()
            assert [tensor.unique().tolist() for tensor in tensors] == [[at] for at in range(len(kinds))]

    run_ranks(main, 2, "relay", group_timeout=20)


def test_a_receive_from_any_source_keeps_its_turn():
    def main(rank, size):
        make_known(rank, [LARGE])
        tensors = [full(LARGE, -1 if rank else value) for value in range(2)]
        works = [dist.irecv(tensors[0]), dist.irecv(tensors[1], 0)] if rank else []
        dist.barrier()
        for work in works or [dist.isend(tensor, 1) for tensor in tensors]:
            work.wait()
        return [tensor.unique().item() for tensor in tensors]

    assert run_ranks(main, 2, "relay") == [[0, 1]] * 2


def test_no_receive_succeeds_with_the_payload_of_one_that_mismatched():
    def main(rank, size):
        make_known(rank, [LARGE, LARGE + 1], group := dist.new_group())
        works = [dist.irecv(full(length, 0), 0, group) for length in (LARGE, LARGE + 1) if rank]
        dist.barrier()
        if rank == 0:
            batch = [dist.P2POp(dist.isend, full(LARGE + 1, value), 1, group) for value in (1, 2)]
            with pytest.raises(dist.DistBackendError):
                for work in dist.batch_isend_irecv(batch):
                    work.wait()
        for work in reversed(works):
            with pytest.raises(dist.DistBackendError, match=rf"sent float32\[{LARGE + 1}\], but the receive"):
                work.wait()
        dist.barrier()

    run_ranks(main, 2, "relay", group_timeout=20)


def test_more_kinds_of_message_than_are_remembered():
    def main(rank, size):
        for _ in range(2):
            tensors = [full(1025, -1 if rank else tag) for tag in range(1100)]
            start, tags = (dist.irecv, reversed(range(1100))) if rank else (dist.isend, range(1100))
            for work in [start(tensors[tag], 1 - rank, tag=tag) for tag in tags]:
                work.wait()
            assert [tensor[-1].item() for tensor in tensors] == list(range(1100))

    run_ranks(main, 2, "relay")


@pytest.mark.skipif(os.sched_getscheduler(0) != os.SCHED_OTHER, reason="the user's own policy is kept")
def test_only_gloos_thread_gets_another_scheduling_policy():
    def main(rank, size):
        dist.barrier()
        changed = set()
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(OSError):  # it has ended since
                changed |= {thread} if os.sched_getscheduler(thread) != os.SCHED_OTHER else set()
        assert len(changed) == 1 and changed.isdisjoint(each.native_id for each in threading.enumerate())

    run_ranks(main, 2, "relay")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("call", ["send", "broadcast"])
def test_a_peer_that_dies_half_way_through_a_message_leaves_no_thread_and_no_tensor(call, victim):
    def main(rank, size):
        tensor = full(16 << 20, 1 - rank)
        storage = weakref.ref(tensor.untyped_storage())
        store().set(f"pid{rank}", str(os.getpid()))
        pid = int(store().get(f"pid{victim}"))
        with contextlib.suppress(dist.DistBackendError):  # under load it may get through
            if call == "broadcast":
                work = dist.broadcast(tensor, 0, async_op=True)
            else:
                work = (dist.irecv if rank else dist.isend)(tensor, 1 - rank)
            if rank == 1:
                while not tensor[0]:
                    pass
                os.kill(pid, signal.SIGKILL)
            work.wait()
        time.sleep(60 * (rank == victim))
        dist.destroy_process_group()
        tensor = work = None
        gc.collect()
        assert [thread for thread in threading.enumerate() if thread.name == "relay"] == []
        return storage() is None

    assert run_ranks(main, 2, "relay", may_die=[victim])[1 - victim]


def test_a_sender_may_exit_while_its_receiver_has_yet_to_read():
    def main(rank, size):
        length = 3 << 17
        make_known(rank, [length] * 8)
        tensors = [full(length, 1 - rank) for _ in range(2)]
        works = [dist.irecv(tensor, 0) for tensor in tensors if rank]
        store().set(f"pid{rank}", str(os.getpid()))
        dist.barrier()
        if rank == 0:
            os.kill(pid := int(store().get("pid1")), signal.SIGSTOP)
            subprocess.Popen(["sh", "-c", f"sleep 0.4; kill -CONT {pid}"])
            for tensor in tensors:
                dist.send(tensor, 1)
            os._exit(0)
        for work in works:
            work.wait()
        assert all(tensor.all() for tensor in tensors)

    run_ranks(main, 2, "relay")
