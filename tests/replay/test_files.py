"""The ways in which traces are packed, named and damaged."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import tarfile
import tracemalloc

import pytest

from accel_plugins.replay.calls import TraceError
from accel_plugins.replay.reading import json_stream, read_traces
from trace_files import Comm, node, outline, plan_of, trace, write_job

JOB = [[Comm("send", (5,), peer=1, p2p=True)], [Comm("recv", (5,), peer=0, p2p=True)]]
ONE = json.dumps(trace([Comm("allreduce", (4,))]), indent=1).encode()
PROFILE = json.dumps(trace([Comm("allreduce", (4,))], form="profiler")).encode()


def is_the_job(path):
    plan = plan_of(path)
    return [plan.program(rank).counts for rank in range(plan.world_size)] == [{"send": 1}, {"recv": 1}]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archives_with_compressed_members_and_junk(tmp_path, kind):
    folder = write_job(tmp_path / "job", JOB, name="run/rank-{}.json")
    first = folder / "run/rank-0.json"
    first.with_suffix(".gz").write_bytes(gzip.compress(first.read_bytes()))
    first.unlink()
    (folder / "run/._rank-1.json").write_bytes(b"{\0\5\26")
    (folder / "README").write_text("Traces of a job")
    (folder / "config.json").write_text('{"nodes": 2}')
    archive = shutil.make_archive(tmp_path / "packed", kind, folder)
    before = set(tmp_path.rglob("*"))
    assert is_the_job(folder)
    assert is_the_job(tmp_path / archive)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "encode",
    [
        gzip.compress,
        bz2.compress,
        lzma.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
        lambda data: data.decode().encode("utf-16"),
        lambda data: json.dumps(json.loads(data), sort_keys=True).encode(),
        lambda data: data.replace(b"cuda:0", b"cu\tda\xff"),
    ],
)
def test_content_decides_how_a_file_is_read(tmp_path, encode):
    (tmp_path / "trace.bin").write_bytes(encode(ONE))
    assert outline(plan_of(tmp_path / "trace.bin"), 0)[0] == "start all_reduce(float32[4], sum) on [0]"


@pytest.mark.parametrize(
    "names",
    [
        ("rank1_step0.json", "rank0_step1.json"),
        ("job7.1.1700000001.json", "job7.0.1700000002.json"),
        ("1/trace.json", "0/trace.json"),
        ("pid10000.json", "pid9999.json"),
        ("b.json", "a.json"),
    ],
)
def test_ranks_come_from_names_when_the_content_is_silent(tmp_path, names):
    write_job(tmp_path, JOB)
    for rank, name in zip((1, 0), names, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"rank-{rank}.json").rename(tmp_path / name)
    assert is_the_job(tmp_path)
    assert "doesn't say which rank" in plan_of(tmp_path).assumptions[0]


def test_content_overrules_a_misleading_name(tmp_path):
    for rank, comms in enumerate(JOB):
        content = trace([*comms, Comm("barrier")], rank, 2)
        (tmp_path / f"rank-{1 - rank}.json").write_text(json.dumps(content))
    assert plan_of(tmp_path).traces == ["rank-1.json", "rank-0.json"]


def test_execution_traces_are_preferred_to_profiler_traces_beside_them(tmp_path):
    write_job(tmp_path, JOB)
    write_job(tmp_path, JOB, "profiler", "profile-{}.json")
    assert plan_of(tmp_path).traces == ["rank-0.json", "rank-1.json"]


def tar_of(data):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        member = tarfile.TarInfo("trace.json")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"// a comment\n" + ONE, "is not JSON: it starts with '/'"),
        (PROFILE.replace(b'"ts": 0.5', b'"ts": NaN'), "its time is nan"),
        (PROFILE.replace(b"Collective name", b"Other"), "damaged .*'Collective name'"),
        (ONE[: ONE.rindex(b"]")], "is cut off"),
        (gzip.compress(ONE)[:-9], "cut off or damaged"),
        (gzip.compress(tar_of(ONE))[:-4], "cut off or damaged"),
        (tar_of(ONE)[:1000], "cut off or damaged"),
        (b"PK\x03\x04 and no more", "cut off or damaged"),
        (ONE.replace(b'"nodes": [', b'"nodes": [oops'), "damaged at line 3"),
        (ONE + ONE, "more follows the end"),
        (b'{"nodes": [' + b"[" * 100_000, "too deeply nested"),
        (ONE.replace(b"1.1.1", b"2.0.0"), "has the schema 2.0.0"),
        (ONE.replace(b"allreduce", b"teleport"), "operation 'teleport' can't be replayed"),
        (ONE.replace(b"(float)", b"(c10::qint8)"), "dtype 'c10::qint8' can't be replayed"),
        (json.dumps(trace([])).encode(), "no usable communication"),
        (b'{"name": "something else"}', "no Execution Trace and no profiler trace"),
        (gzip.compress(gzip.compress(gzip.compress(gzip.compress(gzip.compress(ONE))))), "layers deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "trace.json").write_bytes(content)
    with pytest.raises(TraceError, match=cause):
        read_traces(tmp_path / "trace.json", 1 << 30)


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda data: gzip.compress(tar_of(data))])
def test_the_unpacked_size_is_limited_before_anything_is_parsed(tmp_path, pack):
    (tmp_path / "a.json").write_bytes(b'{"nodes": [oops')
    (tmp_path / "b.json").write_bytes(pack(b" " * 2_000_000))
    with pytest.raises(TraceError, match=r"b\.json.* past the limit of 1 MiB.*--max-unpacked"):
        read_traces(tmp_path, 1 << 20)


def test_by_default_a_small_file_may_not_expand_without_end(tmp_path):
    (tmp_path / "trace.json.gz").write_bytes(gzip.compress(b" " * (1 << 20)) * 500)
    with pytest.raises(TraceError, match="past the limit of 256 MiB"):
        read_traces(tmp_path)


def test_one_record_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_RECORD", 1 << 20)
    (tmp_path / "trace.json").write_bytes(b'{"nodes": ["' + b"x" * (5 << 20) + b'"]}')
    with pytest.raises(TraceError, match="one record is over the limit of 1 MiB"):
        read_traces(tmp_path, 1 << 30)


def test_other_nodes_are_not_kept_in_memory(tmp_path):
    filler = json.dumps(node("aten::mm", 1, ["x" * 4000], ["String"])).encode() + b","
    (tmp_path / "trace.json").write_bytes(ONE.replace(b'"nodes": [', b'"nodes": [' + filler * 8000))
    tracemalloc.start()
    try:
        (read,) = read_traces(tmp_path, 1 << 30)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(read.calls) == 1
    assert peak < 8 << 20
