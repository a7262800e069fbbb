"""CclCommunicator through torch.distributed, on the stand-in C library."""

import itertools
import os
import signal
import threading
import time
from concurrent import futures
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from accel_plugins import CclCommunicator, CclPlugin, CclTable, GroupInfo, Message, PluginError, SetupError
from accel_plugins.loading import validation
from collective_checks import check_collectives
from losing_ranks import meet
from python_frames import engine_frames, everyday_calls
from ranks import COMPILED, UNCHECKED, run_ranks
from sim_ranks import run_on_sim
from toy_backends import init

REDUCED = ("int32", "int64", "float32", "float64", "bfloat16")
NONBLOCKING = {"nonblocking": True, "in_progress": 7}


def make_plugin(library, hooks=(), **fields):
    table = CclTable(**{"libraries": [library], "prefix": "standin", "reduce_dtypes": REDUCED, **fields})
    communicator = type("Table", (CclCommunicator,), {"table": table, **dict(hooks)})
    return type(
        "Tabled",
        (CclPlugin,),
        {"name": "tabled", "device_type": "cpu", "api_version": 2, "communicator": communicator},
    )


def connect(plugin, rank, size, device, seconds=60):
    """Make the Communicator itself, without the engine. Return once every rank has its own."""
    store = dist.FileStore(os.environ["INIT_METHOD"].removeprefix("file://"))
    place = {"rank": rank, "size": size, "global_ranks": tuple(range(size)), "device": torch.device(device)}
    timeout = timedelta(seconds=seconds)
    made = plugin.communicator(GroupInfo(store=store, name="", timeout=timeout, channel="p2p", **place))
    meet("connected", rank, range(size))
    return made


def run(function, library, size=3, hooks=(), group_timeout=60, may_die=(), **fields):
    plugins = [make_plugin(library, hooks, **fields)]
    return run_ranks(function, size, "tabled", plugins=plugins, group_timeout=group_timeout, may_die=may_die)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        NONBLOCKING,
        {"lacks": ("Broadcast", "AllReduce", "Reduce", "AllGather", "ReduceScatter", "AlltoAll")},
        {"lacks": ("GroupStart", "GroupEnd", "CommAbort", "CommGetAsyncError")},
        {
            "symbols": {
                "GetUniqueId": "OddGetRootInfo",
                "CommInitRank": "OddCommInitRootInfo",
                "CommGetAsyncError": "OddGetAsyncError",
                "Broadcast": "OddBroadcast",
            },
            "arguments": {
                "CommInitRank": ("size", "id", "rank", "comm_out"),
                "Broadcast": ("output", "count", "dtype", "root", "comm", "stream"),
            },
            "id_by_pointer": True,
            "in_progress": 7,
        },
    ],
    ids=[
        "blocking",
        "like nccl",
        "only send and receive",
        "no groups or abort",
        "other spellings and orders",
    ],
)
def test_every_collective_is_right_whatever_the_library_lacks(library, fields):
    run(check_collectives, library, **fields)


@pytest.mark.parametrize(
    ("fields", "hooks"),
    [
        ({}, {}),
        (NONBLOCKING, {}),
        ({"lacks": ("AlltoAll",)}, {}),
        ({"lacks": ("CommAbort",)}, {}),
        ({**NONBLOCKING, "ordered_launches": False}, {"stream": lambda self: None}),
        ({}, {"acquire": lambda self, tensor: tensor.data_ptr()}),
    ],
    ids=["blocking", "like nccl", "a derived call", "no abort", "a stream", "a hook"],
)
def test_planned_calls_run_in_cpp_unless_a_hook_is_overridden(library, fields, hooks):
    def job(rank, size):
        everyday_calls(rank, size), everyday_calls(rank, size)
        with engine_frames() as frames:
            everyday_calls(rank, size)
        assert ("call" in frames) == ("acquire" in hooks), frames

    run_ranks(job, 3, "tabled", plugins=[make_plugin(library, hooks, **fields)], env=COMPILED | UNCHECKED)


def test_the_comparison_of_collectives_runs_in_cpp_too_and_meets_a_rank_in_python(library):
    def job(rank, size):
        os.environ["ACCEL_PLUGINS_COMPILED"] = str(min(rank, 1))
        init("tabled", rank, size)
        dist.all_reduce(total := torch.ones(1))
        with engine_frames() as frames:
            dist.all_reduce(total)
        with pytest.raises(dist.DistBackendError, match="mismatch"):
            dist.broadcast(total, int(rank == 2))
        return total.item(), "call" in frames

    assert run_ranks(job, 3, plugins=[make_plugin(library)]) == [(9, True), (9, False), (9, False)]


def test_the_declaration_follows_the_table_and_the_library(library):
    declared = make_plugin(library, lacks=("Reduce", "CommAbort"))().capabilities
    assert declared.find("all_to_all", "uint8")
    assert declared.find("all_reduce", "int64", "max")
    assert not declared.find("all_reduce", "float16")
    assert not declared.find("all_reduce", "float32", "avg")
    assert not declared.find("all_reduce", "float32", "max"), "it may lose a NaN"
    assert not declared.supports("reduce")
    assert not declared.supports("gather"), "optional, and absent from this library"
    assert declared.supports_coalescing
    assert not (declared.abort or declared.tags or declared.any_source)


def test_premul_sum_is_the_librarys_for_the_dtypes_that_it_does_not_round(library):
    def job(rank, size):
        def call(self, name, original=CclCommunicator._call_if_open, **arguments):
            made.append(name == "RedOpCreatePreMulSum")
            original(self, name, **arguments)

        made, op = [], dist._make_nccl_premul_sum(rank + 0.5)
        type(accel_plugins.get_communicator())._call_if_open = call
        # These are more ops than the stand-in lets a communicator have at once.
        for dtype in (torch.float32, torch.float64):
            values = torch.tensor([2, 4], dtype=dtype)
            dist.reduce_scatter_tensor(part := values.new_empty(1), values, op)
            dist.reduce(total := values.clone(), 1, op)
            dist.all_reduce(values, op)
            assert (part.item(), total[0].item(), values.tolist()) == (4 + 4 * rank, 2 + 2 * rank, [4, 8])
        assert sum(made) == 6
        dist.all_reduce(values := torch.ones(1, dtype=torch.bfloat16), op)
        assert (sum(made), values.item()) == (6, 2)

    run(job, library, 2, premul_sum=True, **NONBLOCKING)
    assert not make_plugin(library)().capabilities.find("all_reduce", reduce_op="premul_sum")


def test_a_table_acquires_its_buffers_without_the_engine(library):
    plugin = make_plugin(library)
    plugin.capabilities = replace(plugin().capabilities, acquires=True)
    with pytest.raises(PluginError, match="calls `acquire` itself"):
        validation.instantiate(plugin)


def test_tags_and_any_source_are_refused_and_the_group_lives_on(library):
    def job(rank, size):
        value = torch.ones(1)
        with pytest.raises(Exception, match="tag"):
            dist.send(value, 1 - rank, tag=5)
        with pytest.raises(Exception, match=r"any.source"):
            dist.recv(value)
        dist.all_reduce(value)
        return value.item()

    assert run(job, library, 2) == [2, 2]


def test_a_failed_call_gives_the_librarys_own_words(library):
    def job(rank, size):
        with pytest.raises(RuntimeError, match="standinAllReduce failed with result 4: invalid argument"):
            dist.all_reduce(torch.ones(4))

    run(job, library, 2, reduce_ops={"sum": 99})


@pytest.mark.parametrize(
    "fields", [NONBLOCKING, {"symbols": {"CommAbort": "OddAbort"}}], ids=["like nccl", "blocking"]
)
def test_a_timeout_aborts_the_call_that_is_blocked_in_the_library(library, fields):
    def job(rank, size):
        dist.all_reduce(torch.ones(1))
        meet("reduced", rank, range(size))
        store = dist.FileStore(os.environ["INIT_METHOD"].removeprefix("file://") + ".done")
        if rank == 1:
            return store.wait(["raised"])
        dist.group.WORLD._get_backend(torch.device("cpu")).target.set_timeout(timedelta(seconds=0.3))
        with pytest.raises(dist.DistBackendError, match="all_reduce"):
            dist.all_reduce(torch.ones(1))
        return store.set("raised", "")

    run(job, library, 2, **fields)


def test_abort_frees_a_blocked_call_and_later_ones_never_reach_the_library(library):
    plugin = make_plugin(library, **NONBLOCKING)

    def job(rank, size):
        communicator = connect(plugin, rank, size, "cpu")
        store = communicator.group.store
        if rank == 0:
            threading.Timer(0.1, communicator.abort).start()
            for message in ("aborted|closed", "closed"):
                with pytest.raises(RuntimeError, match=message):
                    communicator.all_reduce(torch.ones(1), "sum")
            store.set("aborted", "")
        else:
            store.wait(["aborted"])
            with pytest.raises(RuntimeError, match="a peer has gone"):
                communicator.all_reduce(torch.ones(1), "sum")
            with pytest.raises(RuntimeError, match="standinCommGetAsyncError failed with result 6"):
                communicator.check()
        communicator.close()
        communicator.check()

    run_ranks(job, 2)


def test_abort_waits_for_a_thread_that_has_a_group_open(library):
    def job(rank, size):
        def stream(self):
            if next(calls) == 1:
                aborting.append(pool.submit(self.abort))
                futures.wait(aborting, timeout=0.7)  # longer than abort() would wait for a blocking call

        plugin, calls = make_plugin(library, {"stream": stream}, **NONBLOCKING), itertools.count()
        communicator, pool, aborting = connect(plugin, rank, size, "cpu"), futures.ThreadPoolExecutor(), []
        if rank == 0:
            with pytest.raises(RuntimeError, match="GroupEnd was aborted"):
                communicator.transfer([], [Message(torch.ones(1), 1) for _ in range(2)])
            aborting[0].result()
            communicator.group.store.set("aborted", "")
        communicator.group.store.wait(["aborted"])

    run_ranks(job, 2)


def test_a_peer_that_never_connects_is_an_error_at_the_timeout_and_leaves_nothing_behind(library):
    def job(rank, size):
        threads = set(os.listdir("/proc/self/task"))
        with pytest.raises(TimeoutError, match=r"standinCommInitRankConfig did not end within .* 0\.2 s"):
            connect(make_plugin(library, **NONBLOCKING), rank, 2, "cpu", seconds=0.2)
        deadline = time.monotonic() + 5
        while left := set(os.listdir("/proc/self/task")) - threads:  # one is listed a little beyond its join
            assert time.monotonic() < deadline, left
            time.sleep(0.01)

    run_ranks(job, 1, timeout=30)


def test_a_release_without_the_config_call_starts_blocking(library):
    def job(rank, size):
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert run(job, library, 2, symbols={"CommInitRankConfig": "absent"}, **NONBLOCKING) == [2, 2]


def test_a_ctrl_c_takes_the_buffers_away_from_the_library_before_they_are_released(library):
    def job(rank, size):
        def interrupt(number, frame):
            if frame.f_code.co_name == "wait":
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        communicator = connect(make_plugin(library, **NONBLOCKING), rank, size, "cpu")
        if rank == 0:
            signal.signal(signal.SIGALRM, interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            with pytest.raises(KeyboardInterrupt):
                communicator.broadcast(torch.ones(4), 1)
            communicator.group.store.set("interrupted", "")
        communicator.group.store.wait(["interrupted"])
        if rank == 1:
            with pytest.raises(RuntimeError, match="a peer has gone"):
                communicator.broadcast(torch.ones(4), 1)
            communicator.group.store.set("sent", "")
        communicator.group.store.wait(["sent"])

    run_ranks(job, 2)


def test_stream_ordered_groups_launch_in_the_programs_order(library):
    def job(rank, size):
        host = torch.zeros(4)
        hooks = {"acquire": lambda self, tensor: host.data_ptr(), "stream": lambda self: 1}
        plugin = make_plugin(library, hooks, stream_ordered=True, **NONBLOCKING)
        accel_plugins.register(type("OnSim", (plugin,), {"device_type": "sim"}))
        dist.init_process_group("tabled", os.environ["INIT_METHOD"], timedelta(seconds=20), size, rank)
        groups, tensor = [dist.new_group() for _ in range(3)], torch.zeros(4, device="sim")
        host += 1
        for work in [dist.all_reduce(tensor, group=group, async_op=True) for group in groups * 7]:
            work.wait()
        return host[0].item()

    assert run_on_sim(job, 2) == [2**21] * 2


def test_a_missing_library_names_what_was_tried(tmp_path, monkeypatch):
    plugin = make_plugin(
        "", libraries=["libnone.so.9", tmp_path / "libnone.so"], path_variable="NONE_LIBRARY"
    )
    found = plugin().probe()
    assert found.problem == "package missing"
    for words in ("libnone.so.9 in LD_LIBRARY_PATH", str(tmp_path / "libnone.so"), "NONE_LIBRARY"):
        assert words in found.reason
    assert plugin().capabilities.supports("all_reduce")
    monkeypatch.setenv("NONE_LIBRARY", "/chosen/lib.so")
    assert "Tried: /chosen/lib.so (" in plugin().probe().reason


def test_a_missing_symbol_is_named_with_its_library(library):
    table = CclTable(libraries=[library], prefix="standin", symbols={"AllReduce": "standinAllreduce"})
    with pytest.raises(SetupError, match=f"{library} does not export standinAllreduce\\. "):
        table.library  # noqa: B018


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"libraries": "libx.so"}, "Write a list"),
        ({"lacks": "Gather"}, "Write a list"),
        ({"symbols": {"AllToAll": "x"}}, "unknown name 'AllToAll'.*AlltoAll"),
        ({"arguments": {"Send": ["buffer"]}}, "unknown name 'buffer'.*input"),
        ({"dtypes": {"float": 7}}, "unknown name 'float'"),
        ({"dtypes": {"float32": 7}, "reduce_dtypes": ["int32"]}, "unknown name 'int32'"),
        ({"reduce_ops": {"prod": 1}}, "unknown name 'prod'"),
        ({"reduce_ops": {"premul_sum": 5}}, "Set `premul_sum=True` instead"),
        ({"premul_sum": True, "lacks": ["RedOpDestroy"]}, "needs RedOpDestroy"),
        ({"id_bytes": 0}, "id_bytes"),
        ({"in_progress": 7, "lacks": ["CommGetAsyncError"]}, "polls"),
        ({"nonblocking": True}, "without `in_progress`"),
        ({**NONBLOCKING, "lacks": ["CommAbort"]}, "needs CommAbort"),
    ],
)
def test_a_wrong_table_names_the_member_and_the_fix(fields, message):
    with pytest.raises(PluginError, match=message):
        CclTable(**{"libraries": ["libx.so"], "prefix": "x", **fields})


def test_a_stream_ordered_call_holds_its_buffers_until_the_stream_gets_there(library):
    def job(rank, size):
        host, released, gate = torch.zeros(4), [], threading.Event()
        hooks = {
            "acquire": lambda self, tensor: host.data_ptr(),
            "release": lambda self, tensor, address: released.append(address),
        }
        communicator = connect(make_plugin(library, hooks, stream_ordered=True), rank, size, "sim:0")
        tensor = torch.empty(4, device="sim")
        torch.sim.launch(lambda: gate.wait(60))
        communicator.all_reduce(tensor, "sum")
        communicator.check()
        assert released == []
        gate.set()
        torch.accelerator.synchronize()
        communicator.check()
        assert released == [host.data_ptr()]
        communicator.all_reduce(tensor, "sum")
        communicator.close()
        assert len(released) == 2

    run_on_sim(job, 1)
