import itertools
import json

import pytest

from accel_plugins import SetupError
from accel_plugins.bench import verdicts
from accel_plugins.bench.plan import Cell, Sweep
from accel_plugins.bench.results import Report, Result
from accel_plugins.support.units import parse_size


def all_reduces(microseconds_by_size, backend="gloo"):
    cells = Sweep(collectives=["all_reduce"], sizes=list(microseconds_by_size)).cells(2)
    times = [microseconds_by_size[cell.size] for cell in cells]
    results = [Result(backend, cell, 2, time, time, 0) for cell, time in zip(cells, times, strict=True)]
    return Report("cpu", "2.13.0", ["a", "a"], results)


def links(hosts, microseconds):
    cells = Sweep(collectives=[], sizes=[1000], pairs=True).cells(len(hosts))
    results = [Result("gloo", cell, len(hosts), microseconds(*cell.pair), 0, 0) for cell in cells]
    return Report("cpu", "2.13.0", list(hosts), results)


@pytest.mark.parametrize(
    ("collective", "count", "busbw"),
    [
        ("all_reduce", 1_000_000, 6),
        *((name, 250_000, 3) for name in ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")),
        *((name, 1_000_000, 4) for name in ("broadcast", "reduce", "batch_isend_irecv")),
    ],
)
def test_counts_and_bandwidths_are_those_of_nccl_tests(collective, count, busbw):
    (cell,) = Sweep(collectives=[collective], sizes=[4_000_000]).cells(4)
    result = Result("gloo", cell, 4, median_us=1000)

    assert (cell.count, result.algbw, result.busbw) == (count, 4, busbw)


def test_an_iteration_is_as_long_as_its_slowest_rank():
    fast, slow = [1e-6] * 100, [5e-6] * 97 + [7e-6, 8e-6, 9e-6]
    result = Result.of_samples("gloo", Cell("barrier", 0, 0, "none"), [fast, slow, []], 0)

    assert (result.median_us, result.p99_us) == pytest.approx((5, 8))


def test_sizes_are_read_in_powers_of_two():
    assert [parse_size(text) for text in ("8", "4K", "4kb", "1.5MiB", "2 G")] == [
        8,
        4096,
        4096,
        3 << 19,
        2 << 30,
    ]


def test_the_floor_applies_to_the_largest_size():
    report = all_reduces({8: 10, 2_000_000: 1000})

    assert not list(verdicts.below_floor(report, 1.9))
    assert len(list(verdicts.below_floor(report, 2.1))) == 1


def test_only_rows_beyond_the_tolerance_fail_against_a_saved_baseline(tmp_path):
    all_reduces({8: 10, 16: 10}).write(tmp_path / "baseline.json")
    baseline = Report.read(tmp_path / "baseline.json")

    (failure,) = verdicts.behind_baseline(all_reduces({8: 12, 16: 13}), baseline, 25)
    assert "16 B" in failure and "1.30x" in failure


@pytest.mark.parametrize(
    ("device", "world_size", "backend", "size"),
    [("cuda", 2, "gloo", 8), ("cpu", 4, "gloo", 8), ("cpu", 2, "shm", 8), ("cpu", 2, "gloo", 16)],
)
def test_a_baseline_that_lacks_a_row_is_refused(device, world_size, backend, size):
    cells = Sweep(collectives=["all_reduce"], sizes=[8, size]).cells(world_size)

    with pytest.raises(SetupError, match="the baseline has"):
        verdicts.require_comparable(all_reduces({8: 10}), device, world_size, [backend], cells)


def test_a_damaged_report_is_refused(tmp_path):
    path = tmp_path / "report.json"
    all_reduces({8: 10}).write(path)
    good = path.read_text()
    entry = json.loads(good)["results"][0]
    changes = [{"format": 2}, {"results": 3}, {"hosts": None}]
    changes += [{"results": [{**entry, "median_us": time}]} for time in (None, 0, "fast", float("nan"))]
    changes += [{"results": [{**entry, "size": []}]}]
    texts = [json.dumps(json.loads(good) | change) for change in changes]
    for text in itertools.chain(texts, ["", "[]", good[:100], '{"format": 1, "runs": []}']):
        path.write_text(text)
        with pytest.raises(SetupError, match=r"report\.json"):
            Report.read(path)


def test_links_between_hosts_are_not_slow_for_being_between_hosts():
    assert not list(verdicts.slow_links(links("aabb", lambda a, b: 1 if a // 2 == b // 2 else 10)))


@pytest.mark.parametrize("hosts", ["aaa", "aaaa", "abcdefgh"])
def test_a_rank_whose_links_are_all_slow_is_named(hosts):
    *slow, culprit = verdicts.slow_links(links(hosts, lambda a, b: 5 if 1 in (a, b) else 1))

    assert len(slow) == len(hosts) - 1
    assert f"end at rank 1 ({hosts[1]})" in culprit
