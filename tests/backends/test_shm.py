import contextlib
import os
import shutil
import socket
import stat
import subprocess

import pytest
import torch
import torch.distributed as dist

from accel_plugins import SetupError
from ranks import COMPILED, IN_PYTHON, run_ranks
from toy_backends import init, store


def segments():
    """Return the status of each shared-memory file that this process has open."""
    found = []
    for path in [entry.path for entry in os.scandir("/proc/self/fd")]:
        with contextlib.suppress(FileNotFoundError):  # another thread has closed it since
            if os.readlink(path).startswith("/dev/shm/#"):
                found.append(os.stat(path))
    return {status.st_ino: status for status in found}


def test_eight_ranks_and_several_groups_fit_in_dockers_64_mib_whatever_they_send():
    def main(rank, size):
        meshes = [[range(8)], [range(8)], [range(4), range(4, 8)], [range(r, 8, 4) for r in range(4)]]
        groups = [dist.new_subgroups_by_enumeration([list(r) for r in mesh])[0] for mesh in meshes]
        for group in groups:
            dist.all_reduce(value := torch.ones(1 << 21), group=group)
            assert value[-1] == group.size()
            following, previous = ((group.rank() + step) % group.size() for step in (1, -1))
            send = dist.isend(value, group=group, group_dst=following)
            dist.recv(received := torch.empty_like(value), group=group, group_src=previous)
            send.wait()
            assert torch.equal(received, value)
        for status in segments().values():
            assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
        return {inode: status.st_size for inode, status in segments().items()}

    sizes = {inode: size for each in run_ranks(main, 8, "shm") for inode, size in each.items()}
    assert len(sizes) == 2 * (8 + 1)
    assert sum(sizes.values()) < 48 << 20


def test_a_large_message_that_nobody_receives_yet_does_not_hold_up_the_others():
    def main(rank, size):
        def message(sender, tag):
            return torch.arange(100_003 + tag) * size + sender

        late, others = (rank + 1) % size, [(rank + step) % size for step in range(2, size)]
        for _ in range(2):
            sends = [dist.isend(message(rank, 2), late, tag=2)]
            sends += [dist.isend(message(rank, tag), peer, tag=tag) for peer in others for tag in (0, 1)]
            arrivals = [((rank - step) % size, tag) for step in range(2, size) for tag in (1, 0)]
            for sender, tag in [*arrivals, ((rank - 1) % size, 2)]:
                dist.recv(received := torch.empty_like(message(sender, tag)), sender, tag=tag)
                assert torch.equal(received, message(sender, tag))
            for send in sends:
                send.wait()

    run_ranks(main, 6, "shm")


@pytest.mark.parametrize("env", [COMPILED, IN_PYTHON], ids=["compiled", "python"])
@pytest.mark.parametrize(("size", "nbytes"), [(2, 512 << 10), (3, 256 << 10), (4, 174_720), (5, 256 << 10)])
def test_a_send_that_fills_its_buffers_ends_without_its_receiver_whatever_went_before(size, nbytes, env):
    def main(rank, size):
        for step in range(6):
            small, large = (torch.full([each], step, dtype=torch.uint8) for each in (12_000, nbytes))
            messages = [(small, size - 1)] * (size > 2) + [(large, 1)]
            for tensor, peer in messages if rank == 0 else ():
                dist.send(tensor, peer)
            dist.barrier()
            for tensor, peer in messages:
                if rank == peer:
                    dist.recv(received := torch.empty_like(tensor), 0)
                    assert torch.equal(received, tensor)
            dist.barrier()

    run_ranks(main, size, "shm", env=env, group_timeout=20)


def test_too_little_room_is_an_error_on_every_rank(tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("mounting a small tmpfs needs root")

    def main(rank, size):
        from accel_shm import segment

        segment.FOLDER = str(tmp_path)
        with pytest.raises(SetupError, match=r"No space left.*--shm-size"):
            init("shm", rank, size)

    try:
        run_ranks(main, 2)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_an_island_that_spans_two_hosts_is_refused():
    def main(rank, size):
        socket.gethostname = lambda: f"node{rank // 2}"  # a stand-in for a second host
        with pytest.raises(SetupError, match=r"node0 and node1.*ACCEL_PLUGINS_ISLAND"):
            init("shm", rank, size)

    run_ranks(main, 3, env={"ACCEL_PLUGINS_ISLAND": "all"})


def test_reductions_are_right_when_torch_has_several_threads():
    def main(rank, size):
        torch.set_num_threads(2)
        dist.all_reduce(values := torch.arange(100_003) * (rank + 1))
        assert torch.equal(values, torch.arange(100_003) * 3)
        dist.all_reduce(narrow := torch.ones(200_003, dtype=torch.bfloat16) * rank, dist.ReduceOp.AVG)
        assert narrow.unique().tolist() == [0.5]

    run_ranks(main, 2, "shm")


@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_a_rank_that_leaves_in_good_order_fails_only_those_that_wait_for_it(backend):
    def main(rank, size):
        if rank == 0:
            dist.send(torch.tensor([7]), 1)
            dist.destroy_process_group()
            return store().set("left", "")
        store().wait(["left"])
        value = torch.tensor([0])
        dist.recv(value, rank - 1)
        if rank == 1:
            dist.send(value, 2)
        assert value.item() == 7
        store().set(f"done{rank}", ""), store().wait(["done1", "done2"])
        with pytest.raises(dist.DistBackendError, match=r"rank \d has"):
            dist.recv(value, 0) if rank == 1 else dist.barrier()
        return None

    run_ranks(main, 3, backend)


def test_ranks_that_start_on_one_core_keep_their_affinity():
    def main(rank, size):
        allowed, total = os.sched_getaffinity(0), torch.ones(1)
        for _ in range(20):
            os.sched_setaffinity(0, [min(allowed)])
            dist.barrier()
            assert os.sched_getaffinity(0) == {min(allowed)}
            os.sched_setaffinity(0, allowed)
            for _ in range(50):
                dist.all_reduce(total, dist.ReduceOp.MAX)
            assert os.sched_getaffinity(0) == allowed

    run_ranks(main, 2, "shm")
