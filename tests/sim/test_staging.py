"""Device tensors on a backend that takes host memory: chunks, pinned buffers, and ranks that differ."""

import math
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from accel_plugins.api.capabilities import ALGORITHMS
from accel_plugins.engine.execution.route import Allocate, Copy, Exchange, FinishCopies, Start, StartCopies
from accel_plugins.engine.planning import forms, staging
from accel_plugins.engine.transport.declaration import Declaration
from accel_plugins.loading.registry import registry
from route_checker import BadRoute, check_routes, make_call
from sim_ranks import MINIMAL, in_sim_process, run_on_sim

#: With the chunks that `shrink_chunks` gives, every collective has over three, and a short last one.
COUNT = 3500


def shrink_chunks():
    staging.CHUNK_BYTES = staging._SHARE_BYTES = staging.LEAST_PINNED_BYTES = 1 << 10


def check_large_collectives(rank, size, device, count=COUNT, async_op=False):
    everyone = torch.randint(-99, 99, (size, size, count), generator=torch.manual_seed(0)).float()
    root, mine = size - 1, everyone[rank]

    def call(function, *arguments, **options):
        if work := function(*arguments, **options, async_op=async_op):
            work.wait()

    def new(values):
        return values.to(device, copy=True)

    def check(got, expected):
        assert torch.equal(got.cpu(), expected)

    call(dist.all_reduce, tensor := new(mine))
    check(tensor, everyone.sum(0))
    call(dist.all_reduce, tensor := new(mine), dist._make_nccl_premul_sum(0.5))
    check(tensor, everyone.sum(0) / 2)
    call(dist.reduce, tensor := new(mine), root, dist.ReduceOp.MAX)
    check(tensor, everyone.amax(0) if rank == root else mine)
    call(dist.broadcast, tensor := new(mine), root)
    check(tensor, everyone[root])
    call(dist.all_gather_into_tensor, (tensor := new(mine)).view(-1), tensor[rank])
    check(tensor, everyone.diagonal().T)
    call(dist.reduce_scatter_tensor, part := new(mine[0]), new(mine).view(-1))
    check(part, everyone.sum(0)[rank])
    call(dist.all_to_all_single, tensor, new(mine))
    check(tensor, everyone[:, rank])
    call(dist.gather, new(mine[0]), list(tensor) if rank == root else None, root)
    check(tensor, everyone[:, 0 if rank == root else rank])
    call(dist.scatter, part, list(new(mine)) if rank == root else None, root)
    check(part, everyone[root, rank])
    # The pairs' messages differ so much that the ranks have different numbers of chunks.
    lengths = [[count >> 2 * (source + 2 * target) for target in range(size)] for source in range(size)]
    lengths[0][1] = 0
    sent = [mine[peer, :length] for peer, length in enumerate(lengths[rank])]
    expected = [everyone[peer, rank, : lengths[peer][rank]] for peer in range(size)]
    call(dist.all_to_all, parts := [new(-each) for each in expected], [new(each) for each in sent])
    check(torch.cat([each.cpu() for each in parts]), torch.cat(expected))
    splits = [len(each) for each in expected], lengths[rank]
    call(dist.all_to_all_single, tensor := new(-torch.cat(expected)), new(torch.cat(sent)), *splits)
    check(tensor, torch.cat(expected))


@pytest.mark.parametrize(("size", "env"), [(3, {}), (2, MINIMAL)], ids=["streams", "no streams"])
def test_chunks_arrive_whole_whichever_ranks_have_their_tensors_on_a_device(size, env):
    def main(rank, size):
        shrink_chunks()
        check_large_collectives(rank, size, "sim", async_op=True)
        check_large_collectives(rank, size, "sim" if rank % 2 else "cpu")

    run_on_sim(main, size, "relay", env=env)


@pytest.mark.slow
def test_chunks_of_the_real_size_arrive_whole():
    def main(rank, size):
        check_large_collectives(rank, size, "sim" if rank else "cpu", staging.CHUNK_BYTES // 8 + 5)

    run_on_sim(main, 2, "relay")


@in_sim_process
def test_a_non_blocking_copy_uses_pinned_memory_only_when_its_stream_gets_there():
    gate, source, target = threading.Event(), torch.ones(4).pin_memory(), torch.zeros(4).pin_memory()
    tensor = torch.empty(4, device="sim")
    torch.sim.launch(lambda: gate.wait(60))
    target.copy_(tensor.copy_(source, non_blocking=True), non_blocking=True)
    source += 1
    assert target.tolist() == [0] * 4
    gate.set()
    torch.sim.synchronize()
    assert target.tolist() == [2] * 4


def test_a_device_with_streams_copies_each_chunk_through_one_of_two_pinned_buffers_without_blocking():
    def main(rank, size):
        def copy(target, source, non_blocking=False):
            if target.device != source.device:
                host = target if target.is_cpu else source
                assert non_blocking and host.is_pinned()
                buffers.append(host.untyped_storage().data_ptr())
            return original(target, source, non_blocking)

        shrink_chunks()
        tensor, buffers, original = torch.ones(COUNT).to("sim"), [], torch.Tensor.copy_
        with mock.patch.object(torch.Tensor, "copy_", copy):
            dist.all_reduce(tensor)
        assert (len(buffers), len(set(buffers))) == (2 * math.ceil(tensor.nbytes / (size << 10)), 2)

    run_on_sim(main, 2, "relay")


def relay_route(call, rank, size):
    declaration = Declaration(registry.find("relay"), rank, tuple(range(size)), size, torch.device("cpu"))
    return forms.plan(call, declaration, None)


def gigabyte_steps(op, device):
    return relay_route(make_call(op, 1, 4, 1 << 30, torch.uint8, device=device), 1, 4).steps


@pytest.mark.parametrize("size", [1, 2, 5, 12])
def test_the_routes_of_host_and_device_ranks_match_and_wait_for_their_copies(size):
    for op in ALGORITHMS:
        length = staging.CHUNK_BYTES // (1 if op in ("broadcast", "all_reduce", "reduce") else size) + 777
        devices = ["cpu" if rank % 3 == 1 else "cuda" for rank in range(size)]
        calls = [
            make_call(op, rank, size, length, torch.bfloat16, device=devices[rank]) for rank in range(size)
        ]
        routes = [relay_route(call, rank, size) for rank, call in enumerate(calls)]
        assert all("chunks" in route.chosen for route in routes)
        check_routes(routes, calls, transfer="independent")
    routes[0].steps.remove(FinishCopies())
    with pytest.raises(BadRoute, match="while a copy that it has started does"):
        check_routes(routes, calls, transfer="independent")


@pytest.mark.parametrize("op", ["all_reduce", "all_gather"])
def test_a_gigabyte_needs_little_host_memory_and_copies_go_on_beside_the_wire(op):
    steps = gigabyte_steps(op, "cuda")
    assert sum(step.buffer.length for step in steps if isinstance(step, Allocate)) <= 32 << 20
    unfinished = 0
    for step in steps:
        unfinished += isinstance(step, StartCopies) - isinstance(step, FinishCopies)
        assert unfinished == 1 or not isinstance(step, Exchange | Start)
    assert unfinished == 0


def test_chunks_cost_a_rank_with_host_tensors_no_more_copying():
    steps = gigabyte_steps("all_gather", "cpu")
    assert sum(step.target.length for step in steps if isinstance(step, Copy)) == 1 << 30
    assert not any(isinstance(step, Allocate) for step in steps)
