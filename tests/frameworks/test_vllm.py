"""The real vLLM's groups and parallel layers, under a platform plugin that it finds by entry point."""

import os
import socket
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from accel_plugins import SetupError, get_communicator
from vllm_ranks import run_on_platform

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not find_spec("vllm"), reason="vllm is not installed")]


def part_of(rank, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape) + 100 * rank


def check_communicator(communicator, rank):
    whole = part_of(0, 4, 3, 6) + part_of(1, 4, 3, 6)
    mine = part_of(rank, 4, 3, 6)
    assert communicator.all_reduce(mine).equal(whole) and mine.equal(part_of(rank, 4, 3, 6))
    for dim in (0, -1):
        assert communicator.reduce_scatter(mine, dim).equal(whole.chunk(2, dim)[rank])
        for sizes in ([1, whole.size(dim) - 1], [whole.size(dim), 0], None):
            parts = whole.split(sizes or whole.size(dim) // 2, dim)
            assert communicator.reduce_scatterv(mine, dim, sizes).equal(parts[rank])
            floats, integers = communicator.all_gatherv([parts[rank], parts[rank].long()], dim, sizes)
            assert floats.equal(whole) and integers.equal(whole.long())
    both = torch.cat([part_of(0, 4, 3, 6), part_of(1, 4, 3, 6)], -1)
    assert communicator.all_gather(mine).equal(both)
    gathered = communicator.gather(mine, dst=1)
    assert gathered.equal(both) if rank == 1 else gathered is None
    assert communicator.broadcast(part_of(rank, 2), src=1).equal(part_of(1, 2))
    if rank == 0:
        communicator.send(mine)
    else:
        assert communicator.recv(mine.shape, mine.dtype).equal(part_of(0, 4, 3, 6))
    ops = [(dist.irecv, theirs := torch.zeros(2)), (dist.isend, part_of(rank, 2))]
    communicator.batch_isend_irecv([SimpleNamespace(op=op, tensor=t, group_peer=1 - rank) for op, t in ops])
    assert theirs.equal(part_of(1 - rank, 2))


def check_tensor_parallel_layers():
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    up, down = ColumnParallelLinear(4, 6, bias=False), RowParallelLinear(6, 4, bias=False)
    for layer, weight in ((up, part_of(0, 6, 4)), (down, part_of(0, 4, 6))):
        layer.weight.weight_loader(layer.weight, weight)
    inputs = part_of(0, 3, 4)
    assert up.weight.shape == (3, 4)
    assert down(up(inputs)[0])[0].equal(inputs @ part_of(0, 6, 4).T @ part_of(0, 4, 6).T)


def check_pipeline(group, rank):
    if rank == 0:
        group.send_tensor_dict({"hidden": part_of(0, 2, 3), "step": 7})
    else:
        received = group.recv_tensor_dict()
        assert received["hidden"].equal(part_of(0, 2, 3)) and received["step"] == 7


def check_experts(group, rank):
    from vllm.forward_context import DPMetadata, override_forward_context

    counts, tokens = [1, 3], part_of(0, 4, 2)
    mine = tokens.split(counts)[rank]
    with override_forward_context(SimpleNamespace(dp_metadata=DPMetadata(torch.tensor(counts), counts))):
        states, weights, ids = group.dispatch(mine, mine / 2, mine.long())
        assert states.equal(tokens) and weights.equal(tokens / 2) and ids.equal(tokens.long())
        assert group.dispatch_router_logits(mine, -mine)[1].equal(-tokens)
        assert group.combine(states * (rank + 1)).equal(3 * mine)


def check_stateless_group(rank):
    from vllm.distributed import utils

    from accel_plugins.frameworks.vllm.communicator import DeviceCommunicator

    listener = socket.create_server(("127.0.0.1", 0))
    dist.broadcast(port := torch.tensor(listener.getsockname()[1]), 0)
    group = utils.stateless_init_torch_distributed_process_group(
        "127.0.0.1", port.item(), rank, 2, "shm", "elastic", listen_socket=None if rank else listener
    )
    assert type(get_communicator(group)).__name__ == "ShmCommunicator"
    communicator = DeviceCommunicator(group, device_group=group, global_ranks=[5, 3], global_world_size=8)
    check_communicator(communicator, rank)
    utils.stateless_destroy_torch_distributed_process_group(group)


def test_a_platform_plugin_gets_every_kind_of_parallelism(tmp_path):
    def main(rank, size):
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.distributed import parallel_state as state
        from vllm.platforms import current_platform

        with set_current_vllm_config(config := VllmConfig()):
            backend = current_platform.dist_backend
            state.init_distributed_environment(size, rank, os.environ["INIT_METHOD"], rank, backend)
            state.initialize_model_parallel(tensor_model_parallel_size=2)
            assert type(get_communicator(state.get_tp_group().device_group)).__name__ == "ShmCommunicator"
            check_communicator(state.get_tp_group().device_communicator, rank)
            check_tensor_parallel_layers()
            state.destroy_model_parallel()

            state.initialize_model_parallel(pipeline_model_parallel_size=2)
            check_pipeline(state.get_pp_group(), rank)
            state.destroy_model_parallel()

            config.parallel_config.data_parallel_size = 2
            config.parallel_config.enable_expert_parallel = True
            state.initialize_model_parallel()
            check_experts(state.get_ep_group(), rank)
            state.destroy_model_parallel()

            check_stateless_group(rank)
            state.destroy_distributed_environment()

    run_on_platform("shm", main, 2, tmp_path)


def start_with_graphs(rank, **sizes):
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import parallel_state as state

    with set_current_vllm_config(VllmConfig(compilation_config=CompilationConfig(cudagraph_mode="FULL"))):
        state.init_distributed_environment(
            2, rank, os.environ["INIT_METHOD"], rank, os.environ["ACME_BACKEND"]
        )
        state.initialize_model_parallel(**sizes)
    return state


def test_collectives_are_captured_into_a_graph_and_replayed(tmp_path):
    def main(rank, size):
        from vllm.distributed.device_communicators.xpu_communicator import XpuCommunicator

        state, device = start_with_graphs(rank, tensor_model_parallel_size=2), torch.device("sim", rank)
        group, given = state.get_tp_group(), part_of(rank, 4, 2).to(device)
        ours = vars(type(group.device_communicator))
        assert not [name for name in vars(XpuCommunicator) if name[0] != "_" and name not in ours]

        def forward():
            return group.all_gather(group.reduce_scatter(group.all_reduce(given), 0), 0)

        # As vLLM's runner for XPU does.
        torch.cuda.Stream, torch.cuda.stream = torch.Stream, torch.sim.stream
        torch.cuda.current_stream = torch.sim.current_stream
        forward()
        with state.graph_capture(device) as context, torch.sim.graph(context.stream) as graph:
            result = forward()
        for step in (1, 2):
            given.copy_(part_of(rank + step, 4, 2))
            graph.replay()
            assert result.cpu().equal(2 * (part_of(step, 4, 2) + part_of(step + 1, 4, 2)))

    run_on_platform("simccl", main, 2, tmp_path, ACME_HAS_GRAPHS="1")


@pytest.mark.parametrize(("backend", "words"), [("acme", "'acme'"), ("simccl", "'simccl' between islands")])
def test_a_backend_that_no_graph_can_hold_names_the_flag_at_the_start(backend, words, tmp_path):
    def main(rank, size):
        if backend == "simccl":
            os.environ["ACCEL_PLUGINS_ISLAND"] = str(rank)
        start_with_graphs(rank, pipeline_model_parallel_size=2).destroy_model_parallel()  # outside the graphs
        with pytest.raises(SetupError, match=f"{words}. Pass --enforce-eager"):
            start_with_graphs(rank, tensor_model_parallel_size=2)

    run_on_platform(backend, main, 2, tmp_path, ACME_HAS_GRAPHS="1")
