"""Who is named as lost, who isn't, and what a stall says."""

import gc
import logging.handlers
import os
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from accel_plugins import SetupError, create_group, lost_ranks
from accel_plugins.bridge.membership import Membership
from accel_plugins.engine.supervision import health, heartbeat, watchdog
from losing_ranks import die, meet
from ranks import run_ranks
from toy_backends import TransferOnly, init, store, toy

HASTY = {"ACCEL_PLUGINS_LOST_SECONDS": "0.1"}


def tcp_store(is_client):
    if is_client:
        return dist.TCPStore("127.0.0.1", int(store().get("port")))
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    store().set("port", str(server.port))
    return server


def test_the_dead_are_lost_but_not_the_busy_or_the_aborted_and_a_late_asker_agrees():
    """This backend never notices a death. Rank 1 dies before it has joined a new group."""

    def main(rank, size):
        init("toy", rank, size, seconds=3600)
        if rank == 0:
            assert lost_ranks() == []
        meet("asked", rank, range(4))
        if rank == 1:
            die()
        if rank == 2:
            dist.group.WORLD.abort()
        if rank == 3:  # it keeps no reference to the group
            dist.distributed_c10d._abort_process_group()
            gc.collect()
        meet("aborted", rank, [0, 2, 3])
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match="never arrived"):
                dist.new_group([0, 1], timeout=timedelta(seconds=0.1))
            assert list(ThreadPoolExecutor(4).map(lost_ranks, [None] * 4)) == [[1]] * 4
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


def test_on_another_host_silence_tells_of_a_death_even_while_the_stores_connection_is_held():
    def main(rank, size):
        server = tcp_store(1 - rank)
        if rank == 0:  # stands in for another host
            heartbeat._host = lambda: "elsewhere"
            store().set("pid", str(os.getpid()))
        dist.init_process_group("toy", store=server, rank=rank, world_size=size)
        meet("made", rank, range(2))
        if rank == 0:
            die()
        while heartbeat._state(int(store().get("pid"))) != "ended":
            time.sleep(0.01)
        other = server.clone()
        asked = ThreadPoolExecutor().submit(lambda: (time.sleep(0.1), lost_ranks())[1])
        asked.add_done_callback(lambda _: other.set("asked", ""))
        server.wait(["asked"])
        return asked.result()

    assert run_ranks(main, 2, plugins=[toy()], may_die=[0], env=HASTY) == [None, [0]]


def test_a_rank_that_never_comes_is_lost_unless_it_has_aborted_or_waits_in_another_call():
    class Deaf(TransferOnly):
        def close(self):
            """Its peers never learn of an abort."""

    def time_out(group):
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
        with pytest.raises(dist.DistBackendError):
            dist.barrier(group)
        return lost_ranks(group)

    def main(rank, size):
        everyone, pair = dist.new_group(backend="toy"), dist.new_group([0, 2], backend="toy")
        if rank == 0:
            assert time_out(everyone) == []
            dist.send(torch.ones(1), 2)
            store().wait(["idle"])
            os.environ.update(HASTY)
            assert time_out(pair) == [1]
        elif rank == 1:
            everyone.abort()
        else:
            dist.recv(torch.ones(1), 0)
            while watchdog.is_held_up():
                time.sleep(0.01)
            store().set("idle", "")
            store().wait(["done0"])
            assert lost_ranks(pair) == [1]
        meet("done", rank, range(3))

    run_ranks(main, 3, "shm", plugins=[toy(Deaf)])


def test_each_stall_is_logged_once_with_the_ranks_that_it_waits_for():
    def main(rank, size):
        group, lines = dist.new_group([1, 2]), queue.SimpleQueue()
        logging.getLogger("accel_plugins").addHandler(logging.handlers.QueueHandler(lines))
        health._STORE_PATIENCE = 60
        if rank == 1:
            works = [dist.all_reduce(torch.ones(3), group=group, async_op=True)]
            line = lines.get().getMessage()
            assert "all_reduce" in line and "never arrived: [2]. It times out after 1800 s" in line
            for peer in (0, 2):
                works.append(dist.irecv(torch.ones(1), peer))
                assert "recv" in (line := lines.get().getMessage()) and f"waiting for rank {peer}" in line
            time.sleep(0.2)
            assert lines.empty()
        meet("logged", rank, range(3))
        if rank == 2:
            dist.all_reduce(torch.ones(3), group=group)
        return all(work.wait() for work in works) if rank == 1 else dist.send(torch.ones(1), 1)

    assert run_ranks(main, 3, "shm", env={"ACCEL_PLUGINS_STALL_SECONDS": "0.1"})[1]


def test_idle_groups_share_one_reader_of_the_store_which_ends_with_them():
    def main(rank, size):
        def readers():
            return sum(thread.name.endswith("store") for thread in threading.enumerate())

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
        server = tcp_store(rank)
        dist.init_process_group("toy", store=server, rank=rank, world_size=size)
        os.dup2(os.open(tmp_path / f"stderr{rank}", os.O_WRONLY | os.O_CREAT), 2)
        meet("made", rank, range(2))
        if rank == 0:
            die()
        while not heartbeat._heartbeats[0].client.is_gone():
            time.sleep(0.01)
        time.sleep(1)  # for some more heartbeats
        printed = (tmp_path / "stderr1").read_text()
        for call in (lost_ranks, lambda: dist.shrink_group([0]))[: 1 + hasattr(dist, "shrink_group")]:
            with pytest.raises(dist.DistBackendError, match=r"the store is gone.*process that is no rank"):
                call()
        return printed

    # The store may die in the middle of a question, though hardly ever twice.
    options = {"plugins": [toy()], "may_die": [0], "env": {"ACCEL_PLUGINS_EAGER": "1"}}  # no other reader
    assert any(run_ranks(main, 2, **options)[1] == "" for _ in range(2))


def test_a_group_starts_though_the_stores_host_leaves_at_once():
    def main(rank, size):
        if rank == 1:
            enrol = Membership.__init__

            def enrol_late(*arguments):
                meet("connected", 1, range(2))
                time.sleep(0.2)
                enrol(*arguments)

            Membership.__init__ = enrol_late
        dist.init_process_group("shm", store=tcp_store(rank), rank=rank, world_size=size)
        if rank == 0:
            meet("connected", 0, range(2))
            die()
        return dist.get_world_size()

    env = {"ACCEL_PLUGINS_EAGER": "1"}
    assert run_ranks(main, 2, may_die=[0], env=env, timeout=60) == [None, 2]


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
