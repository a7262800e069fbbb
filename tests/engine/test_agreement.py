"""The comparison of the ranks' calls, in a group that is too large for every rank to see every header."""

import threading

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from ranks import run_ranks
from toy_backends import store, toy


def find_each_difference(rank, size):
    # Rank 1 only waits for the verdict, rank 0 speaks for it, and the last rank speaks for itself.
    for odd, others in [(0, r"rank 1 \(and 2-9\)"), (1, r"rank 0 \(and 2-9\)"), (9, r"rank 0 \(and 1-8\)")]:
        with pytest.raises(dist.DistBackendError, match=rf"{others}: all_reduce\(float32\[4\]") as caught:
            dist.all_reduce(torch.ones(100_000 if rank == odd else 4))
        assert f"rank {odd}: all_reduce(float32[100000]" in str(caught.value)
        expected = [1 + (rank == odd and peer == 5) for peer in range(size)]
        with pytest.raises(dist.DistBackendError, match="mismatch"):
            dist.all_to_all_single(torch.ones(sum(expected)), torch.ones(size), expected, [1] * size)
        splits = [1] * size if rank == odd else None
        dist.all_to_all_single(output := torch.empty(size), torch.full([size], float(rank)), splits, splits)
        assert output.tolist() == list(range(size))


def race_on_the_last_rank(rank, size):
    """There a callback starts the collective, while the others' programs do, ahead of their own callbacks."""
    release, is_last = threading.Event(), rank == size - 1
    rank == 0 and store().wait([f"attached {other}" for other in range(1, size)])
    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()

    def hold_back(_):  # on rank 0 the call may have ended already, and then this runs at once
        return threading.current_thread() is threading.main_thread() or release.wait()

    attached = first.then((lambda _: dist.all_reduce(torch.ones(1))) if is_last else hold_back)
    store().set(f"attached {rank}", "")
    with pytest.raises(RuntimeError, match="order depends on timing") as caught:
        attached.wait() if is_last else dist.all_reduce(torch.ones(1))
    release.set()
    assert f"rank {size - 1}: all_reduce(float32[1], op=SUM), from a callback" in str(caught.value)


@pytest.mark.slow
def test_a_larger_group_finds_any_ranks_difference_and_stays_in_step():
    run_ranks(find_each_difference, 10, "relay")


def test_a_larger_group_sends_a_few_short_messages_and_compares_origins():
    def main(rank, size):
        batches = accel_plugins.get_communicator().batches
        dist.all_reduce(torch.ones(0))
        assert 2 <= len(batches) <= 5 and {n for batch in batches for side in batch for n in side} == {16}
        race_on_the_last_rank(rank, size)

    run_ranks(main, 10, "toy", plugins=[toy(always_check=True)])
