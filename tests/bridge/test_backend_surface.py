"""Every member of torch's ``Backend`` works, or refuses clearly."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, ErrorType

import accel_plugins
from accel_plugins.bridge import estimates
from ranks import UNCHECKED, run_ranks
from timing import shorten_timeout
from toy_backends import TransferOnly, store, toy

CPU = torch.device("cpu")


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(CPU)


def one():
    return torch.ones(1)


def _arguments():
    """For each method, what to call it with in a group of one rank, in the order of the calls."""
    from torch._C import _distributed_c10d as c10d

    return {
        **dict.fromkeys(["rank", "size", "name", "_get_backend_name", "get_error", "memory_stats"], ()),
        **dict.fromkeys(["_set_sequence_number_for_group", "_get_sequence_number_for_group"], ()),
        **dict.fromkeys(
            ["_wait_for_pending_works", "_enable_collectives_timing", "get_reconfigure_handle"], ()
        ),
        **dict.fromkeys(["broadcast", "allreduce", "allreduce_coalesced", "reduce"], ([one()],)),
        **dict.fromkeys(["allgather", "allgather_coalesced", "gather"], ([[one()]], [one()])),
        **dict.fromkeys(["scatter", "reduce_scatter"], ([one()], [[one()]])),
        **dict.fromkeys(["all_gather_single", "_allgather_base", "gather_single"], (one(), one())),
        **dict.fromkeys(
            ["gather_into_tensor", "reduce_scatter_single", "_reduce_scatter_base"], (one(), one())
        ),
        **dict.fromkeys(["all_to_all_single", "alltoall_base"], (one(), one(), [], [])),
        **dict.fromkeys(
            ["all_gather_single_coalesced", "reduce_scatter_single_coalesced"], ([one()], [one()])
        ),
        **dict.fromkeys(["_start_time_estimate", "_end_time_estimate"], ()),
        "alltoall": ([one()], [one()]),
        "allreduce_sparse": ([one().to_sparse()],),
        "send": ([one()], 0, 0),
        "recv": ([one()], 0, 0),
        "recv_anysource": ([one()], 0),
        "barrier": (c10d.BarrierOptions(),),
        "monitored_barrier": (timedelta(seconds=9),),
        **dict.fromkeys(["_start_coalescing", "_end_coalescing", "new_window", "suspend", "resume"], ()),
        **dict.fromkeys(["set_timeout", "_add_ephemeral_timeout"], (timedelta(seconds=9),)),
        **dict.fromkeys(["eager_connect_single_device", "supports_tensor_alloc"], (CPU,)),
        "setUsePgForSymmMemRendezvous": (False,),
        "_set_group_uid": ("name",),
        "_register_on_completion_hook": (print,),
        "register_abort_hook": (1, print),
        "unregister_abort_hook": (1,),
        "allocate_tensor": (1, {"dtype": torch.float32, "device": CPU}),
        "shrink": ([0],),
        "reconfigure": (c10d.ReconfigureOptions(),) if hasattr(c10d, "ReconfigureOptions") else (),
        "merge": (dist.HashStore(), Backend.Options("shm"), 0, 1) if hasattr(Backend, "merge") else (),
        "split": (dist.HashStore(), [0], Backend.Options("shm")) if hasattr(Backend, "split") else (),
        **dict.fromkeys(["shutdown", "abort"], ()),
    }


def test_every_member_works_or_refuses_clearly():
    def main(rank, size):
        backend, calls, refused = backend_of(), _arguments(), {}
        members = {
            name: each for name, each in vars(Backend).items() if not name.startswith(("__", "_pybind"))
        }
        properties = [name for name, each in members.items() if isinstance(each, property)]
        assert not members.keys() - {*calls, *properties, "Options"}, (
            "torch has new members. Serve or refuse them"
        )
        for name in [*properties, *(name for name in calls if name in members)]:
            try:
                answer = getattr(backend, name)
                if name in calls:
                    keywords = calls[name][-1] if name == "allocate_tensor" else {}
                    answer = answer(*calls[name][: -1 if keywords else None], **keywords)
                isinstance(answer, dist.Work) and answer.wait()
            except (RuntimeError, ValueError) as error:
                assert "shm" in str(error) and not isinstance(error, RecursionError), (name, error)
                refused[name] = str(error)
        return set(refused)

    assert run_ranks(main, 1, "shm")[0] <= {
        *("shrink", "reconfigure"),  # their arguments here leave no rank
        *("_start_time_estimate", "_end_time_estimate"),  # there is no cost model
        *("mem_allocator", "_register_on_completion_hook", "_enable_collectives_timing"),
        *("_add_ephemeral_timeout", "recv_anysource"),
    }


def test_get_error_tells_the_kinds_apart_and_abort_hooks_run_first():
    class Faulty(TransferOnly):
        def transfer(self, sends, recvs):
            raise OSError("link down")

    def main(rank, size):
        groups = dist.new_group(), dist.new_group(backend="toy"), dist.new_group()
        shorten_timeout(groups[0], 0.5)
        hooks, kinds = [], []
        if rank == 1:
            store().wait(["2 failed"])
            groups[2].abort()
            return store().wait(["done"])
        for group in groups:
            backend = backend_of(group)
            owner = group if hasattr(group, "register_abort_hook") else backend
            owner.register_abort_hook(1, lambda backend=backend: hooks.append(backend.get_error()))
            owner.register_abort_hook(2, lambda: hooks.append("unregistered"))
            owner.unregister_abort_hook(2)
            assert backend.get_error() == ErrorType.SUCCESS
        for group in groups:
            with pytest.raises(dist.DistBackendError):
                dist.barrier(group)
            kinds.append(backend_of(group).get_error())
            store().set(f"{len(kinds)} failed", "")
        assert hooks == kinds == [ErrorType.TIMEOUT, ErrorType.COMM_ERROR, ErrorType.REMOTE_ERROR]
        return store().set("done", "")

    run_ranks(main, 2, "shm", plugins=[toy(Faulty)])


@pytest.mark.parametrize("name", ["shm", "relay"])
def test_suspend_gives_back_what_the_communicators_hold_and_resume_connects_again(name):
    def main(rank, size):
        backend, received = backend_of(), dist.irecv(one(), 1 - rank)
        with pytest.raises(RuntimeError, match="a message is pending"):
            backend.suspend()
        with pytest.raises(RuntimeError, match="not suspended"):
            backend.resume()
        dist.barrier(), dist.send(one(), 1 - rank), received.wait()
        for _ in range(2):
            descriptors = len(os.listdir("/proc/self/fd"))
            dist.all_reduce(value := one(), async_op=True)
            backend.suspend()
            assert (value.item(), backend.memory_stats()) == (2, {"suspended": 1})
            assert len(os.listdir("/proc/self/fd")) < descriptors
            with pytest.raises(dist.DistBackendError, match="Call resume"):
                dist.barrier()
            backend.resume()
        work = dist.all_reduce(value, async_op=True)
        assert work.get_future().wait()[0].item() == 4 and work.is_completed()

    run_ranks(main, 2, name)


@pytest.mark.filterwarnings("ignore:.*_set_pg_timeout")
def test_frameworks_can_shorten_a_timeout():
    def main(rank, size):
        if rank == 1:
            return store().wait(["done"])
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.2 s"):
            dist.barrier()
        return store().set("done", "")

    run_ranks(main, 2, "relay")


def test_a_time_estimate_comes_from_the_cost_model_and_sends_nothing():
    def main(rank, size):
        with pytest.raises(NotImplementedError), dist._time_estimator(device=CPU):
            pass
        asked = []
        estimates.cost_models["toy", "cpu"] = lambda *question: asked.append(question) or 0.25
        with dist._time_estimator(device=CPU) as estimate:
            dist.all_reduce(value := torch.ones(10))
            dist.gather(value, [value, value] if rank == 0 else None, 0)
        assert asked == [("all_reduce", 40, 2, 1), ("all_gather_into_tensor", 80, 2, 1)]
        assert estimate.estimated_time == 500_000 and not accel_plugins.get_communicator().batches
        dist.all_reduce(value)
        assert value[0] == 2

    run_ranks(main, 2, "toy", plugins=[toy()])


@pytest.mark.skipif(
    not hasattr(dist.ProcessGroup, "split_group"), reason="this torch can't split a CPU group"
)
def test_a_split_gets_its_own_options_or_else_its_parents():
    def main(rank, size):
        class Lanes(Backend.Options):
            lanes = 4

        parent, options = dist.new_group(pg_options={"lanes": 2}), Lanes("shm")
        given, inherited = parent.split_group([0], opts=options), parent.split_group([0], group_name="other")
        assert accel_plugins.get_communicator(given).group.pg_options is options
        assert accel_plugins.get_communicator(inherited).group.pg_options == {"lanes": 2}

    run_ranks(main, 1, "shm")


def test_a_communicator_is_told_about_the_call_only_if_it_asks():
    class Curious(TransferOnly):
        calls = []

        def transfer(self, sends, recvs, *, call):
            self.calls.append((call.name, call.sequence_number, call.timeout))
            return super().transfer(sends, recvs)

        def barrier(self, *arguments, **anything):
            self.calls.append((arguments, anything))

    def main(rank, size):
        dist.barrier(), dist.broadcast(one(), 0)
        dist.recv(one(), 0) if rank else dist.send(one(), 1)
        return Curious.calls

    plugin = toy(Curious, ops={"barrier": accel_plugins.Support()})
    assert run_ranks(main, 2, "toy", plugins=[plugin], env=UNCHECKED)[0] == [
        ((), {}),
        ("broadcast", 2, 60),
        ("send", 1, 60),
    ]
