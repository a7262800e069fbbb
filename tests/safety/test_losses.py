"""Only the lost are lost."""

import ctypes
import os
import time

import pytest
import torch
import torch.distributed as dist

from accel_plugins import lost_ranks
from accel_plugins.engine.supervision import heartbeat
from losing_ranks import die, expect_failure, meet
from ranks import run_ranks
from sim_ranks import run_on_sim
from timing import shorten_timeout
from toy_backends import init, store, toy


def on_its_own_host():
    """Stands in for a host whose processes no other rank can see."""
    heartbeat._host = lambda: str(os.getpid())


@pytest.mark.parametrize("hosts", ["one host", "a host each"])
def test_a_rank_that_holds_the_gil_is_not_named_with_the_dead_one(hosts):
    def main(rank, size):
        hosts == "one host" or on_its_own_host()
        init("relay", rank, size, seconds=3600)
        meet("made", rank, range(size))
        if rank == 2:
            die()
        if rank == 1:
            ctypes.PyDLL(None).sleep(3)
        expect_failure()
        lost = lost_ranks()
        meet("asked", rank, range(2))
        return lost

    assert run_ranks(main, 3, may_die=[2], timeout=90) == [[2], [2], None]


def test_with_no_other_evidence_silence_counts_after_the_groups_timeout():
    def main(rank, size):
        on_its_own_host()
        init("toy", rank, size)
        meet("made", rank, range(size))
        if rank == 1:
            die()
        shorten_timeout(dist.group.WORLD, 2.5)
        start = time.monotonic()
        return lost_ranks(), time.monotonic() - start >= 2.5

    assert run_ranks(main, 2, plugins=[toy()], may_die=[1])[0] == ([1], True)


def test_the_heartbeat_outlasts_an_error_of_the_store():
    def main(rank, size):
        def get_or_fail(self, key, get=dist.Store.get):
            if key == heartbeat.PROBES and not failed:
                failed.append(key)
                raise dist.DistStoreError("stale file handle")
            return get(self, key)

        on_its_own_host()
        init("toy", rank, size)
        failed, dist.Store.get = [], get_or_fail
        while not failed:
            time.sleep(0.01)
        meet("failed", rank, range(size))
        lost = lost_ranks()
        meet("asked", rank, range(size))
        return lost

    assert run_ranks(main, 2, plugins=[toy()], timeout=40) == [[], []]


def test_a_rank_that_skips_a_call_of_the_groups_second_backend_is_lost():
    def main(rank, size):
        dist.all_reduce(torch.ones(1)), dist.all_reduce(tensor := torch.ones(1, device="sim"))
        tensor.cpu()
        meet("connected", rank, range(size))
        if rank == 1:
            store().wait(["asked"])
            os._exit(0)
        shorten_timeout(dist.group.WORLD, 0.3)
        with pytest.raises(RuntimeError):
            dist.all_reduce(tensor), tensor.cpu()
        lost = lost_ranks()
        store().set("asked", "")
        return lost

    assert run_on_sim(main, 2, "cpu:shm,sim:simccl")[0] == [1]
