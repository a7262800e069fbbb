"""Many outstanding operations. benchmarks/many_messages.py times them."""

import random
import threading

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from accel_plugins import Mailbox
from accel_plugins.engine.dispatch import collectives, messages
from ranks import IN_PYTHON, run_ranks
from toy_backends import store


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(-1, 2), st.integers(0, 1)), max_size=40))
def test_the_mailbox_matches_as_a_search_from_the_oldest_would(events):
    mailbox, receives, arrivals = Mailbox(), [], []
    for number, (is_receive, peer, tag) in enumerate(events):
        mine = (peer if is_receive else abs(peer), tag, number)
        if is_receive:
            fitting = [each for each in arrivals if each[1] == tag and peer in (-1, each[0])]
            found = mailbox.post(peer, tag, mine)
            # Any source may be any peer, but it must be that peer's oldest.
            fitting = [each for each in fitting if found is None or each[0] == found[0]]
        else:
            fitting = [each for each in receives if each[1] == tag and each[0] in (-1, mine[0])]
            found = mailbox.arrive(mine[0], tag, mine)
        assert found == next(iter(fitting), None)
        ours, theirs = (receives, arrivals) if is_receive else (arrivals, receives)
        theirs.remove(found) if found else ours.append(mine)
        assert sorted(mailbox.waiting()) == sorted(receives)
        assert [mailbox.expects(each) for each in range(-1, 3)] == [
            any(receive[0] == each for receive in receives) for each in range(-1, 3)
        ]


@pytest.mark.parametrize("backend", ["shm", "relay"])
@pytest.mark.parametrize("first", ["receives", "sends"])
def test_outstanding_messages_arrive_in_any_order_of_tags(backend, first):
    def main(rank, size):
        tags = random.Random(rank).sample(range(1000), 1000)
        values = torch.arange(1000.0) * rank
        if (rank == 0) != (first == "receives"):
            store().wait(["posted"])
        works = [
            (dist.isend if rank else dist.irecv)(values[tag : tag + 1], 1 - rank, tag=tag) for tag in tags
        ]
        store().set("posted", "")
        for work in works:
            work.wait()
        assert values.tolist() == list(range(1000))

    run_ranks(main, 2, backend)


def test_at_the_limit_a_collective_waits_for_room_and_a_message_is_refused():
    def main(rank, size):
        collectives.MAX_BACKLOG = messages.MAX_BACKLOG = 5
        if rank == 1:
            store().wait(["full"])
            return [(dist.all_reduce(torch.ones(1)), dist.send(torch.ones(1), 0)) for _ in range(6)] and None
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(5)]
        works += [dist.irecv(torch.ones(1), 1) for _ in range(5)]
        with pytest.raises(dist.DistBackendError, match="5 sends, receives and batches are pending"):
            dist.irecv(torch.ones(1), 1)
        threading.Timer(0.2, store().set, ("full", "")).start()
        works.append(dist.all_reduce(torch.ones(1), async_op=True))
        assert works[0].is_completed()
        return [work.wait() for work in works], dist.recv(torch.ones(1), 1)

    run_ranks(main, 2, "shm", env=IN_PYTHON)  # a queue passes calls on to Python long before the real limit
