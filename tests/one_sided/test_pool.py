"""What the suite's level one-sided can't see from outside: files, pages, and ranks that are stopped."""

import contextlib
import gc
import itertools
import os
import random
import shutil
import signal
import stat
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from accel_plugins import Message, PluginError, SetupError
from accel_shm import Shm, peer_memory, segment
from accel_shm.communicator import ShmCommunicator
from bare_communicators import connect, finish, meet
from every_backend import run_on
from ranks import COMPILED, IN_PYTHON, run_ranks
from resources import resources
from sim_ranks import run_on_sim
from timing import soon
from toy_backends import TransferOnly, init, store, toy

MIB, CPU = 1 << 20, torch.device("cpu")


def files():
    """Return the status of each unnamed file in /dev/shm that this process has open."""
    found = {}
    for entry in list(os.scandir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry.path).startswith("/dev/shm/#"):
                found[entry.path] = os.stat(entry.path)
    return found


def mapped_inodes():
    with open("/proc/self/maps") as lines:
        return {int(line.split()[4]) for line in lines if "/dev/shm/#" in line}


def connect_with_ones(rank, size, count):
    """The ranks learn that there is shared memory when they compare a call, as the engine has them do."""
    communicator = connect(ShmCommunicator, rank, size)
    memory, _ = communicator.share_memory(CPU, 4 * count, None)
    communicator.all_gather_bytes(bytes(16))
    return communicator, memory.view(torch.float32).fill_(1)


@pytest.fixture
def small_folder(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small tmpfs needs root")
    yield str(tmp_path)
    subprocess.run(["umount", tmp_path], check=True)


@pytest.mark.parametrize("env", [COMPILED, pytest.param(IN_PYTHON, marks=pytest.mark.slow)], ids=str)
def test_each_large_call_maps_the_peers_tensor_with_no_permission_to_read_it(env):
    def main(rank, size):
        peer_memory.read_word = lambda *_: None  # a stand-in for Yama
        init("shm", rank, size)
        calls = {
            "all_reduce": lambda x, y: dist.all_reduce(x),
            "all_gather": lambda x, y: dist.all_gather_into_tensor(x, x.chunk(2)[rank]),
            "all_gather from an ordinary input": lambda x, y: dist.all_gather_into_tensor(
                x, y[: len(y) // 2]
            ),
            "reduce_scatter": lambda x, y: dist.reduce_scatter_tensor(y[: len(y) // 2], x),
            "all_to_all": lambda x, y: dist.all_to_all_single(y, x),
            "send": lambda x, y: [each.wait() for each in (dist.isend(x, 1 - rank), dist.irecv(y, 1 - rank))],
        }
        kept = []
        for name, call in calls.items():
            kept.append(accel_plugins.empty(MIB).fill_(1))
            before = mapped_inodes()
            call(kept[-1], torch.ones(MIB))
            assert len(mapped_inodes() - before) == 1, name

    run_ranks(main, 2, env=env)


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_kernel_gives_the_same_bits_as_on_ordinary_tensors(size):
    def main(rank, size):
        values = torch.randn(70_001, generator=torch.Generator().manual_seed(rank)) * 50
        for support in Shm.capabilities.supports("all_reduce"):
            for dtype, op in itertools.product(support.dtypes, support.reduce_ops):
                ordinary = values.to(getattr(torch, dtype), copy=True)
                pooled = accel_plugins.empty(ordinary.shape, dtype=ordinary.dtype).copy_(ordinary)
                for each in (ordinary, pooled):
                    dist.all_reduce(each, getattr(dist.ReduceOp, op.upper()))
                assert torch.equal(pooled.view(torch.uint8), ordinary.view(torch.uint8)), (dtype, op)

    run_ranks(main, size, "shm")


def test_it_is_a_tensor_like_torch_emptys():
    def main(rank, size):
        tensor = accel_plugins.empty((3, 4), dtype=torch.int16)
        assert (tensor.shape, tensor.dtype, tensor._base) == ((3, 4), torch.int16, None)
        assert tensor.untyped_storage().nbytes() == 24  # so torch.save holds no neighbour
        assert accel_plugins.empty(2, 0).shape == (2, 0) and accel_plugins.empty(()).dtype == torch.float32
        with torch.inference_mode():
            accel_plugins.empty(MIB).zero_()
        accel_plugins.empty(MIB).zero_().requires_grad_().sum().backward()
        with pytest.raises(RuntimeError, match="negative"):
            accel_plugins.empty(-1)
        dist.destroy_process_group()
        with pytest.raises(SetupError, match="init_process_group"):
            accel_plugins.empty(1)

    run_ranks(main, 1, "shm")


@pytest.mark.parametrize("backend", ["relay", "gloo"])
def test_without_the_method_it_is_an_ordinary_tensor(backend):
    def main(rank, size):
        assert not dist.group.WORLD._get_backend(CPU).supports_tensor_alloc(CPU)
        assert accel_plugins.empty(2, 3).untyped_storage().resizable() and not files()

    run_ranks(main, 1, backend)


@pytest.mark.slow
def test_memory_levels_off_whatever_the_sizes_and_all_goes_with_the_group():
    def main(rank, size):
        before, group, held = resources(), dist.new_group(), []
        generator, kept = random.Random(0), [None] * 8
        for step in range(600):
            kept[(step * (rank + 2)) % 7] = tensor = accel_plugins.empty(
                generator.randrange(1, MIB // 4), group=group
            )
            dist.all_reduce(tensor.zero_(), group=group)
            held.append(sum(each.st_size for each in files().values()))
        assert max(held) < 24 * MIB
        many = [accel_plugins.empty(80_000, group=group) for _ in range(400)]
        assert len(files()) < 60
        dist.destroy_process_group(group)
        del many, kept, tensor, group
        gc.collect()
        assert not [each for each in resources() - before if "/dev/shm" in str(each)]

    run_ranks(main, 2, "shm")


@pytest.mark.slow
def test_fsdp2_takes_its_buffers_from_the_pool_and_levels_off():
    def main(rank, size):
        from torch.distributed.fsdp import fully_shard

        model, before, seen = (
            torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))),
            mapped_inodes(),
            [],
        )
        for module in (*model, model):
            fully_shard(module).set_allocate_memory_from_process_group_for_comm(True)
        for _ in range(12):
            model(torch.ones(2, 512)).sum().backward()
            seen.append(mapped_inodes() - before)
        own = {each.st_ino for each in files().values()}
        assert seen[-1] & own and seen[-1] - own and seen[-1] == seen[5]

    run_ranks(main, 2, "shm")


def test_a_full_dev_shm_is_an_error_at_the_allocation_and_freed_pages_come_back(small_folder):
    def main(rank, size):
        segment.FOLDER = small_folder
        init("shm", rank, size)
        other = dist.new_group()
        dist.all_reduce(tensor := accel_plugins.empty(5 * MIB // 4, group=other).fill_(1), group=other)
        dist.barrier()
        if rank == 0:
            with pytest.raises(torch.OutOfMemoryError, match=r"No space left.*--shm-size"):
                accel_plugins.empty(2 * MIB)
            del tensor  # another group's pool has it now, and the peer has it mapped
            accel_plugins.empty(2 * MIB).fill_(1)
        dist.all_reduce(tensor := accel_plugins.empty(MIB // 8).fill_(1))
        assert tensor.eq(2).all()

    run_ranks(main, 2)


def test_the_memory_has_no_name_and_another_user_cannot_map_it():
    def main(rank, size):
        memory, handle = ShmCommunicator.share_memory(CPU, MIB, None)
        ((path, status),) = files().items()
        assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
        assert not os.get_inheritable(int(os.path.basename(path)))
        if os.getuid() == 0 and not (child := os.fork()):
            os.setuid(65534)
            with contextlib.suppress(PermissionError):
                ShmCommunicator.share_memory(CPU, MIB, handle)
                os._exit(1)
            os._exit(0)
        assert os.getuid() or os.waitpid(child, 0)[1] == 0
        del memory
        kept = ShmCommunicator.share_memory(CPU, MIB, None)  # it has the same descriptor
        with pytest.raises(OSError, match="doesn't share that memory"):
            ShmCommunicator.share_memory(CPU, MIB, handle)
        return len(kept)

    run_ranks(main, 1)


def test_a_forked_child_neither_frees_nor_takes_its_parents_memory():
    def main(rank, size):
        tensor = accel_plugins.empty(MIB).fill_(7)
        if not (child := os.fork()):
            with pytest.raises(dist.DistBackendError, match="forked"):
                accel_plugins.empty(1)
            del tensor
            dist.group.WORLD._get_backend(CPU).target._close_peers()
            os._exit(len(files()) > 2)
        assert os.waitpid(child, 0)[1] == 0 and tensor.eq(7).all()

    run_ranks(main, 1, "shm")


@pytest.mark.parametrize("call", ["broadcast", "message"])
def test_what_was_read_from_a_rank_that_has_given_up_is_never_taken(call):
    def main(rank, size):
        communicator, tensor = connect_with_ones(rank, size, MIB)
        messages = [Message(tensor, 1 - rank)]
        meet("connected", rank, range(size))
        if rank == 1:
            store().wait(["spoilt"])
        soon(0.3, communicator.abort)
        with pytest.raises(ConnectionAbortedError):
            if call == "broadcast":
                communicator.broadcast(tensor, 0)
            finish(communicator.transfer(*([], messages) if rank else (messages, [])))
        if rank == 0:
            tensor.fill_(-1)
            store().set("spoilt", "")
        meet("ended", rank, range(size))

    run_ranks(main, 2)


def test_a_peer_that_was_stopped_while_writing_changes_nothing_after_the_abort():
    def stop_in_a_piece(communicator, pid):
        calls = communicator.compiled_calls()
        while True:
            time.sleep(0.003)
            os.kill(pid, signal.SIGSTOP)
            while Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "T":
                time.sleep(0.001)
            if calls._library.is_writing(calls.address, 1):
                return communicator.abort()
            os.kill(pid, signal.SIGCONT)

    def main(rank, size):
        communicator, tensor = connect_with_ones(rank, size, 4 * MIB)
        peer = communicator._segment.pids[1]
        if rank == 0:
            (stopper := threading.Thread(target=stop_in_a_piece, args=(communicator, peer))).start()
        else:
            threading.Thread(target=lambda: (store().wait(["resumed"]), communicator.abort())).start()
        with pytest.raises(ConnectionAbortedError):
            while True:
                communicator.all_reduce(tensor, "max")
        if rank == 0:
            stopper.join()
            assert tensor.eq(1).all()
            tensor.fill_(-1)
            os.kill(peer, signal.SIGCONT)
            time.sleep(0.1)
            store().set("resumed", "")
        meet("ended", rank, range(size))
        assert rank or tensor.eq(-1).all()

    run_ranks(main, 2)


def test_the_declaration_and_the_methods_result_are_checked():
    class NeedsSelf(TransferOnly):
        def share_memory(self, device, nbytes, handle): ...

    class Short(TransferOnly):
        @staticmethod
        def share_memory(device, nbytes, handle):
            return torch.empty(nbytes - 1, dtype=torch.uint8), b""

    def main(rank, size):
        for name, communicator, problem in (
            ("a", TransferOnly, "is missing"),
            ("b", NeedsSelf, "staticmethod"),
        ):
            with pytest.raises(PluginError, match=f"share_memory.*{problem}"):
                accel_plugins.register(toy(communicator, name, shares_memory=True))
                accel_plugins.create_group(name, store=dist.HashStore(), rank=0, size=1)
        with pytest.raises(TypeError, match=r"Short\.share_memory must return"):
            accel_plugins.empty(1)

    run_ranks(main, 1, "toy", plugins=[toy(Short, shares_memory=True)])


@pytest.mark.slow
def test_islands_have_a_pool():
    def main(rank, device):
        dist.all_reduce(tensor := accel_plugins.empty(MIB).fill_(rank))
        assert tensor.eq(3).all()

    run_on("islands", main, 3)


def test_a_graph_gets_an_ordinary_tensor_since_the_pool_would_reuse_its_memory():
    def main(rank, size):
        with torch.sim.graph():
            captured = accel_plugins.empty(4).fill_(7)
        assert captured.untyped_storage().resizable()
        assert not accel_plugins.empty(4).untyped_storage().resizable()

    run_on_sim(main, 1, "simccl")
