"""Shows whether calls ran in C++."""

import contextlib
import sys

import torch
import torch.distributed as dist


@contextlib.contextmanager
def engine_frames():
    """Give a set that gets the name of each function of the engine or a Communicator that is entered."""
    names = set()

    def profile(frame, event, argument):
        if event == "call" and any(
            part in frame.f_code.co_filename
            for part in ("accel_plugins/engine/", "accel_plugins/ccl/", "/accel_shm/")
        ):
            names.add(frame.f_code.co_name)

    sys.setprofile(profile)
    try:
        yield names
    finally:
        sys.setprofile(None)


def everyday_calls(rank, size, group=None):
    ranks, mine = torch.arange(size, dtype=torch.float32), torch.tensor([float(rank)])
    dist.all_reduce(total := torch.ones(size), group=group)
    dist.all_reduce(total, group=group, async_op=True).wait()
    assert total.unique().tolist() == [size * size]
    dist.all_gather(parts := [torch.empty(1) for _ in ranks], mine, group)
    assert torch.equal(torch.cat(parts), ranks)
    dist.reduce_scatter(share := torch.empty(1), list(ranks.split(1)), group=group)
    assert share.item() == rank * size
    dist.all_to_all_single(mixed := torch.empty(size), ranks + 10 * rank, group=group)
    assert torch.equal(mixed, ranks * 10 + rank)
    dist.broadcast(copy := mine.clone(), 1, group)
    assert copy.item() == 1
    ring = [(dist.isend, mine, (rank + 1) % size), (dist.irecv, copy, (rank - 1) % size)]
    for work in dist.batch_isend_irecv([dist.P2POp(*each, group) for each in ring]):
        work.wait()
    assert copy.item() == (rank - 1) % size
