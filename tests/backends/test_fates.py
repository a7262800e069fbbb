"""What each of the shipped Communicators makes of its peers' ends, and of its own, with no engine above."""

import contextlib
import os
import signal

import pytest
import torch

from accel_plugins import Message
from accel_relay.communicator import RelayCommunicator
from accel_shm.communicator import ShmCommunicator
from bare_communicators import check_for, connect, finish, meet
from ranks import run_ranks
from toy_backends import store

both = pytest.mark.parametrize("kind", [ShmCommunicator, RelayCommunicator])


@both
def test_an_idle_communicator_tells_a_death_from_a_goodbye_and_from_the_failures_that_follow(kind):
    def main(rank, size):
        communicator = connect(kind, rank, size)
        if rank == 0:
            communicator.close()
        meet("left", rank, range(size))
        if rank == 0:
            return
        check_for(communicator, 0.8)
        meet("calm", rank, [1, 2, 3])
        if rank == 3:
            if os.fork() == 0:
                store().wait(["seen1", "seen2"])
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == 2:  # it looks only once another has failed too
            store().wait(["seen1"])
        with pytest.raises(ConnectionError, match="rank 13 has died"):
            check_for(communicator, 30)
        communicator.abort()
        meet("seen", rank, [1, 2])
        communicator.close()

    run_ranks(main, 4, may_die=[3])


@both
def test_transfers_of_the_collectives_channel_end_in_any_order(kind):
    def main(rank, size):
        communicator = connect(kind, rank, size)
        values = torch.full((3, 300_000), rank)
        if rank == 0:
            late, *early = (
                communicator.transfer([], [Message(values[row], peer)]) for row, peer in enumerate([1, 2, 2])
            )
            finish(early[1]), finish(early[0])
            store().set("early", "")
            finish(late)
            assert values[:, -1].tolist() == [1, 2, 3]
        elif rank == 1:
            store().wait(["early"])
            finish(communicator.transfer([Message(values[0], 0)], []))
        else:
            for handle in [communicator.transfer([Message(values[0] + step, 0)], []) for step in (0, 1)]:
                finish(handle)
        communicator.close()

    run_ranks(main, 3)


@both
def test_nothing_is_received_after_an_abort(kind):
    def main(rank, size):
        for channel, count in [("p2p", 4), ("p2p", 300_000), ("collectives", 300_000)]:
            name = f"{channel}{count}"
            communicator, tensor = connect(kind, rank, size, channel, name), torch.full((count,), rank)
            meet(f"{name}connected", rank, range(size))
            if rank == 0:
                handle = communicator.transfer([], [Message(tensor, 1)])
                communicator.abort()
            meet(f"{name}aborted", rank, range(size))
            if rank == 1:
                with contextlib.suppress(ConnectionError):
                    communicator.transfer([Message(tensor, 0)], []).wait(0.05)
            meet(f"{name}sent", rank, range(size))
            if rank == 0:
                with pytest.raises(ConnectionError):
                    finish(handle)
                assert not tensor.any()
            meet(f"{name}over", rank, range(size))
            communicator.close()

    run_ranks(main, 2)


def test_relay_gives_up_on_a_rank_that_never_connects():
    def main(rank, size):
        with pytest.raises(TimeoutError, match="group's timeout"):
            connect(RelayCommunicator, 0, 2, seconds=0.1)

    run_ranks(main, 1)
