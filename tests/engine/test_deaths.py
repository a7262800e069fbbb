"""Nothing hides a death. benchmarks/deaths.py times it; here the timeout is too long to end a test."""

import ctypes
import os
import pickle
import signal
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist

from losing_ranks import meet
from ranks import run_ranks
from toy_backends import TransferOnly, store, toy

NEVER = {"group_timeout": 3600, "timeout": 60, "may_die": [1]}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def expect_death():
    with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
        dist.barrier()


def fork_and_sleep(fork):
    if not (child := fork()):
        time.sleep(100), os._exit(0)
    return child


CHILDREN = {
    "a program": lambda: subprocess.Popen(["sleep", "100"], close_fds=False).pid,
    "a fork": lambda: fork_and_sleep(os.fork),
    "a fork in C": lambda: fork_and_sleep(ctypes.PyDLL(None).fork),
}


@pytest.mark.parametrize(
    ("backend", "child"),
    [(b, c) for b in ("shm", "relay") for c in CHILDREN if (b, c) != ("relay", "a fork in C")],
)
def test_a_child_process_hides_no_death(backend, child):
    def main(rank, size):
        meet("made", rank, range(size))
        if rank == 1:
            store().set("child", str(CHILDREN[child]()))
            die()
        pid = int(store().get("child"))
        try:
            expect_death()
        finally:
            os.kill(pid, signal.SIGKILL)

    run_ranks(main, 2, backend, **NEVER)


@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_another_backends_blocking_check_hides_no_death(backend):
    class Jammed(TransferOnly):
        def check(self):
            self.is_jammed.set()
            time.sleep(600)

    def main(rank, size):
        Jammed.is_jammed = threading.Event()
        dist.new_group(backend="toy")
        Jammed.is_jammed.wait()
        dist.barrier()
        meet("passed", rank, range(size))
        die() if rank else time.sleep(0.1)
        while not dist.group.WORLD._get_backend(torch.device("cpu")).get_error().value:
            time.sleep(0.01)  # only `check` can find it, since no call is running
        expect_death()

    run_ranks(main, 2, backend, plugins=[toy(Jammed)], **NEVER)


def test_no_error_waits_for_a_large_dump_and_the_exit_finishes_it(tmp_path):
    def main(rank, size):
        from accel_plugins.engine.supervision import dump

        dump._PROMPT_RECORDS, dump._QUIET_SECONDS, dump._LATEST_SECONDS = 0, 3600, 3600
        dump._PATIENCE_SECONDS = 3600
        die() if rank else expect_death()
        assert not (tmp_path / "rank_0").exists()

    run_ranks(main, 2, "shm", env={"TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "rank_")}, **NEVER)
    assert pickle.loads((tmp_path / "rank_0").read_bytes())["pg_config"]


def test_many_groups_share_their_dumps(tmp_path):
    def main(rank, size):
        groups = [dist.new_group() for _ in range(20)]
        for group in groups:
            dist.barrier(group)
        meet("passed", rank, range(size))
        if rank == 1:
            die()
        dumps, dump = [], pickle.dump
        pickle.dump = lambda *arguments: (dumps.append(1), time.sleep(0.5), dump(*arguments))
        for group in groups:
            with pytest.raises(dist.DistBackendError, match="Recent operations are in"):
                dist.barrier(group)
        return len(dumps)

    env = {"TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "rank_")}
    assert run_ranks(main, 2, "shm", env=env, **NEVER)[0] < 10
    assert len(pickle.loads((tmp_path / "rank_0").read_bytes())["pg_config"]) == 21
