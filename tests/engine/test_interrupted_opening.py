import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from accel_relay import mesh
from accel_shm.communicator import ShmCommunicator
from losing_ranks import NEVER, die, meet
from ranks import run_ranks
from toy_backends import toy


def wait_until_no_thread_connects():
    deadline = time.monotonic() + 20
    while left := [
        each for each in threading.enumerate() if each.name.endswith(("connect", "regroup", "init", "p2p"))
    ]:
        assert time.monotonic() < deadline, left
        time.sleep(0.01)


def test_a_death_while_the_messages_communicator_is_made_leaves_no_thread_behind():
    def main(rank, size):
        if rank == 1:
            ShmCommunicator.__init__ = lambda *_: die()
        meet("made", rank, range(2))
        with pytest.raises(dist.DistBackendError):
            (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
        dist.destroy_process_group()
        wait_until_no_thread_connects()

    run_ranks(main, 2, "toy", plugins=[toy()], may_die=[1], **NEVER)


@pytest.mark.parametrize("env", [{}, {"GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER": "1"}], ids=["tickets", "ranks"])
def test_nor_does_a_peer_of_relay_that_dies_between_giving_its_address_and_connecting(env):
    def main(rank, size):
        store = mesh._TimedStore

        def wait_or_die(self, keys, timeout=None, wait=store.wait):
            """Of two ranks, gloo has the one with the higher port connect to the other."""
            wait(self, keys)
            ports = [port_in(self.get(each)) for each in (self.key, *keys)]
            if ports[0] > ports[1]:
                time.sleep(0.3)
                die()

        def set_and_note(self, key, value, set=store.set):
            self.key = key
            set(self, key, value)

        def port_in(address):
            return address[address.rindex(bytes([127, 0, 0, 1])) - 2 :][:2]

        store.wait, store.set = wait_or_die, set_and_note
        meet("made", rank, range(2))
        with pytest.raises(dist.DistBackendError):
            dist.new_group(timeout=timedelta(seconds=4))
        dist.destroy_process_group()
        wait_until_no_thread_connects()
        return "survived"

    assert run_ranks(main, 2, "relay", may_die=[0, 1], env=env, **NEVER).count("survived") == 1


@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch can't shrink a group")
def test_nor_does_a_death_while_a_shrunk_group_connects():
    def main(rank, size):
        if rank == 2:
            return
        if rank == 1:
            ShmCommunicator.__init__ = lambda *_: die()
        with pytest.raises(dist.DistBackendError, match="are lost"):
            dist.shrink_group([2])
        wait_until_no_thread_connects()

    run_ranks(main, 3, "shm", may_die=[1], **NEVER)
