"""A table's calls on a device's streams run in C++, in the order that Python would give them."""

import ctypes
import gc
import os
import pickle
import signal
import time
import weakref
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from accel_plugins import CclCommunicator, CclPlugin, CclTable
from losing_ranks import meet
from python_frames import engine_frames
from ranks import COMPILED, UNCHECKED
from sim_ranks import NARROW, run_on_sim
from timing import shorten_timeout
from toy_backends import init, store

pytestmark = pytest.mark.skipif(
    not hasattr(torch.Stream, "is_capturing"), reason="on a device the compiled path needs torch 2.12"
)


@pytest.fixture
def run(build_library):
    """Call ``main(rank)`` on two ranks, which have made a call of each kind."""

    def run(main, *, hooks=(), fields=(), schedule="lazy", **options):
        def in_rank(rank, size):
            from streamed_backend import Library, Streamed

            members = {"table": replace(Library.table, **dict(fields)), **dict(hooks)}
            members = {"name": "tabled", "communicator": type("Table", (Library,), members)}
            accel_plugins.register(type("Tabled", (Streamed,), members))
            init("tabled", rank, size)
            for _ in range(2):
                each_kind_of_call(rank)
            meet("ready", rank, range(size))
            return main(rank)

        env = {"STREAMED_LIBRARY": build_library("streamed"), "ACCEL_PLUGINS_SIM_SCHEDULE": schedule}
        env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "2"
        return run_on_sim(in_rank, 2, env=COMPILED | env, **options)

    return run


def full(value, count=4):
    return torch.full([count], float(value), device="sim")


def each_kind_of_call(rank):
    dist.all_reduce(total := full(1))
    dist.all_reduce(total, async_op=True).wait()
    dist.all_gather_into_tensor(gathered := full(0, 8), full(rank))
    dist.reduce_scatter_tensor(share := full(0), gathered)
    dist.all_to_all_single(mixed := full(0), full(rank))
    dist.broadcast(copy := full(rank + 5), 1)
    pair = [dist.P2POp(dist.isend, full(rank), 1 - rank), dist.P2POp(dist.irecv, other := full(9), 1 - rank)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    results = [each.tolist() for each in (total, share, mixed, copy, other)]
    assert results == [[4] * 4, [2 * rank] * 4, [0, 0, 1, 1], [6] * 4, [1 - rank] * 4]


@pytest.mark.parametrize(("is_fixed", "expected"), [(True, set()), (False, {"stream", "_calls", "<lambda>"})])
def test_a_planned_call_runs_no_python_but_for_a_stream_that_is_not_fixed(run, is_fixed, expected):
    def main(rank):
        with engine_frames() as frames:
            each_kind_of_call(rank)
        assert frames == expected

    run(main, fields={"fixed_streams": is_fixed})


@pytest.mark.parametrize("schedule", ["lazy", "side_first"])
def test_calls_keep_their_order_as_they_change_streams_and_paths(run, schedule):
    def main(rank):
        streams = [torch.Stream("sim") for _ in range(3)]
        total, works = torch.ones(2, 2, device="sim"), []
        torch.accelerator.synchronize()
        for step in range(24):
            # C++ leaves a transposed tensor to Python. Each rank has it at other times.
            view = total.t() if step % (3 + rank) == 2 else total
            op = dist.ReduceOp.SUM if step % 6 else dist.ReduceOp.AVG
            with streams[step % 3]:
                works.append(dist.all_reduce(view, op, async_op=step % 4 > 1))
        works[-1].wait()
        assert total.flatten().tolist() == [2**20] * 4
        torch.accelerator.synchronize()
        assert all(work.is_completed() for work in works if work)

    run(main, schedule=schedule)


@pytest.mark.parametrize("schedule", ["lazy", "side_first"])
@pytest.mark.parametrize("way", ["wait", "timed wait", "future"])
def test_a_call_follows_its_producer_and_a_consumer_on_another_stream_follows_the_call(run, schedule, way):
    def main(rank):
        work = dist.all_reduce(total := full(1).mul_(3), async_op=True)
        with torch.Stream("sim"):
            if way == "future":
                total = work.get_future().then(lambda done: done.value()[0].clone()).wait()
            else:
                work.wait(None if way == "wait" else dist.default_pg_timeout)
            assert (total + 1).tolist() == [7] * 4

    run(main, schedule=schedule)


@pytest.mark.parametrize("how", ["dropped", "resized"])
def test_an_input_that_is_freed_in_flight_is_not_reused(run, how):
    def main(rank):
        work = dist.all_gather_into_tensor(gathered := full(0, 8), input := full(rank + 1), async_op=True)
        if how == "resized":
            input.untyped_storage().resize_(0)
        del input
        full(99).tolist()
        work.wait()
        assert gathered.tolist() == [1] * 4 + [2] * 4

    run(main)


def test_an_output_that_is_resized_in_flight_is_an_error_unless_its_future_was_taken(run):
    def main(rank):
        work = dist.all_reduce(total := full(1), async_op=True)
        total.untyped_storage().resize_(64)
        with pytest.raises(dist.DistBackendError, match="output's storage was resized"):
            work.wait()
        future = dist.all_reduce(total := full(1), async_op=True).get_future()
        total.untyped_storage().resize_(64)
        future.wait()
        assert total.tolist() == [2] * 4

    run(main)


def test_a_call_that_stays_on_its_stream_times_out_and_is_never_recorded_as_completed(run):
    def main(rank):
        if rank == 1:
            store().wait(["timed out"])
            return
        shorten_timeout(dist.group.WORLD, 3)
        work, deadline = dist.all_reduce(full(1), async_op=True), time.monotonic() + 60
        with pytest.raises(dist.DistBackendError, match=r"all_reduce.* timed out"):
            while time.monotonic() < deadline:
                work.wait()
                time.sleep(0.05)
        store().set("timed out", "")
        torch.accelerator.synchronize()
        entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace())["entries"]
        states = [entry["state"] for entry in entries if not entry["is_p2p"]]
        assert set(states[:-1]) == {"completed"} and states[-1] != "completed"

    run(main)


def test_a_peers_death_is_raised(run):
    def main(rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="a peer has gone"):
            while True:
                dist.all_reduce(full(1))
                torch.accelerator.synchronize()

    run(main, may_die=[1])


def test_an_aborted_and_destroyed_group_keeps_nothing_alive(run):
    def main(rank):
        group = dist.new_group()
        dist.all_reduce(full(1), group=group)
        torch.accelerator.synchronize()
        time.sleep(0.3)  # for the library to be asked whether that went well
        meet("called", rank, range(2))
        backend = group._get_backend(torch.device("sim")).target
        kept = [weakref.ref(backend.groups[0].health)]
        if rank == 0:
            work = dist.all_reduce(total := full(1), group=group, async_op=True)
            kept.append(weakref.ref(total.untyped_storage()))
            backend.abort()
            with pytest.raises(dist.DistBackendError, match="aborted"):
                work.wait()
            del work, total
            store().set("aborted", "")
        store().wait(["aborted"])
        dist.destroy_process_group(group)
        del group, backend
        gc.collect()
        assert not any(each() is not None for each in kept), [each() for each in kept]

    run(main)


def test_a_captured_call_is_left_to_python_and_runs_at_each_replay(run):
    def main(rank):
        total = full(1)
        with torch.sim.graph() as graph:
            dist.all_reduce(total)
        graph.replay(), graph.replay()
        dist.all_reduce(total)
        assert total.tolist() == [8] * 4

    run(main)


def test_a_library_that_finds_the_current_stream_itself_finds_the_calls_own(run):
    def connect(self):
        finder = ctypes.CFUNCTYPE(ctypes.c_uint64)(super(type(self), self).stream)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(finder))
        ctypes.CDLL(os.environ["STREAMED_LIBRARY"]).streamedFindStreamsWith(finder)
        return super(type(self), self).connect()

    def main(rank):
        work = dist.all_reduce(total := full(1), async_op=True)
        with torch.Stream("sim"):
            work.wait()
            assert total.tolist() == [2] * 4

    run(main, hooks={"connect": connect, "stream": CclCommunicator.stream})


def test_a_hook_that_raises_fails_the_group_with_its_words(run):
    def stream(self):
        if os.environ.get("HAS_NO_STREAM"):
            raise OSError("the driver has no stream")
        return super(type(self), self).stream()

    def main(rank):
        os.environ["HAS_NO_STREAM"] = "1"
        with pytest.raises(dist.DistBackendError, match=r"all_reduce.* OSError: the driver has no stream"):
            dist.all_reduce(full(1))

    run(main, hooks={"stream": stream}, fields={"fixed_streams": False})


@pytest.mark.parametrize("env", [{}, NARROW], ids=["streams", "no streams"])
def test_a_library_that_is_not_stream_ordered_has_its_blocking_calls_compiled(build_library, env):
    library = build_library("on_sim")

    def main(rank, size):
        table = CclTable(libraries=[library], prefix="standin", nonblocking=True, in_progress=7)
        members = {"name": "tabled", "device_type": "sim", "default_for_device": False}
        members["communicator"] = type("Table", (CclCommunicator,), {"table": table})
        accel_plugins.register(type("Tabled", (CclPlugin,), members))
        init("tabled", rank, size)
        each_kind_of_call(rank)
        with engine_frames() as frames:
            dist.all_reduce(total := full(1).mul_(3))
        assert not frames and total.tolist() == [6] * 4

    run_on_sim(main, 2, env=COMPILED | UNCHECKED | env)


def test_a_table_that_releases_its_buffers_keeps_those_of_a_graph_until_it_closes(run):
    released = []

    def main(rank):
        torch.accelerator.synchronize()
        total = full(1)
        with torch.sim.graph() as graph:
            dist.all_reduce(total)
        for _ in range(2):
            graph.replay()
        assert total.tolist() == [4] * 4
        time.sleep(0.2)
        was_kept = not any(each is total.untyped_storage() for each in released)
        dist.destroy_process_group()
        assert was_kept and any(each is total.untyped_storage() for each in released)

    run(main, hooks={"release": lambda self, tensor, address: released.append(tensor.untyped_storage())})


@pytest.mark.parametrize("call", ["collective", "message"])
def test_calls_that_cpp_has_queued_are_compared_afterwards(run, call):
    def main(rank):
        ones, ints = full(1), full(1).int()
        for tensor in (ones, ints):  # so that both are planned
            dist.all_reduce(tensor)
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        with engine_frames() as frames:
            tensor = ints if rank else ones
            dist.all_reduce(tensor) if call == "collective" else (dist.recv if rank else dist.send)(
                tensor, 1 - rank
            )
        assert not frames
        torch.accelerator.synchronize()
        if call == "message" and rank == 0:
            dist.destroy_process_group()
            return
        with pytest.raises(dist.DistBackendError, match=r"(?s)had been queued.*float32\[4\].*int32\[4\]"):
            dist.destroy_process_group()

    run(main)
