import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from accel_relay.communicator import RelayCommunicator
from bare_communicators import check_for, connect, meet
from ranks import run_ranks


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_resting_groups_give_up_their_threads_and_get_them_back(backend):
    def main(rank, size):
        def use_all():
            for group in groups:
                work = dist.all_reduce(total := torch.ones(1), group=group, async_op=True)
                assert work.get_future().then(lambda _: total.item()).wait() == size

        groups = [dist.new_group() for _ in range(20)]
        use_all()
        deadline = time.monotonic() + 60
        while len(os.listdir("/proc/self/task")) > len(groups):
            assert time.monotonic() < deadline, threading.enumerate()
            time.sleep(0.1)
        use_all()

    run_ranks(main, 2, backend)


def test_relay_groups_that_connect_at_once_share_a_device_but_not_their_fate():
    def main(rank, size):
        with ThreadPoolExecutor(4) as pool:
            spared, *doomed = pool.map(lambda name: connect(RelayCommunicator, rank, size, name=name), "abcd")
        meet("connected", rank, range(size))
        for communicator in doomed:
            if rank == 0:
                communicator.abort()
        for communicator in doomed if rank else ():
            with pytest.raises(ConnectionError, match=r"rank 10 has (died or )?failed"):
                check_for(communicator, 30)
        spared.check()
        meet("checked", rank, range(size))
        for communicator in (spared, *doomed):
            communicator.close()

    run_ranks(main, 2)
