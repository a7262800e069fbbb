"""``shm`` reads large tensors straight from its peers, or else uses its buffers."""

import ctypes
import mmap
import os
import resource

import pytest
import torch
import torch.distributed as dist

from accel_plugins import Message
from accel_shm import peer_memory
from accel_shm.communicator import ShmCommunicator
from bare_communicators import connect, finish, meet
from ranks import run_ranks
from timing import soon
from toy_backends import init, store

COUNT = 270_001
_SYS_MEMFD_SECRET = 447


def can_read_peers():
    def main(rank, size):
        word = ctypes.c_int64(7)
        store().set(f"word{rank}", f"{os.getpid()} {ctypes.addressof(word)}")
        pid, address = map(int, store().get(f"word{1 - rank}").split())
        found = peer_memory.read_word(pid, address)
        meet("read", rank, range(size))
        return found == 7

    return all(run_ranks(main, 2))


@pytest.fixture(scope="module")
def permission():
    if not can_read_peers():
        pytest.skip("this system forbids process_vm_readv between ranks")


def secret_file():
    """Its pages are out of the kernel's reach, as some of a device driver's are."""
    return ctypes.CDLL(None).syscall(_SYS_MEMFD_SECRET, 0)


def values(rank, count, dtype=torch.float32):
    return torch.rand(count, generator=torch.Generator().manual_seed(rank)).to(dtype)


def exchange(rank, size, sent, received):
    works = [dist.isend(sent, (rank + 1) % size), dist.irecv(received, (rank - 1) % size)]
    for work in works:
        work.wait()


def every_large_call(rank, size):
    """Check each call's exact bits, and yield after it."""
    for dtype in (torch.float32, torch.bfloat16):
        inputs = [values(each, size * COUNT, dtype) for each in range(size)]
        mine, rows = inputs[rank], [each.view(size, COUNT)[rank] for each in inputs]
        total = sum(each.float() for each in inputs).to(dtype)
        dist.all_reduce(result := mine[1:].clone())
        yield torch.equal(result, total[1:])
        dist.reduce(result := mine.clone(), 1)
        yield torch.equal(result, total if rank == 1 else mine)
        dist.reduce_scatter_tensor(result := torch.empty(COUNT, dtype=dtype), mine)
        yield torch.equal(result, total.view(size, COUNT)[rank])
    dist.broadcast(result := mine.clone(), 1)
    yield torch.equal(result, inputs[1])
    dist.all_gather_into_tensor(result := mine.new_empty(size * len(mine)), mine)
    yield torch.equal(result, torch.cat(inputs))
    dist.all_to_all_single(result := torch.empty_like(mine), mine)
    yield torch.equal(result, torch.cat(rows))
    dist.scatter(result := torch.empty_like(mine), inputs if rank == 1 else None, 1)
    yield torch.equal(result, mine)
    dist.gather(mine, results := [torch.empty_like(mine) for _ in inputs] if rank == 1 else None, 1)
    yield rank != 1 or torch.equal(torch.cat(results), torch.cat(inputs))
    exchange(rank, size, values(rank, 1_100_001), result := torch.empty(1_100_001))
    yield torch.equal(result, values((rank - 1) % size, 1_100_001))


@pytest.mark.parametrize(
    "size, settings", [(2, "11"), (2, "00"), (3, "111"), (3, "101"), (2, "--"), (5, "-----")]
)
def test_both_ways_give_the_same_bits(size, settings):
    """Each rank has its own setting. With none, the first calls try both ways in turn."""

    def main(rank, size):
        os.environ["ACCEL_PLUGINS_SHM_ONE_COPY"] = settings[rank].strip("-")
        init("shm", rank, size)
        for _ in range(4 if settings == "--" else 1):
            assert list(every_large_call(rank, size)) == [True] * 12

    run_ranks(main, size)


def test_a_rank_that_may_not_read_its_peers_gets_those_bits_too():
    def main(rank, size):
        if rank == 1:
            peer_memory.read_word = lambda *_: None  # a stand-in for a seccomp filter
        init("shm", rank, size)
        return list(every_large_call(rank, size))

    assert run_ranks(main, 3, env={"ACCEL_PLUGINS_SHM_ONE_COPY": "1"}) == [[True] * 12] * 3


def test_a_tensor_that_the_kernel_cannot_lend_goes_through_the_buffers(permission):
    if (secret := secret_file()) < 0:
        pytest.skip("this kernel has no memfd_secret")
    os.close(secret)
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[0] < 8 * COUNT:
        pytest.skip("secret memory counts as locked, and the limit on that is too low")

    def main(rank, size):
        tensor = torch.ones(COUNT)
        if rank == 0:
            os.ftruncate(secret := secret_file(), tensor.nbytes)
            tensor = torch.frombuffer(mmap.mmap(secret, tensor.nbytes), dtype=torch.float32).fill_(1)
        dist.all_reduce(tensor)
        exchange(rank, size, tensor, received := torch.empty(len(tensor)))
        assert received.unique().tolist() == [2]

    run_ranks(main, 2, "shm", env={"ACCEL_PLUGINS_SHM_ONE_COPY": "1"})


@pytest.mark.parametrize("call", ["broadcast", "message"])
def test_what_was_read_from_a_rank_that_has_given_up_is_never_taken(permission, call):
    def main(rank, size):
        def start():
            if call == "broadcast":
                return communicator.broadcast(tensor, 0)
            messages = [Message(tensor, 1 - rank)]
            return finish(communicator.transfer(*([], messages) if rank else (messages, [])))

        communicator, tensor = connect(ShmCommunicator, rank, size), torch.ones(COUNT)
        meet("connected", rank, range(size))
        if rank == 1:
            store().wait(["spoilt"])
        soon(1, communicator.abort)
        with pytest.raises(ConnectionAbortedError):
            start()
        if rank == 0:
            tensor.fill_(-1)
            store().set("spoilt", "")
        meet("ended", rank, range(size))
        assert tensor[-1] == -1

    run_ranks(main, 2, env={"ACCEL_PLUGINS_SHM_ONE_COPY": "1"})
