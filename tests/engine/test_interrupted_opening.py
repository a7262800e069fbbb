import threading
import time

import pytest
import torch
import torch.distributed as dist

from accel_shm.communicator import ShmCommunicator
from losing_ranks import NEVER, die, meet
from ranks import run_ranks


def test_a_death_while_the_messages_communicator_is_made_leaves_no_thread_behind():
    def main(rank, size):
        if rank == 1:
            ShmCommunicator.__init__ = lambda *_: die()
        meet("made", rank, range(2))
        with pytest.raises(dist.DistBackendError):
            dist.recv(torch.ones(1), 1 - rank)
        dist.destroy_process_group()
        deadline = time.monotonic() + 20
        while left := [each for each in threading.enumerate() if each.name.endswith("connect")]:
            assert time.monotonic() < deadline, left
            time.sleep(0.01)

    run_ranks(main, 2, "shm", may_die=[1], **NEVER)
