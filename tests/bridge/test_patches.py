"""Each patch's fault, shown on an unpatched torch. A failure here means that the patch can go."""

import faulthandler
import os
import signal
import types
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp, distributed_c10d

import accel_plugins
from accel_plugins.bridge import patches
from accel_plugins.bridge.futures import OrderedFuture
from accel_plugins.bridge.release import bridge_name
from accel_plugins.support import torch_internals
from ranks import IN_PYTHON, run_ranks
from toy_backends import init, toy

FAULTS = {}


def fault_of(patch):
    return lambda show: FAULTS.setdefault(patch, show)


@fault_of("works:see_through_holders")
def _():
    work = dist.all_reduce(torch.ones(1), async_op=True)
    return work.wait() and not isinstance(work.get_future(), OrderedFuture)


@fault_of("group_methods:forward_gather_single")
def _():
    with pytest.raises(RuntimeError, match="does not support"):
        dist.group.WORLD.gather_single(torch.ones(1), torch.ones(1))
    return True


@fault_of("group_methods:guard_split_group")
def _():
    if not (child := os.fork()):
        faulthandler.disable()
        dist.group.WORLD._get_backend(torch.device("cpu")).target.split = lambda *_: None
        dist.group.WORLD.split_group([0])
        os._exit(0)
    return os.waitpid(child, 0)[1] & 0x7F == signal.SIGSEGV


@fault_of("profiling:add_ranges")
def _():
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1), async_op=True).wait()
    return not any(
        event.name.endswith(":all_reduce") and "::" not in event.name for event in profile.events()
    )


@fault_of("profiling:take_completion_hooks")
def _():
    with pytest.raises(TypeError, match="No constructor"):
        torch._C._distributed_c10d.WorkInfo()
    return True


@fault_of("names:name_our_backends")
def _():
    return dist.group.WORLD._get_backend_name() == "custom"


@fault_of("names:place_tensors_without_shards")
def _():
    from torch.distributed._shard import sharded_tensor

    tensor = sharded_tensor.init_from_local_shards(
        [sharded_tensor.Shard.from_tensor_and_offsets(torch.ones(1), [0], 0)], 1
    )
    tensor.local_shards().clear()
    try:
        return tensor.device.type == "cuda"
    except (AssertionError, RuntimeError) as error:
        return "CUDA" in str(error) or "NVIDIA" in str(error)


@fault_of("lazy_bits:pass_to_engine")
def _():
    dist.all_gather_into_tensor(output := torch._neg_view(torch.zeros(1)), torch.ones(1))
    return output.item() == 0


@fault_of("fused_operators:add_kernels")
def _():
    import torch.distributed._symmetric_memory

    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.ops.symm_mem.fused_matmul_reduce_scatter(torch.eye(1), torch.eye(1), "sum", 0, "0")
    return True


@fault_of("coalescing:keep_to_their_threads")
def _():
    with dist._coalescing_manager(), ThreadPoolExecutor(1) as pool:
        pool.submit(dist.all_gather_into_tensor, output := torch.zeros(1), torch.ones(1)).result()
        return output.item() == 0


@fault_of("default_backend:hide_our_names")
def _():
    dist.Backend._plugins = dict(dist.Backend._plugins.items())
    return dist.new_group(backend="cpu:gloo").name() != "gloo"


@fault_of("default_backend:set_for_vendors")
def _():
    dist.Backend.register_backend(
        "theirs", lambda store, rank, size, _: dist.ProcessGroupGloo(store, rank, size), devices=["cpu"]
    )
    return dist.new_group(backend="cpu:theirs").name() != "custom"


@fault_of("standalone:answer_for_groups")
def _():
    group = accel_plugins.create_group("gloo", store=dist.HashStore(), rank=0, size=1)
    with pytest.raises(ValueError, match="not registered"):
        P2POp(dist.isend, torch.ones(1), group=group, group_peer=0)
    return True


@fault_of("timeouts:reach_our_backends")
def _():
    with pytest.warns(UserWarning, match="only supported for either nccl or gloo"):
        distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    return True


@fault_of("symmetric_memory:register_on_first_use")
def _():
    import torch.distributed._symmetric_memory as symm_mem

    with pytest.raises(RuntimeError, match="does not support device type cpu"):
        symm_mem.empty(1)
    return True


@fault_of("symmetric_memory:add_reductions")
def _():
    import torch.distributed._symmetric_memory

    with pytest.raises(NotImplementedError, match="'CPU' backend"):
        torch.ops.symm_mem.one_shot_all_reduce(torch.ones(1), "sum", "0")
    return True


@pytest.mark.parametrize("patch", FAULTS)
def test_torch_still_has_the_fault(patch):
    if not patches.PATCHES[patch].is_needed:
        pytest.skip("this release needs no such patch")
    if patch == "default_backend:set_for_vendors" and bridge_name() == "Python":
        pytest.skip("only torch-npu's copy of torch has this fault here; see test_beside_vendors.py")
    if patch == "group_methods:guard_split_group" and torch.__version__ >= "2.16":
        pytest.skip("only the copying of options is left here; see test_backend_surface.py")

    def main(rank, size):
        apply = patches.apply
        patches.apply = lambda name: name == patch or apply(name)
        init("shm", rank, size)
        return FAULTS[patch]()

    assert run_ranks(main, 1, env=IN_PYTHON) == [True]


def test_every_patch_has_its_fault_shown():
    shown_elsewhere = {
        "device_module:supply_streams",  # test_young_devices.py
        "bound_device:keep_from_other_backends",  # test_bound_device.py
        "shrinking:keep_devices_and_ranks",  # test_shrink.py
        "reconfiguring:let_rank_and_size_change",  # test_reconfigure.py
        "replacement:redirect_requests",  # tests/frameworks/test_replace.py
        "replacement:allow_monitored_barrier",
        "recorder:add_to_dumps",  # tests/frameworks/test_torch_dumps.py
    }
    assert FAULTS.keys() | shown_elsewhere == patches.PATCHES.keys()


def test_this_release_has_the_private_names_that_the_sdk_looks_for():
    assert not [line for line in torch_internals.missing() if "_swap_data_ptr_" not in line]


def test_without_those_names_the_backends_still_work_and_doctor_can_say_what_is_lost():
    def main(rank, size):
        from accel_plugins.support import torch_internals

        torch_internals.find = lambda name: None
        init("shm", rank, size)
        dist.all_reduce(value := torch.ones(1))
        assert dist.all_reduce(value, async_op=True).get_future().wait()[0].item() == 4
        return torch_internals.missing()

    assert any("_FrameExecStrategy, so after a graph break" in line for line in run_ranks(main, 2)[0])


def renamed(function, name):
    code = function.__code__.replace(co_name=name)
    return types.FunctionType(code, dict(function.__globals__), argdefs=function.__defaults__)


def test_no_functions_name_matters():
    def main(rank, size):
        def batch_isend_irecv(p2p_op_list):
            """A user's own, which waits for each call."""
            for op in p2p_op_list:
                op.op(op.tensor, op.peer).wait()

        helper = getattr(
            distributed_c10d._new_process_group_helper,
            "__wrapped__",
            distributed_c10d._new_process_group_helper,
        )
        distributed_c10d._new_process_group_helper = renamed(helper, "_patched_helper")
        dist.batch_isend_irecv = renamed(dist.batch_isend_irecv, "_patched_batch")
        init("toy", rank, size)
        ops = [
            P2POp(dist.irecv, value := torch.zeros(1), 1 - rank),
            P2POp(dist.isend, torch.ones(1), 1 - rank),
        ]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        batch_isend_irecv(ops[:: 1 if rank else -1])
        assert value.item() == 1

    run_ranks(main, 2, plugins=[toy(supports_coalescing=False)])
