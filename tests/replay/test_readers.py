"""What the readers make of each format, and that no input gets anything from them but that or a refusal."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from accel_plugins.replay.calls import TraceError
from accel_plugins.replay.reading import json_stream
from trace_files import DTYPES, FORMATS, Comm, node, outline, plan_of, trace, write_job

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)


def everything(rank):
    splits = [(1, 2), (3, 4)][rank], [(1, 3), (2, 4)][rank]
    return [
        Comm("init"),
        Comm("allreduce", (6,), dtype="bfloat16"),
        Comm("wait"),
        Comm("broadcast", (3,), peer=1, sequence=2),
        Comm("reduce", (3,), peer=1, sequence=3),
        Comm("all_gather", (2,), (2, 2), sequence=4),
        Comm("_allgather_base", (2,), (4,), dtype="int64", sequence=5),
        Comm("_reduce_scatter_base", (8,), (4,), sequence=6),
        Comm("all_to_all", (10,), sequence=7),
        Comm("all_to_allv", (5 * sum(splits[0]),), (5 * sum(splits[1]),), "uint8", *splits, sequence=8),
        Comm("barrier", sequence=9),
        Comm("wait", sequence=9),
        Comm("wait", sequence=2),
    ]


@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_steps(tmp_path, form):
    plan = plan_of(write_job(tmp_path, [everything(0), everything(1)], form))
    assert [line.removesuffix(" on [0, 1]") for line in outline(plan, 1)[:12]] == [
        "start all_reduce(bfloat16[6], sum)",
        "wait all_reduce(bfloat16[6], sum)",
        "start broadcast(float32[3], root 1)",
        "start reduce(float32[3], sum, root 1)",
        "start all_gather(float32[2])",
        "start all_gather_into_tensor(int64[2])",
        "start reduce_scatter_tensor(float32[4], sum)",
        "start all_to_all_single(float32[5]) <- [5]",
        "start all_to_all_single(uint8[15, 20]) <- [10, 20]",
        "start barrier()",
        "wait barrier()",
        "wait broadcast(float32[3], root 1)",
    ]
    assert "Where the trace holds no reduce op, SUM is assumed." in plan.assumptions


def test_a_call_is_counted_once_and_gloos_calls_beside_nccls_are_kept(tmp_path):
    def dispatcher(name, number, size):
        values = [[[1, 2, 0, size, 4, "cpu"]], "<Object>", "<Object>", False, -1]
        return node(f"c10d::{name}", number, values, ["GenericList[Tensor(float)]", *["Other"] * 4])

    comms = [Comm("init"), Comm("allreduce", (8,)), Comm("init"), Comm("barrier"), Comm("allreduce", (1,))]
    content = trace(comms)
    content["nodes"] += [
        dispatcher("allreduce_", 9, 3),
        dispatcher("allreduce_", 10, 8),
        dispatcher("barrier", 12, 1),
    ]
    (tmp_path / "trace.json").write_text(json.dumps(content))
    assert outline(plan_of(tmp_path), 0) == [
        "do all_reduce(float32[3], sum) on [0]",
        "do all_reduce(float32[8], sum) on [0]",
        "do barrier() on [0]",
    ]


@pytest.mark.parametrize("form", ["profiler", FORMATS[-2]])
@pytest.mark.parametrize("splits", [(1, 1, "...", 1), (2, 2), (4,)])
def test_a_shortened_split_list_is_refused(tmp_path, form, splits):
    comms = [Comm("all_to_allv", (4,), input_splits=splits, output_splits=splits)]
    with pytest.raises(TraceError, match="shortened"):
        plan_of(write_job(tmp_path, [comms] * 4, form))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=40),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.lists(json_values, max_size=8), st.integers(1, 50), st.sampled_from([None, 2]), st.booleans())
def test_streaming_agrees_with_json_wherever_the_chunks_end(items, chunk, indent, escape):
    data = json.dumps(items, indent=indent, ensure_ascii=escape).encode()
    with mock.patch.object(json_stream, "_CHUNK", chunk):
        assert list(json_stream.JsonStream(io.BytesIO(data), "file").items()) == items


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@seeded
@given(
    st.sampled_from(FORMATS),
    st.integers(1, 5),
    st.lists(
        st.tuples(st.sampled_from(list(DTYPES)), st.integers(0, 2**40), st.booleans()), min_size=1, max_size=6
    ),
    st.randoms(use_true_random=False),
)
def test_any_job_is_read_back_whatever_its_files_are_called(form, world_size, calls, random):
    comms = [
        Comm("_allgather_base", (size,), (size * world_size,), dtype)
        if gathers
        else Comm("allreduce", (size,), None, dtype)
        for dtype, size, gathers in calls
    ]
    names = [f"{number}.json" for number in random.sample(range(world_size), world_size)]
    with scratch() as folder:
        for rank, name in enumerate(names):
            (folder / name).write_text(json.dumps(trace(comms, rank, world_size, form)))
        plan = plan_of(folder, world_size)
    assert plan.traces == names
    for rank in range(world_size):
        read = [step.calls[0] for step in plan.program(rank).steps if hasattr(step, "calls")]
        assert [(*call.dtypes, *call.sizes, call.op != "all_reduce") for call in read] == calls


@seeded
@given(st.sampled_from(FORMATS), st.floats(0, 1, exclude_max=True))
def test_a_file_that_is_cut_anywhere_is_refused(form, fraction):
    text = json.dumps(trace(everything(0), 0, 2, form))
    with scratch() as folder, pytest.raises(TraceError, match=r"is cut off|is empty"):
        (folder / "trace.json").write_text(text[: int(fraction * len(text))])
        plan_of(folder)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(seeded, max_examples=400)
@given(st.sampled_from(FORMATS), st.integers(0, 10_000), json_values, st.booleans(), st.booleans())
def test_any_damaged_value_gives_a_plan_or_a_refusal(form, place, value, delete, alone):
    content = trace(everything(1), 1, 2, form)
    candidates = list(places(content))
    container, key = candidates[place % len(candidates)]
    container[key] = value
    if delete:
        del container[key]
    with scratch() as folder:
        if not alone:
            write_job(folder, [everything(0), []], form)
        (folder / "rank-1.json").write_text(json.dumps(content))
        try:
            plan = plan_of(folder)
        except TraceError as error:
            assert "rank" in str(error) or str(folder) in str(error)
        else:
            assert plan.memory > 0
