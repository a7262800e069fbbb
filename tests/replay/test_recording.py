"""Real jobs are recorded, replayed on another backend, and recorded again there."""

import contextlib
import inspect
import json
import random
import re
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.profiler import ExecutionTraceObserver, profile

from accel_plugins.engine.supervision import tracing
from accel_plugins.replay.calls import TraceError
from accel_plugins.replay.player import Player
from ranks import COMPILED, IN_PYTHON, run_ranks
from sim_ranks import run_on_sim
from trace_files import outline, plan_of


@contextlib.contextmanager
def recording(folder, rank, kind="observer"):
    folder.mkdir(exist_ok=True)
    path = str(folder / f"rank{rank}.json")
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", FutureWarning)
        if kind.startswith("profiler"):
            with profile(record_shapes=kind == "profiler") as profiler:
                yield
            profiler.export_chrome_trace(path)
            return
        observer = ExecutionTraceObserver().register_callback(path)
        stack.callback(observer.unregister_callback)
        if kind == "both":
            stack.enter_context(profile(execution_trace_observer=observer))
        else:
            observer.start()
        yield


def record(job, folder, world_size, backend, kind="observer", env=None):
    def main(rank, world_size):
        with recording(folder, rank, kind):
            job(rank, world_size)

    run_ranks(main, world_size, backend, env=env)
    return plan_of(folder)


def replay(plan, backend, folder, memory=1 << 30):
    """Replay under an observer, and check the values and the counts."""

    def main(rank, _):
        player = Player(
            plan, torch.device("sim", rank) if backend == "simccl" else torch.device("cpu"), memory
        )
        with recording(folder, rank):
            return player.play(seed=0)

    outcomes = (run_on_sim if backend == "simccl" else run_ranks)(main, plan.world_size, backend)
    assert [outcome.faults for outcome in outcomes] == [[]] * plan.world_size
    assert [outcome.counts for outcome in outcomes] == [
        plan.program(r).counts for r in range(plan.world_size)
    ]
    return folder


def assert_same_sequence(folder, plan):
    replayed = plan_of(folder)
    for rank in range(plan.world_size):
        # A replay lines the ranks up before it starts.
        assert outline(replayed, rank, by_edges=True) == [
            f"do barrier() on {list(range(plan.world_size))}",
            *outline(plan, rank, by_edges=True),
        ]


def what_gloo_can_do(rank, ranks):
    def ones(count=1, dtype=torch.float32):
        return [torch.ones(2, 3, dtype=dtype) for _ in range(count)]

    (tensor,) = ones()
    dist.all_reduce(torch.ones(5, dtype=torch.int64), dist.ReduceOp.MAX)
    dist.broadcast(tensor, 1)
    dist.reduce(tensor, 2)
    dist.all_gather(ones(ranks), tensor)
    dist.all_gather_into_tensor(torch.ones(2 * ranks, 3), tensor)
    dist.gather(tensor, ones(ranks) if rank == 1 else None, 1)
    dist.scatter(tensor, ones(ranks) if rank == 2 else None, 2)
    dist.reduce_scatter(tensor, ones(ranks))
    dist.reduce_scatter_tensor(tensor, torch.ones(2 * ranks, 3))
    dist.all_to_all_single(torch.ones(ranks * rank, 2), torch.ones(3, 2), [rank] * ranks, [0, 1, 2])
    dist.all_reduce_coalesced([tensor, torch.ones(1)])
    dist.barrier()
    if rank == 0:
        dist.send(tensor, 2, tag=7)
    if rank == 2:
        dist.recv(tensor, tag=7)
    collectives.wait_tensor(collectives.all_reduce(tensor, "min", dist.group.WORLD))


def the_other_forms(rank, ranks):
    def ragged():
        return [torch.ones(peer + 1, dtype=torch.bfloat16) for peer in range(ranks)]

    dist.all_gather(ragged(), ragged()[rank])
    dist.reduce_scatter(ragged()[rank], ragged(), dist.ReduceOp.AVG)
    dist.all_to_all([ragged()[rank] for _ in range(ranks)], ragged(), async_op=True).wait()
    dist.all_gather_coalesced(
        [[torch.ones(1), torch.ones(2)] for _ in range(ranks)], [torch.ones(1), torch.ones(2)]
    )
    for function, (output, input) in {
        dist.all_gather_into_tensor: (ranks, 1),
        dist.reduce_scatter_tensor: (1, ranks),
    }.items():
        with dist._coalescing_manager(async_ops=True) as manager:
            function(torch.ones(2 * output), torch.ones(2 * input))
            function(torch.ones(5 * output), torch.ones(5 * input))
        manager.wait()
    dist.all_reduce(torch.ones(3, dtype=torch.bool), dist.ReduceOp.BXOR)
    dist.broadcast(torch.ones(0), 0)
    ring = [
        dist.P2POp(dist.isend, torch.ones(4), (rank + 1) % ranks),
        dist.P2POp(dist.irecv, torch.ones(4), (rank - 1) % ranks),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()


def every_form(rank, ranks):
    what_gloo_can_do(rank, ranks)
    the_other_forms(rank, ranks)


@pytest.fixture(scope="module")
def on_relay(tmp_path_factory):
    return record(every_form, tmp_path_factory.mktemp("relay"), 3, "relay")


def test_an_sdk_backend_records_each_call_once_with_all_its_arguments(on_relay):
    assert [line.removesuffix(" on [0, 1, 2]") for line in outline(on_relay, 2)] == [
        "do all_reduce(int64[5], max)",
        "do broadcast(float32[6], root 1)",
        "do reduce(float32[6], sum, root 2)",
        "do all_gather(float32[6])",
        "do all_gather_into_tensor(float32[6])",
        "do gather(float32[6], root 1)",
        "do scatter(float32[6], root 2)",
        "do reduce_scatter(float32[6], sum)",
        "do reduce_scatter_tensor(float32[6], sum)",
        "do all_to_all_single(float32[0, 2, 4]) <- [4]",
        "do all_reduce_coalesced(float32[6, 1], sum)",
        "do barrier()",
        "start recv(float32[6], peer 0, tag 7)",
        "wait recv(float32[6], peer 0, tag 7)",
        "start all_reduce(float32[6], min)",
        "wait all_reduce(float32[6], min)",
        "do all_gather(bfloat16[1, 2, 3])",
        "do reduce_scatter(bfloat16[1, 2, 3], avg)",
        "start all_to_all(bfloat16[1, 2, 3]) <- [3]",
        "wait all_to_all(bfloat16[1, 2, 3]) <- [3]",
        "do all_gather_coalesced(float32[1, 2])",
        "start all_gather_into_tensor_coalesced(float32[2, 5])",
        "wait all_gather_into_tensor_coalesced(float32[2, 5])",
        "start reduce_scatter_tensor_coalesced(float32[2, 5], sum)",
        "wait reduce_scatter_tensor_coalesced(float32[2, 5], sum)",
        "do all_reduce(bool[3], bxor)",
        "do broadcast(float32[0], root 0)",
        "batch send(float32[4], peer 0) + recv(float32[4], peer 1)",
        "wait send(float32[4], peer 0) + recv(float32[4], peer 1)",
    ]
    assert [remark.split(" is ")[0] for remark in on_relay.assumptions] == ["A receive from any source"]


@pytest.mark.parametrize("kind", ["profiler", pytest.param("both", marks=pytest.mark.slow)])
def test_a_profiler_holds_the_same(on_relay, tmp_path, kind):
    plan = record(every_form, tmp_path, 3, "shm", kind)
    assert [outline(plan, rank) for rank in range(3)] == [outline(on_relay, rank) for rank in range(3)]


def test_replaying_on_another_backend_gives_the_same_sequence(on_relay, tmp_path):
    assert_same_sequence(replay(on_relay, "shm", tmp_path), on_relay)


def test_a_replay_with_the_least_memory_is_the_same(on_relay, tmp_path):
    assert_same_sequence(replay(on_relay, "shm", tmp_path, memory=on_relay.memory), on_relay)


@pytest.mark.parametrize("kind", ["observer", "profiler"])
def test_gloos_records_give_the_same_calls_and_say_what_they_lack(on_relay, tmp_path, kind):
    plan = record(what_gloo_can_do, tmp_path / "job", 3, "gloo", kind)
    assert outline(plan, 2)[1:12] == outline(on_relay, 2)[1:12]
    assert "Where the trace holds no reduce op, SUM is assumed." in plan.assumptions
    if kind == "observer":  # It keeps the functional collective's reduce op, and its wait.
        assert outline(plan, 1)[-2:] == outline(on_relay, 1)[12:14]
    replay(plan, "gloo", tmp_path / "again")


def test_a_profile_without_shapes_needs_the_compiled_paths_records(tmp_path):
    job = lambda *_: dist.all_reduce(torch.ones(5)), tmp_path, 1, "relay", "profiler without shapes"
    with pytest.raises(TraceError, match="record_shapes=True"):
        record(*job, env=IN_PYTHON)
    assert outline(record(*job, env=COMPILED), 0)[0].endswith(" all_reduce(float32[5], sum) on [0]")


def test_splits_that_the_profiler_shortens_come_from_the_backends_own_record(tmp_path):
    def job(rank, _):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), [3], [3])

    whole = outline(record(job, tmp_path, 1, "shm", "profiler", COMPILED), 0)
    trace = json.loads((path := tmp_path / "rank0.json").read_text())
    (event,) = (each for each in trace["traceEvents"] if each["name"] == "record_param_comms")
    event["args"]["In split size"] = "[1, ..., 1]"
    path.write_text(json.dumps(trace))
    assert outline(plan_of(tmp_path), 0) == whole == ["do all_to_all_single(float32[3]) <- [3] on [0]"]


def test_a_group_in_another_order_is_replayed_between_the_same_ranks(tmp_path):
    def job(rank, _):
        group = dist.new_group([2, 0], sort_ranks=False)
        if rank != 1:
            dist.broadcast(torch.ones(1), src=2, group=group)
            dist.all_gather([torch.ones(7), torch.ones(3)], torch.ones(7 if rank == 2 else 3), group)

    if "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        pytest.skip("this torch sorts a group's ranks")
    expected = ["do broadcast(float32[1], root 1) on [0, 2]", "do all_gather(float32[3, 7]) on [0, 2]"]
    assert outline(record(job, tmp_path, 3, "relay"), 0) == expected


def pipeline(rank, _):
    """Two copies of a two-stage 1F1B pipeline, which average their gradients."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    stages, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    copies, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    layer = torch.nn.Linear(8, 8)
    stage = PipelineStage(layer, rank % 2, 2, torch.device("cpu"), group=stages)
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    schedule.step(torch.randn(8, 8)) if rank % 2 == 0 else schedule.step(target=torch.randn(8, 8))
    for work in [dist.all_reduce(each.grad, group=copies, async_op=True) for each in layer.parameters()]:
        work.wait()
    dist.barrier(stages)


@pytest.fixture(scope="module")
def pipeline_plan(tmp_path_factory):
    if torch.__version__.startswith("2.9."):
        pytest.skip("this torch's pipelines begin with a message that is larger than its buffer")
    return record(pipeline, tmp_path_factory.mktemp("pipeline"), 4, "relay")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["gloo", "shm", "simccl"])
def test_a_pipeline_job_with_subgroups_replays(pipeline_plan, tmp_path, backend):
    steps = outline(pipeline_plan, 3)
    assert sum(line.count("send(float32[16]") for line in steps if not line.startswith("wait")) == 4
    assert steps[-2:] == ["wait all_reduce(float32[8], sum) on [1, 3]", "do barrier() on [2, 3]"]
    assert not pipeline_plan.assumptions
    replay(pipeline_plan, backend, tmp_path)
    if backend != "gloo":  # Its own traces name no groups.
        assert_same_sequence(tmp_path, pipeline_plan)


def test_nothing_is_recorded_unless_something_observes(tmp_path):
    def job(rank, _):
        states = [tracing.is_active()]
        for kind in ("observer", "profiler"):
            with recording(tmp_path, rank, kind):
                states.append(tracing.is_active())
            states.append(tracing.is_active())
        return states

    assert run_ranks(job, 1) == [[False, True, False, True, False]]


@pytest.mark.slow
def test_a_damaged_record_of_a_real_job_gives_a_plan_or_a_refusal(tmp_path):
    record(every_form, tmp_path, 3, "shm")
    path = tmp_path / "rank1.json"
    for other in tmp_path.iterdir():
        trace = json.loads(other.read_text())
        trace["nodes"] = [node for node in trace["nodes"] if not node["name"].startswith("aten::")]
        other.write_text(json.dumps(trace))
    text = path.read_text()
    numbers = list(re.finditer(r"(?<=[\[,:])\d+(?=[\],}])", text))
    generator = random.Random(0)
    refused = 0
    for number in generator.sample(numbers, 150):
        value = generator.choice(["-1", "0", "2", "7", "1e99", "null", "[]", "{}", "9" * 30])
        path.write_text(text[: number.start()] + value + text[number.end() :])
        try:
            plan_of(tmp_path)
        except TraceError:
            refused += 1
    assert 30 < refused < 150


@pytest.mark.parametrize("kind", ["observer", "profiler"])
def test_stored_traces_without_nccls_records_are_read_whole(kind):
    """They are a real job's, cut down to the records of communication."""
    steps = outline(plan_of(Path(__file__).with_name("format_1") / kind), 1)
    assert [line.removesuffix(" on [0, 1]") for line in steps] == [
        "start all_reduce(float32[5], max)",
        "wait all_reduce(float32[5], max)",
        "do broadcast(float32[3], root 1)",
        "start recv(float32[7], peer 0, tag 4)",
        "wait recv(float32[7], peer 0, tag 4)",
    ]
