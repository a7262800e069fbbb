import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from accel_plugins.engine.group import rendezvous


def meet_all(stores, size, ranks, timeout=60):
    """Return each of these ranks' meeting or error. The ranks are threads."""

    def attend(rank):
        try:
            return rendezvous.meet(stores(rank), rank, range(10, 10 + size), timeout, "ours", f"é {rank}")
        except rendezvous.RanksAbsent as error:
            return error

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(attend, ranks))


def clock_for(threads):
    """It ticks once each thread has read it, so none runs out of time while another is held up."""
    readers, lock, now = set(), threading.Lock(), 0.0

    def monotonic():
        nonlocal now
        with lock:
            if len(readers) == threads:
                readers.clear()
                now += 0.04
            readers.add(threading.get_ident())
            return now

    return SimpleNamespace(monotonic=monotonic)


def test_each_meeting_in_one_store_is_fresh_and_knows_who_is_absent(monkeypatch):
    store, tokens = dist.HashStore(), set()
    for size, present in [(1, [0]), (5, range(5)), (5, [0, 1, 3]), (5, [1, 4]), (5, range(5)), (3, range(3))]:
        absent = [rank for rank in range(size) if rank not in present]
        monkeypatch.setattr(rendezvous, "time", clock_for(len(present)) if absent else time)
        outcomes = meet_all(lambda rank: store, size, present, timeout=1 if absent else 60)
        if absent:
            for error in outcomes:
                assert error.ranks == pickle.loads(pickle.dumps(error)).ranks == absent
                assert f"never arrived: {[10 + rank for rank in absent]}" in str(error)
            continue
        (token,) = {meeting.token for meeting in outcomes}
        assert token not in tokens
        tokens.add(token)
        for meeting in outcomes:
            assert meeting.notes == [f"é {rank}" for rank in range(size)]


def test_a_meeting_leaves_no_ticket_and_one_that_was_drawn_before_its_end_still_serves():
    store = dist.HashStore()
    store.add("tickets", 7)
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(meet_all, lambda rank: store, 2, [1])
        store.wait(["ticket/1"])
        store.delete_key("tickets")
        (meeting,) = meet_all(lambda rank: store, 2, [0], timeout=20)
        assert early.result()[0].token == meeting.token
    assert not (store.check(["tickets"]) or store.check(["invitation"]))


class CountingStore(dist.Store):
    """Counts what one rank asks of a shared store."""

    def __init__(self, shared):
        super().__init__()
        self.shared, self.operations = shared, 0


def _counted(name):
    def method(self, *arguments):
        self.operations += 1
        return getattr(self.shared, name)(*arguments)

    return method


for _name in ("set", "get", "add", "check", "multi_get", "compare_set", "delete_key"):
    setattr(CountingStore, _name, _counted(_name))


@pytest.mark.parametrize("size", [4, 64])
def test_no_ranks_store_operations_grow_with_the_group(size, monkeypatch):
    shared, pauses = dist.HashStore(), [0] * size
    stores, this_thread = [CountingStore(shared) for _ in range(size)], threading.local()

    def store_of(rank):
        this_thread.rank = rank
        return stores[rank]

    def sleep(seconds, sleep=time.sleep):
        if hasattr(this_thread, "rank"):
            pauses[this_thread.rank] += 1
        sleep(seconds)

    monkeypatch.setattr(time, "sleep", sleep)
    assert all(len(meeting.notes) == size for meeting in meet_all(store_of, size, range(size)))
    for store, paused in zip(stores, pauses, strict=True):
        assert 0 < store.operations <= 16 + 4 * paused
