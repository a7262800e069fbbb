"""What the profiler, completion hooks and a Work's result say about when calls ran."""

import json
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import OpType, WorkResult
from torch.profiler import profile

from ranks import COMPILED, IN_PYTHON, run_ranks
from sim_ranks import on_every_backend, run_on

LATE, BUSY = 0.4, 1.2


def events_of(profiler, path):
    profiler.export_chrome_trace(str(path))
    return [each for each in json.loads(path.read_text())["traceEvents"] if each.get("ph") == "X"]


def warm_up(rank, tensor):
    dist.all_reduce(tensor)
    (dist.recv if rank else dist.send)(tensor, 1 - rank)
    dist.barrier()


@pytest.mark.parametrize(("backend", "env"), [("shm", None), ("relay", IN_PYTHON), ("simccl", None)])
def test_a_range_lasts_as_long_as_its_call_on_a_row_of_its_own(backend, env, tmp_path):
    def main(rank, device):
        tensor, message = torch.ones(64, device=device), torch.ones(4, device=device)
        with profile() as profiler:
            warm_up(rank, tensor)
            time.sleep(LATE * rank)
            works = [
                dist.all_reduce(tensor, async_op=True),
                dist.isend(message, 0) if rank else dist.irecv(message, 1),
            ]
            time.sleep(BUSY - LATE * rank)
            for work in works:
                work.wait()
        return events_of(profiler, tmp_path / f"{rank}.json")

    early, late = (
        {each["name"]: each for each in sorted(events, key=lambda each: each["ts"])}
        for events in run_on(backend, main, env=env)
    )
    reduction, receive = early[f"{backend}:all_reduce"], early[f"{backend}:recv"]
    for event in (reduction, receive):
        assert LATE / 2 < event["dur"] / 1e6 < BUSY - 0.1
    assert late[f"{backend}:all_reduce"]["dur"] < reduction["dur"]
    assert abs(reduction["ts"] - early["c10d::allreduce_"]["ts"]) / 1e6 < LATE / 2
    assert len({reduction["tid"], receive["tid"], early["c10d::allreduce_"]["tid"]}) == 3


def test_a_call_may_outlast_the_profiler_and_its_group_may_not(tmp_path):
    def main(rank, _):
        tensor, group, names = torch.ones(4), dist.new_group(), []
        for _ in range(3):
            with profile() as profiler:
                work = None if rank else dist.all_reduce(tensor, async_op=True)
                dist.barrier(group)
                time.sleep(0.05)
                dist.destroy_process_group(group)
            dist.barrier(group := dist.new_group())
            dist.all_reduce(tensor) if rank else work.wait()
            names.append(sorted(each.name for each in profiler.events() if each.name.startswith("shm:")))
        return names, tensor.tolist()

    assert run_ranks(main, 2, "shm")[0] == ([["shm:all_reduce", "shm:barrier"]] * 3, [8.0] * 4)


def test_profiling_all_threads_is_left_alone():
    def main(*_):
        config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        with profile(experimental_config=config) as profiler:
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        return "c10d::allreduce_" in {each.name for each in profiler.events()}

    if "profile_all_threads" not in torch._C._profiler._ExperimentalConfig.__init__.__doc__:
        pytest.skip("this torch profiles only one thread")
    assert run_ranks(main, 1, "shm") == [True]


@pytest.mark.parametrize("is_in_python", [False, True])
def test_calls_have_nccls_record(is_in_python, tmp_path):
    def main(rank, _):
        group = dist.new_group([0, 2], group_desc="outer")
        if rank == 1:
            return None
        if is_in_python:
            group._register_on_completion_hook(lambda info: None)
        with profile(record_shapes=True) as profiler:
            dist.all_reduce(torch.ones(6, dtype=torch.bfloat16), group=group, async_op=True).wait()
            dist.broadcast(torch.ones(3), 2, group)
            dist.all_gather([torch.ones(2), torch.ones(2)], torch.ones(2), group)
            splits = [1, 3] if rank else [5, 1]
            dist.all_to_all_single(torch.ones(sum(splits)), torch.ones(sum(splits)), splits, splits, group)
            (dist.recv if rank else dist.send)(torch.ones(7), 2 - rank, group)
        events = sorted(events_of(profiler, tmp_path / f"{rank}.json"), key=lambda each: each["ts"])
        return [each["args"] for each in events if each["name"] == "record_param_comms"]

    records = run_ranks(main, 3, "shm", env=COMPILED)[0]
    assert [(each["Collective name"], each["In msg nelems"], each["Out msg nelems"]) for each in records] == [
        ("allreduce", 6, 6),
        ("wait", 0, 0),
        ("broadcast", 3, 3),
        ("all_gather", 2, 4),
        ("all_to_allv", 6, 6),
        ("send", 7, 7),
        ("wait", 0, 0),
    ]
    reduction, _, broadcast, _, exchange, *_ = records
    assert (reduction["dtype"], reduction["Group size"], reduction["Process Group Ranks"]) == (
        "BFloat16",
        2,
        "[0, 2]",
    )
    assert (reduction["Process Group Description"], exchange["In split size"]) == ("outer", "[5, 1]")
    assert (reduction["Rank"], broadcast["Rank"]) == (0, 1)


@on_every_backend
def test_a_hook_and_a_works_result_tell_of_each_calls_end(backend):
    def main(rank, device):
        tensor, seen, world = torch.ones(4, device=device), [], dist.group.WORLD
        warm_up(rank, tensor)
        world._enable_collectives_timing()
        time.sleep(LATE * rank)
        work = dist.all_reduce(tensor, async_op=True)
        result = work.get_future_result()
        was_done = result.done()
        assert WorkResult(result.wait()) == WorkResult.SUCCESS and work.is_completed()
        assert work._get_op_type() == OpType.ALLREDUCE

        world._register_on_completion_hook(seen.append)
        with pytest.raises(RuntimeError, match="has a completion hook already"):
            world._register_on_completion_hook(print)
        time.sleep(LATE * rank)
        dist.broadcast(tensor, 1)
        dist.all_reduce(tensor, async_op=True).wait()
        (dist.recv if rank else dist.send)(tensor, 1 - rank)
        batch = [dist.P2POp(dist.isend, tensor, 1 - rank), dist.P2POp(dist.irecv, tensor + 1, 1 - rank)]
        for each in dist.batch_isend_irecv(batch):
            each.wait()
        duration = work._get_duration()
        dist.destroy_process_group()
        return (
            was_done,
            duration,
            {each.op_type.name: each.active_duration.total_seconds() for each in seen},
            len(seen),
        )

    was_done, duration, seconds, calls = run_on(backend, main)[0]
    assert not was_done and duration > LATE / 2 * 1e3
    assert (sorted(seconds), calls) == (["ALLREDUCE", "BROADCAST", "COALESCED", "SEND"], 4)
    assert seconds["BROADCAST"] > LATE / 2


@pytest.mark.parametrize("env", [None, IN_PYTHON])
def test_a_works_result_tells_a_timeout_from_an_error(env):
    def main(rank, _):
        mismatched = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        results = [mismatched.get_future_result().wait()]
        with pytest.raises(RuntimeError, match="only a call that has succeeded"):
            mismatched._get_duration()
        if rank:
            return time.sleep(2)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.3))
        return [*results, dist.all_reduce(torch.ones(1), async_op=True).get_future_result().wait()]

    assert [*map(WorkResult, run_ranks(main, 2, "shm", env=env)[0])] == [
        WorkResult.COMM_ERROR,
        WorkResult.TIMEOUT,
    ]


def test_a_dump_may_name_its_backend():
    def main(*_):
        dist.all_reduce(torch.ones(1))
        dump = torch._C._distributed_c10d._dump_fr_trace_json
        return [len(json.loads(dump(backend=name)).get("entries", ())) for name in ("shm", "gloo")]

    if "backend" not in torch._C._distributed_c10d._dump_fr_trace_json.__doc__.partition(")")[0]:
        pytest.skip("this torch has one recorder for all backends")
    assert run_ranks(main, 1, "shm") == [[1, 0]]
