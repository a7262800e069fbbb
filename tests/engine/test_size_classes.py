"""One plan serves all calls whose sizes are alike."""

import random

import pytest
import torch
import torch.distributed as dist

from accel_plugins.engine.planning import forms
from every_backend import on, run_on

SIZE = 3


def calls_of_size(length, rank, device, draw):
    def part(source, count=length):
        return (torch.arange(count, device=device) % 251 + source).float()

    total = part(rank)
    dist.all_reduce(total)
    assert torch.equal(total, SIZE * part(1))
    whole = torch.zeros(SIZE * length, device=device)
    dist.all_gather_into_tensor(whole, whole.chunk(SIZE)[rank].copy_(part(rank)), async_op=True).wait()
    assert torch.equal(whole, torch.cat([*map(part, range(SIZE))]))
    dist.reduce_scatter_tensor(total, whole, dist.ReduceOp.AVG)
    assert torch.equal(total, part(rank))
    counts = [[draw.randint(0, length) for _ in range(SIZE)] for _ in range(SIZE)]
    sent, expected = counts[rank], [row[rank] for row in counts]
    output = torch.empty(sum(expected), device=device)
    dist.all_to_all_single(output, torch.cat([part(rank, each) for each in sent]), expected, sent)
    assert torch.equal(output, torch.cat([part(*each) for each in enumerate(expected)]))
    pieces = [part(rank, 1 + length % 7), part(rank, 3), part(rank, 1 + length % 5)]
    with dist._coalescing_manager():
        for piece in pieces:
            dist.all_reduce(piece)
    assert all(torch.equal(piece, SIZE * part(1, len(piece))) for piece in pieces)


@on("shm", "shm in Python", "relay", "islands", "transport", "ccl", "simccl")
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_every_size_is_right_on_both_sides_of_a_class_border(kind):
    def main(rank, device):
        draw = random.Random(5)
        for power in range(1, 19, 2):
            for length in (1 << power, (1 << power) + 1, draw.randint(1 << power, 2 << power)):
                calls_of_size(length, rank, device, draw)

    run_on(kind, main, SIZE)


@on("shm", "shm in Python", "transport", "ccl")
def test_new_sizes_and_new_splits_are_not_planned(kind):
    def main(rank, device):
        def step(length):
            dist.all_reduce(torch.ones(length))
            dist.all_gather_into_tensor(torch.empty(2 * length), torch.ones(length))
            splits = [length, length // 3] if rank == 0 else [length // 3, length]
            dist.all_to_all_single(torch.empty(sum(splits)), torch.ones(sum(splits)), splits, splits)

        step(600)
        planned, plan = [], forms.plan
        forms.plan = lambda call, *others: planned.append(call) or plan(call, *others)
        for length in range(601, 700):
            step(length)
        assert not planned
        step(5000)
        assert planned

    run_on(kind, main)
