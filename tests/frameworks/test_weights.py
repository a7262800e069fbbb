"""The transfer of weights that vLLM's engine, verl's and the example share."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from accel_plugins import create_group
from every_backend import on, run_on
from resources import resources
from toy_backends import store

BUCKET = 1000


def join(rank, size):
    timeout = timedelta(seconds=60)
    return create_group(dist.get_backend(), store=store(), rank=rank, size=size, timeout=timeout)


def awkward_weights(seed):
    values = torch.randn(1500, generator=torch.Generator().manual_seed(seed))
    return {
        "odd bytes": values[:3] > 0,
        "larger than a bucket": values.view(30, 50),
        "scalar": torch.tensor(seed),
        "empty": torch.zeros(0, 3),
        "half é": values[:77].bfloat16(),
        "transposed": values[:35].view(5, 7).T,
        "one of a stride": values[::9][:1],
        "parameter": torch.nn.Parameter(values[:250].double()),
    }


def assert_same(got, expected):
    assert list(got) == list(expected)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)


@on("shm", "transport", "ccl on sim", "quiet")
def test_each_round_arrives_whole(kind):
    def main(rank, device):
        from accel_plugins.frameworks.weights import load_weights, receive_weights, send_weights

        group = join(rank, 3)
        for seed, bucket in enumerate([BUCKET, 61, 1 << 20]):
            expected = awkward_weights(seed)
            if rank == 0:
                send_weights(group, ((name, each.to(device)) for name, each in expected.items()), bucket)
                continue
            if rank == 1:
                got = dict(receive_weights(group))
            else:
                got = {
                    name: torch.zeros(t.shape, dtype=t.dtype, device=device) for name, t in expected.items()
                }
                load_weights(group, got)
            assert_same(got, expected)
            assert {str(each.device) for each in got.values()} == {device}
        assert send_weights(group, []) is None if rank == 0 else not list(receive_weights(group))

    run_on(kind, main, 3)


@pytest.mark.slow
def test_shards_of_any_layout_are_gathered_and_a_lost_round_leaves_the_trainer_in_step():
    def main(rank, device):
        from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

        from accel_plugins.frameworks.weights import receive_weights, send_weights

        mesh = DeviceMesh("cpu", [[0, 1], [2, 3]])
        layouts = [(Replicate(), Shard(0)), (Shard(0), Replicate()), (Shard(0), Shard(1)), (Replicate(),) * 2]
        whole = {
            f"{layout} {rows}": (torch.arange(rows * 301.0).view(rows, 301), layout)
            for layout in layouts
            for rows in (0, 1, 5)
        }
        if rank == 4:
            weights = receive_weights(join(1, 2))
            next(weights), weights.close()
            return assert_same(dict(receive_weights(join(1, 2))), {n: t for n, (t, _) in whole.items()})
        sharded = [(name, distribute_tensor(t, mesh, layout)) for name, (t, layout) in whole.items()]
        if rank == 0:
            with pytest.raises(dist.DistBackendError):
                send_weights(join(0, 2), sharded, BUCKET)
        else:
            send_weights(None, sharded, BUCKET)
        return send_weights(None if rank else join(0, 2), sharded, BUCKET)

    run_on("shm", main, 5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shm", "transport"])
def test_extra_memory_is_bounded_by_the_bucket(kind):
    bucket, elements = 4 << 20, 32 << 20

    def kilobytes(field):
        with open("/proc/self/status") as status:
            return int(status.read().partition(field)[2].split()[0])

    def main(rank, device):
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard

        from accel_plugins.frameworks.weights import load_weights, send_weights

        mesh = DeviceMesh("cpu", [0, 1])
        group = None if rank == 1 else join(rank // 2, 2)

        def run_round(size):
            if rank == 2:
                weights = {name: torch.ones(size) for name in "ab"}
            else:
                shards = {name: torch.full([size // 2], 2.0 + rank) for name in "ab"}
                weights = {name: DTensor.from_local(each, mesh, [Shard(0)]) for name, each in shards.items()}
            with open("/proc/self/clear_refs", "w") as file:
                file.write("5")  # resets the peak
            before = kilobytes("VmRSS:")
            load_weights(group, weights) if rank == 2 else send_weights(group, weights.items(), bucket)
            extra = kilobytes("VmHWM:") - before
            assert rank < 2 or weights["b"][[0, size // 2 - 1, size // 2, -1]].tolist() == [2, 2, 3, 3]
            return extra << 10

        run_round(1 << 20)  # touches the code, and the backend's own buffers
        return run_round(elements)

    extra = run_on(kind, main, 3, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    assert max(extra) < 3 * bucket


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shm", "transport", "simccl", "quiet"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_within_a_round_is_an_error_and_yields_nothing_wrong(kind, victim):
    def main(rank, device):
        from accel_plugins.frameworks.weights import receive_weights, send_weights

        def source():
            for index in range(20):
                if (rank, index) == (victim, 5):
                    os.kill(os.getpid(), signal.SIGKILL)
                yield str(index), torch.full([BUCKET], index).to(device)

        group, start = join(rank, 2), time.monotonic()
        with pytest.raises(dist.DistBackendError):
            if rank == 0:
                send_weights(group, source(), BUCKET)
            for (_, got), (_, expected) in zip(receive_weights(group), source(), strict=True):
                assert got.equal(expected)
        assert time.monotonic() - start < 50, "it took the timeout"

    run_on(kind, main, may_die=[victim])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shm", "transport", "simccl"])
def test_a_mistake_on_one_side_is_named_there_and_ends_the_round_on_the_other(kind):
    def main(rank, device):
        from accel_plugins.frameworks.weights import load_weights, send_weights

        weight = torch.ones(2, 3, device=device)
        for sent, held, culprit, words in [
            ([("w", weight)], {}, 1, "'w' was sent, but the state dict has none"),
            ([("w", weight)], {"w": weight.double()}, 1, r"as torch.float32 \[2, 3\], but here it is"),
            ([("w", weight.T)], {"w": weight.T}, 1, "'w' is sharded or strided"),
            ({"w": weight}, {"w": weight}, 0, "pairs of a name and a tensor, but one is 'w'"),
        ]:
            group, start = join(rank, 2), time.monotonic()
            with pytest.raises(ValueError, match="rank 0 of the group sends"):
                load_weights(group, held) if rank == 0 else send_weights(group, [])
            kinds = (ValueError, TypeError) if rank == culprit else dist.DistBackendError
            with pytest.raises(kinds, match=words if rank == culprit else None):
                send_weights(group, sent) if rank == 0 else load_weights(group, held)
            assert time.monotonic() - start < 50, "it took the timeout"
        with pytest.raises(ValueError, match="bucket_bytes is 0"):
            send_weights(None, [], 0)

    run_on(kind, main)


@pytest.mark.slow
def test_a_new_group_for_each_round_leaks_nothing():
    def main(rank, device):
        from accel_plugins.frameworks.meeting import Host

        host, held = None if rank else Host("shm", "127.0.0.1", timedelta(seconds=60)), []
        for _ in range(8):
            dist.broadcast_object_list(post := [host and host.invite()])
            group = post[0].accept(1, 2) if rank else host.meet(post[0], 2)
            dist.barrier(group)
            group.shutdown()
            held.append(len(resources()))
        assert min(held[-3:]) <= max(held[:2])
        if host:
            with pytest.raises(dist.DistBackendError, match="only 1 of the 2 ranks of a shm group reached"):
                (host := Host("shm", "127.0.0.1", timedelta(seconds=1))).meet(host.invite(), 2)

    run_on("shm", main)
