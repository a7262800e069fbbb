"""What groups leave in the store, and how many connections they make to it."""

import time

import pytest
import torch
import torch.distributed as dist

from accel_plugins.engine.stores import without_prefixes
from losing_ranks import gathered, meet
from ranks import run_ranks


def exchange(rank, size, group=None):
    received = torch.zeros(1)
    send = dist.P2POp(dist.isend, torch.full([1], float(rank)), (rank + 1) % size, group)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (rank - 1) % size, group)]):
        work.wait()
    assert received.item() == (rank - 1) % size


@pytest.mark.skipif(not hasattr(dist.Store, "list_keys"), reason="this torch can't list a store's keys")
@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_the_keys_of_destroyed_groups_are_deleted_and_no_others(backend):
    def main(rank, size):
        def is_swept(token):
            return not any(f"{token}/notes" in key for key in root.list_keys())

        def token_of(group):
            return group._get_backend(torch.device("cpu")).target.groups[0].token

        root = without_prefixes(dist.distributed_c10d._get_default_store())
        half_destroyed, tokens = dist.new_group(), []
        root.set("the user's", "own")
        kept = [token_of(dist.group.WORLD), token_of(half_destroyed)]
        if rank == 0:
            dist.destroy_process_group(half_destroyed)
        for _ in range(40):
            tokens.append(token_of(group := dist.new_group()))
            exchange(rank, size, group)
            dist.destroy_process_group(group)
        deadline = time.monotonic() + 30
        while sum(map(is_swept, tokens)) < 16:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        assert not any(map(is_swept, kept)) and root.get("the user's") == b"own"
        exchange(rank, size)
        assert gathered(rank) == [0, 1]

    run_ranks(main, 2, backend)


@pytest.mark.skipif(not hasattr(dist, "shrink_group"), reason="this torch can't shrink a group")
@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_groups_messages_and_a_shrink_make_no_further_connection_to_the_store(backend):
    """The server looks up each one's name, and answers nobody while a slow resolver makes it wait."""
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    port = server.port

    def main(rank, size):
        dist.init_process_group(backend, store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size)
        clones = []
        for kind in (dist.Store, dist.TCPStore, dist.PrefixStore):
            kind.clone = lambda self, clone=kind.clone: clones.append(self) or clone(self)
        exchange(rank, size, dist.new_group())
        meet("exchanged", rank, range(size))
        if rank < 2:
            dist.shrink_group([2])
            exchange(rank, 2)
        return len(clones)

    assert run_ranks(main, 3, env={"TORCHELASTIC_USE_AGENT_STORE": "True"}) == [0, 0, 0]
