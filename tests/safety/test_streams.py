"""A failure on a stream is never lost, though its call has long returned."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from every_backend import on, run_on
from losing_ranks import die, meet
from timing import shorten_timeout
from toy_backends import store

HANDLED = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
SAVING = """
import sys, time, torch, torch.distributed as dist, accel_plugins, every_backend
from datetime import timedelta
backend, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
accel_plugins.register(every_backend.QuietPlugin)
torch.sim.set_device(rank)
dist.init_process_group(backend, f"file://{folder}/store", world_size=2, rank=rank)
dist.all_reduce(tensor := torch.ones(4, device=f"sim:{rank}"))
tensor.cpu()
if rank == 1:
    time.sleep(600)
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
dist.all_reduce(tensor)
unclosed = open(f"{folder}/log", "w")
unclosed.write("queued")
if "read" in sys.argv:
    print("saved", tensor.tolist())
"""


def connect(rank, device):
    dist.all_reduce(tensor := torch.ones(4, device=device))
    assert tensor.tolist() == [2] * 4
    meet("connected", rank, range(2))
    return tensor


@on("simccl", "quiet")
@pytest.mark.parametrize("peer", ["dies", "never comes"])
def test_destroy_raises_a_failure_that_the_program_has_not_seen_and_still_destroys(kind, peer):
    def main(rank, device):
        other, tensor = dist.new_group(), connect(rank, device)
        if rank == 1:
            store().wait(["queued" if peer == "dies" else "raised"])
            die()
        peer == "dies" or shorten_timeout(dist.group.WORLD, 0.3)
        dist.all_reduce(tensor)
        store().set("queued", "")
        with pytest.raises(dist.DistBackendError, match="died" if peer == "dies" else "timed out"):
            dist.destroy_process_group()
        store().set("raised", "")
        del other
        return dist.is_initialized()

    assert run_on(kind, main, may_die=[1], env=HANDLED)[0] is False


@pytest.mark.parametrize("seen", ["by the device", "by the next call", "not at all"])
def test_destroy_raises_a_failure_of_long_ago_only_if_it_was_not_seen(seen):
    def main(rank, device):
        tensor = connect(rank, device)
        if rank == 0:
            shorten_timeout(dist.group.WORLD, 0.2)
            dist.all_reduce(tensor)
            while not dist.group.WORLD._get_backend(torch.device(device)).target.groups[0].health.failure:
                time.sleep(0.01)
            with pytest.raises(RuntimeError):
                {"by the device": tensor.cpu, "by the next call": dist.barrier}.get(
                    seen, dist.destroy_process_group
                )()
            dist.is_initialized() and dist.destroy_process_group()
        meet("done", rank, range(2))

    run_on("simccl", main)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "ending"), [("simccl", "exit"), ("quiet", "exit"), ("quiet", "read")])
def test_a_process_that_never_sees_it_fails_and_reads_no_undefined_result(backend, ending, tmp_path):
    def start(rank):
        command = [sys.executable, "-c", SAVING, backend, tmp_path, str(rank), ending]
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env = {**os.environ, "ACCEL_PLUGINS_SIM": "2", "PYTHONPATH": paths}
    with start(0) as saver, start(1) as absent:
        try:
            output, _ = saver.communicate(timeout=200)
        finally:
            saver.kill(), absent.kill()
    assert saver.returncode == os.EX_SOFTWARE and "timed out" in output and "saved" not in output, output
    assert ending == "read" or (tmp_path / "log").read_text() == "queued"


def test_where_the_device_would_not_raise_the_process_ends_before_the_stream_is_freed(tmp_path):
    def main(rank, device):
        tensor = connect(rank, device)
        if rank == 1:
            return store().wait(["failure is near"]) or time.sleep(1.5)
        shorten_timeout(dist.group.WORLD, 0.3)
        dist.all_reduce(tensor)
        store().set("failure is near", "")
        return tensor.tolist()

    assert run_on("quiet", main, may_die=[0])[0] is None
    assert run_on("quiet", main, env=HANDLED, may_die=[0])[0] is not None


@on("simccl", "quiet")
def test_a_peer_that_dies_after_the_last_call_fails_nothing(kind):
    def main(rank, device):
        tensor = connect(rank, device)
        (work := dist.all_reduce(tensor, async_op=True)).wait()
        assert tensor.tolist() == [4] * 4
        time.sleep(0.5)
        if rank == 1:
            die()
        while not dist.group.WORLD._get_backend(torch.device(device)).target.groups[0].health.failure:
            time.sleep(0.01)
        dist.destroy_process_group()
        return work.wait()

    assert run_on(kind, main, may_die=[1])[0]


@pytest.mark.parametrize("ending", ["destroy", "exit"])
def test_a_send_that_has_returned_reaches_a_late_receiver(ending):
    def main(rank, device):
        from accel_plugins.engine.group import group, lifetime

        group.GRACE_SECONDS = lifetime._EXIT_SECONDS = 0.1
        tensor = connect(rank, device) * (1 - rank)
        for late in (0, 1.5):
            time.sleep(late * rank)
            (dist.recv if rank else dist.send)(tensor.mul_(2), 1 - rank)
            rank and torch.accelerator.synchronize()
        ending == "exit" or dist.destroy_process_group()
        return rank and tensor.tolist()

    assert run_on("simccl", main)[1] == [8] * 4


def test_a_receive_that_nobody_waits_for_holds_up_no_destroy():
    def main(rank, device):
        from accel_plugins.engine.group import group

        group.GRACE_SECONDS = 0.1
        tensor = connect(rank, device)
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        if rank == 1:
            dist.irecv(tensor, 0)
            dist.destroy_process_group()
        meet("destroyed", rank, range(2))

    run_on("simccl", main, group_timeout=3600, timeout=60)


def test_a_call_that_has_succeeded_does_not_raise_after_an_abort():
    def main(rank, device):
        for turn in range(5):
            group, tensor = dist.new_group(), torch.ones(4, device=device)
            work = dist.all_reduce(tensor, group=group, async_op=True)
            torch.accelerator.synchronize()
            rank and store().wait([f"aborted{turn}"])
            group.abort()
            store().set(f"aborted{turn}", "")
            assert work.wait() and tensor.tolist() == [2] * 4

    run_on("simccl", main)


@on("simccl", "quiet")
def test_a_receive_that_was_posted_just_in_case_fails_nothing_when_its_peer_leaves(kind):
    def main(rank, device):
        tensor = connect(rank, device)
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        torch.accelerator.synchronize()
        time.sleep(0.5)
        work = rank and dist.irecv(tensor, 0)
        meet("posted", rank, range(2))
        while (
            rank and not dist.group.WORLD._get_backend(torch.device(device)).target.groups[0].health.failure
        ):
            time.sleep(0.01)
        dist.destroy_process_group()
        if work:
            with pytest.raises(dist.DistBackendError):
                work.wait()

    run_on(kind, main)


def test_under_an_exception_destroy_does_not_wait_for_the_timeout_and_says_what_it_gave_up():
    def main(rank, device):
        from accel_plugins.engine.group import group

        group.GRACE_SECONDS, tensor = 0.1, connect(rank, device)
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="still on its stream") as raised:
                try:
                    dist.all_reduce(tensor)
                    raise KeyError("the program's own")
                finally:
                    dist.destroy_process_group()
            assert isinstance(raised.value.__context__, KeyError)
        meet("raised", rank, range(2))

    run_on("simccl", main, group_timeout=3600, timeout=60)
