"""Ranks whose calls differ get an error, with no variable, and two ways of writing one call are one call."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from every_backend import ALL, GENERATED, HOST_DRIVEN, on, run_on
from losing_ranks import meet
from ranks import UNCHECKED, run_ranks
from toy_backends import store, toy

#: The words that tell the two ranks' calls apart, and the call.
DIFFERENCES = {
    "op": (
        "SUM",
        "MAX",
        lambda ones, rank: dist.all_reduce(ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank]),
    ),
    "dtype": ("float32", "int32", lambda ones, rank: dist.broadcast(ones(4).int() if rank else ones(4), 0)),
    "root": ("root=0", "root=1", lambda ones, rank: dist.broadcast(ones(4), rank)),
    "size": (r"\[4\]", r"\[9004\]", lambda ones, rank: dist.broadcast(ones(4 + 9000 * rank), 0)),
    "splits": (
        r"\[1, 1\]",
        r"\[2, 1\]",
        lambda ones, rank: dist.all_to_all_single(ones(2 + rank), ones(2), [1 + rank, 1]),
    ),
}


@on(*HOST_DRIVEN)
def test_where_the_host_drives_the_error_comes_before_the_call_returns_and_spoils_no_later_one(kind):
    def main(rank, device):
        def ones(count):
            return made.append(torch.ones(count, device=device)) or made[-1]

        made = []
        for first, second, call in [*DIFFERENCES.values()] * 2:
            with pytest.raises(dist.DistBackendError, match=f"rank 0: .*{first}.*\n  rank 1: .*{second}"):
                call(ones, rank)
            dist.all_reduce(hundreds := torch.full([4], 100.0, device=device))
            assert hundreds.tolist() == [200] * 4
        assert all(each.cpu().eq(1).all() for each in made)

    run_on(kind, main)


@on(*GENERATED)
@pytest.mark.parametrize("in_batch", [False, True])
def test_a_receive_of_another_size_or_dtype_is_an_error(kind, in_batch):
    def main(rank, device):
        buffers = [torch.zeros(2), torch.zeros(4).int(), torch.zeros(0), torch.zeros(9000)]
        for number, (buffer, group) in enumerate([(each, dist.new_group()) for each in buffers]):
            if rank == 0:
                for _ in range(1 + in_batch):
                    dist.isend(torch.ones(4, device=device), 1, group)
            else:
                ops = [dist.P2POp(dist.irecv, buffer.to(device), 0, group)]
                ops += [dist.P2POp(dist.irecv, torch.ones(4, device=device), 0, group)] * in_batch
                with pytest.raises(dist.DistBackendError, match=r"rank 0 sent float32\[4\], but the receive"):
                    for work in dist.batch_isend_irecv(ops):
                        work.wait()
            meet(f"failed{number}", rank, range(2))
            group.abort()

    run_on(kind, main)


def test_a_receive_from_any_source_takes_its_own_senders_data_and_is_compared():
    def main(rank, size):
        if rank:
            for count in (1, 2):
                dist.send(torch.full([5], 10.0 * rank + count), 0, tag=3)
            store().wait(["received"])
            rank == 2 and dist.isend(torch.ones(6), 0)
        else:
            tensors = [torch.zeros(5) for _ in range(4)]
            works = [dist.irecv(tensors[0], 1, tag=3), *(dist.irecv(each, tag=3) for each in tensors[1:])]
            sources = [work.wait() and work._source_rank() for work in works]
            assert [int(each[0]) // 10 for each in tensors] == sources
            assert sorted(each[4].item() for each in tensors) == [11, 12, 21, 22]
            store().set("received", "")
            with pytest.raises(dist.DistBackendError, match=r"rank 2 sent float32\[6\]"):
                dist.recv(torch.zeros(5))
        meet("done", rank, range(size))

    run_ranks(main, 3, "toy", plugins=[toy(tags=True, any_source=True, independent_p2p=True)])


@pytest.mark.parametrize("size", [2, 3])
def test_a_small_collectives_data_travels_with_the_comparison(size):
    def main(rank, size):
        batches = accel_plugins.get_communicator().batches
        dist.all_reduce(total := torch.full([100], rank + 1.0))
        dist.all_gather_into_tensor(ranks := torch.empty(size), torch.full([1], float(rank)))
        assert len(batches) == 2 and ranks.tolist() == [*range(size)]
        # Only rank 0's part for rank 1 is too large, so the others' data has travelled in vain.
        counts = [
            [9000 if (source, target) == (0, 1) else 2 for target in range(size)] for source in range(size)
        ]
        expected = [row[rank] for row in counts]
        output, input = torch.empty(sum(expected)), torch.full([sum(counts[rank])], float(rank))
        dist.all_to_all_single(output, input, expected, counts[rank])
        assert [part.unique().item() for part in output.split(expected)] == [*range(size)]
        return total.unique().item()

    assert run_ranks(main, size, "toy", plugins=[toy()]) == [size * (size + 1) / 2] * size


def test_the_variable_turns_the_comparison_off_and_must_be_alike_on_all_ranks():
    def main(rank, size):
        batches = accel_plugins.get_communicator().batches
        dist.broadcast(torch.ones(1), 0)
        os.environ["ACCEL_PLUGINS_CHECK"] = str(rank)
        with pytest.raises(accel_plugins.SetupError, match="ACCEL_PLUGINS_CHECK alike"):
            dist.new_group()
        return batches

    assert run_ranks(main, 2, "toy", plugins=[toy()], env=UNCHECKED) == [[([4], [])], [([], [4])]]


def write_one_call_in_two_ways(rank, device, size=4):
    def numbered(count):
        return torch.full([count], float(rank), device=device)

    for count in (1, 3000):
        output, splits = numbered(size * count), [[count] * size] * 2 if rank == 1 else []
        if rank == 2:
            dist.all_to_all([*output.chunk(size)], [*numbered(size * count).chunk(size)])
        else:
            dist.all_to_all_single(output, numbered(size * count), *splits)
        assert output[::count].tolist() == [*range(size)]
        dist.all_to_all_single(output := numbered(size * count), numbered(size * count), *splits)
        assert output[::count].tolist() == [*range(size)]

        # Only the last rank's parts differ: it sends itself more.
        splits = [[count] * (size - 1) + [2 * count]] * 2 if rank == size - 1 else []
        length = (size + bool(splits)) * count
        dist.all_to_all_single(output := numbered(length), numbered(length), *splits)
        assert output[::count].tolist()[:size] == [*range(size)]

        output = numbered(size * count)
        dist.all_gather([*output.chunk(size)], numbered(count)) if rank else dist.all_gather_into_tensor(
            output, numbered(count)
        )
        assert output[::count].tolist() == [*range(size)]
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("kind", "env"),
    [
        *((kind, {}) for kind in ALL if "Python" not in kind),
        *((kind, UNCHECKED) for kind in ("ccl", "transport")),
    ],
    ids=str,
)
def test_two_ways_of_writing_a_call_are_one_call(kind, env):
    run_on(kind, write_one_call_in_two_ways, 4, env=env)


@pytest.mark.parametrize("difference", ["op", "root"])
def test_on_a_stream_the_error_comes_soon_after_the_call(difference):
    first, second, call = DIFFERENCES[difference]

    def main(rank, device):
        backend = dist.group.WORLD._get_backend(torch.device(device))
        call(lambda count: torch.ones(count, device=device), rank)
        while backend.get_error().name == "SUCCESS":
            time.sleep(0.01)
        with pytest.raises(dist.DistBackendError, match=f"rank 0: .*{first}.*\n  rank 1: .*{second}"):
            dist.barrier()

    run_on("simccl", main, group_timeout=3600)


def test_on_a_stream_the_error_comes_at_destroy_at_the_latest_and_no_call_waits_for_a_peer():
    def main(rank, device):
        dist.all_reduce(torch.ones(1, device=device))
        rank and store().wait(["queued"])
        DIFFERENCES["op"][2](lambda count: torch.ones(count, device=device), rank % 2)
        store().set("queued", "")
        torch.accelerator.synchronize()
        with pytest.raises(dist.DistBackendError, match=r"sequence number 2, which had been queued"):
            dist.destroy_process_group()
        return dist.is_initialized()

    assert run_on("simccl", main, 3) == [False] * 3
