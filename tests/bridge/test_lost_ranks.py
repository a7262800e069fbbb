"""Who is named as lost, who isn't, and what a stall says."""

import logging.handlers
import os
import queue
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from accel_plugins import SetupError, create_group, lost_ranks
from accel_plugins.bridge.membership import Membership
from accel_plugins.engine.supervision import pulse
from losing_ranks import die, meet
from ranks import run_ranks
from toy_backends import TransferOnly, init, store, toy


def test_the_dead_are_lost_but_not_the_busy_or_the_aborted_and_a_late_asker_agrees():
    """This backend never notices a death. Rank 1 dies before it has joined a new group."""

    def main(rank, size):
        if rank == 3:  # stands in for another host, where only silence tells of a death
            pulse._host = lambda: "elsewhere"
        init("toy", rank, size, seconds=3600)
        if rank == 0:
            assert lost_ranks() == []
        meet("asked", rank, range(4))
        if rank == 1:
            die()
        if rank == 2:
            dist.group.WORLD.abort()
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="never arrived"):
                dist.new_group([0, 1], timeout=timedelta(seconds=0.1))
            assert lost_ranks() == [1]
        meet("answered", rank, [0, 2, 3])
        if rank == 3:
            die()
        if rank == 0:
            while (lost := lost_ranks()) == [1]:
                pass
            assert lost == [1, 3]
        meet("answered again", rank, [0, 2])
        if rank == 2:
            assert [lost_ranks() for _ in range(3)] == [[1], [1, 3], [1, 3]]
        meet("done", rank, [0, 2])

    run_ranks(main, 4, plugins=[toy()], may_die=[1, 3])


def test_a_stall_is_logged_once_and_the_rank_that_never_comes_is_lost():
    class Deaf(TransferOnly):
        def close(self):
            """Its peers never learn of an abort."""

    def main(rank, size):
        group, lines = dist.new_group([1, 2, 3]), queue.SimpleQueue()
        logging.getLogger("accel_plugins").addHandler(logging.handlers.QueueHandler(lines))
        if rank == 1:
            work = dist.all_reduce(torch.ones(3), group=group, async_op=True)
            line = lines.get().getMessage()
            assert "all_reduce" in line and "never arrived: [2, 3]. It times out after 1800 s" in line
            received = dist.irecv(torch.ones(1), 0)
            assert "recv" in (line := lines.get().getMessage()) and "waiting for rank 0" in line
            time.sleep(0.3)
            assert lines.empty()
        meet("logged", rank, range(4))
        if rank == 0:
            dist.send(torch.ones(1), 1)
        elif rank == 1:
            work.wait(), received.wait()
        else:
            dist.all_reduce(torch.ones(3), group=group)

        group = dist.new_group([1, 2, 3], backend="toy")
        if rank == 3:
            group.abort()
        if rank == 1:
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
            with pytest.raises(dist.DistBackendError):
                dist.barrier(group)
        meet("timed out", rank, range(4))
        lost = rank in (1, 3) and lost_ranks(group)
        meet("done", rank, range(4))
        return lost

    env = {"ACCEL_PLUGINS_STALL_SECONDS": "0.1"}
    assert run_ranks(main, 4, "shm", plugins=[toy(Deaf)], env=env) == [False, [1], False, [1]]


def test_idle_groups_share_one_reader_of_the_store_which_ends_with_them():
    def main(rank, size):
        def readers():
            return sum(thread.name.endswith("pulse") for thread in threading.enumerate())

        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        groups = [create_group("shm", store=server, rank=0, size=1) for _ in range(5)]
        del server  # the groups keep it running
        assert lost_ranks(groups[0]) == [] and readers() == 1
        for group in groups:
            group.shutdown()
        while readers():
            time.sleep(0.01)
        with pytest.raises(dist.DistBackendError, match="destroyed"):
            lost_ranks(groups[0])

    run_ranks(main, 1, timeout=60)


def test_a_store_that_has_died_is_silent_until_it_is_needed_and_then_is_named(tmp_path):
    def main(rank, size):
        if rank == 0:
            server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            store().set("port", str(server.port))
        else:
            server = dist.TCPStore("127.0.0.1", int(store().get("port")))
        dist.init_process_group("toy", store=server, rank=rank, world_size=size)
        os.dup2(os.open(tmp_path / f"stderr{rank}", os.O_WRONLY | os.O_CREAT), 2)
        meet("made", rank, range(2))
        if rank == 0:
            die()
        while any(thread.name.endswith("pulse") for thread in threading.enumerate()):
            time.sleep(0.01)
        printed = (tmp_path / "stderr1").read_text()
        for call in (lost_ranks, lambda: dist.shrink_group([0]))[: 1 + hasattr(dist, "shrink_group")]:
            with pytest.raises(dist.DistBackendError, match=r"the store is gone.*process that is no rank"):
                call()
        return printed

    # The store may die in the middle of a question, though hardly ever twice.
    options = {"plugins": [toy()], "may_die": [0], "env": {"ACCEL_PLUGINS_EAGER": "1"}}  # no other reader
    assert any(run_ranks(main, 2, **options)[1] == "" for _ in range(2))


def test_a_rank_that_takes_its_seat_during_a_roll_call_is_not_lost():
    def main(rank, size):
        if rank == 1:
            take_seat = Membership.__init__
            Membership.__init__ = lambda *arguments: time.sleep(0.5) or take_seat(*arguments)
        lost = lost_ranks(dist.new_group())
        meet("done", rank, range(2))
        return lost

    assert run_ranks(main, 2, "shm", env={"ACCEL_PLUGINS_LOST_SECONDS": "60"}) == [[], []]


def test_bad_input_is_refused():
    def main(rank, size):
        with pytest.raises(SetupError, match="no such group"):
            lost_ranks()
        init("shm", rank, size)
        with pytest.raises(SetupError, match="not built with the SDK"):
            lost_ranks(dist.new_group(backend="gloo"))
        for name in ("ACCEL_PLUGINS_LOST_SECONDS", "ACCEL_PLUGINS_STALL_SECONDS"):
            os.environ[name] = "soon"
            with pytest.raises(SetupError, match=f"{name} is 'soon'"):
                dist.new_group()
            del os.environ[name]

    run_ranks(main, 1)
