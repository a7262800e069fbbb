from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from accel_plugins.bench import nccl_timing
from accel_plugins.bench.plan import COLLECTIVES, Cell, NcclTiming, Repeats, Sweep, size_range
from accel_plugins.bench.results import Report, Result
from ranks import run_ranks


@pytest.mark.parametrize(
    ("blocking", "order", "seconds"),
    [(0, "rrs", 12), (1, "rsbrsbs", 232), (2, "rsrss", 32), (3, "rsbrsbs", 32)],
)
def test_iterations_are_queued_and_waited_for_as_asked(blocking, order, seconds, monkeypatch):
    events, costs = [], {"r": 1, "s": 10, "b": 100}
    monkeypatch.setattr(
        nccl_timing, "time", SimpleNamespace(perf_counter=lambda: sum(map(costs.get, events)))
    )
    run, synchronize, barrier = (lambda name=name: events.append(name) for name in costs)

    assert nccl_timing.time_together([run, run], synchronize, barrier, blocking) == seconds
    assert "".join(events) == order


def test_the_ranks_times_are_averaged_as_asked_and_survive_a_file(tmp_path):
    cell, by_rank = Cell("all_reduce", 8, 2, "float32", "sum"), [(2e-6, 0), (1e-6, 1), (6e-6, 2)]
    results = [Result.of_means("gloo", cell, by_rank, average) for average in range(4)]
    Report("cpu", "2.13.0", ["a"] * 3, results, nccl_tests=True).write(tmp_path / "report.json")

    for each in (results, Report.read(tmp_path / "report.json").results):
        assert [result.time_us for result in each] == pytest.approx([2, 3, 1, 6])
        assert {result.wrong for result in each} == {3}


def test_sizes_grow_from_zero():
    assert size_range(0, 20, factor=4) == [0, 1, 4, 16]


def test_buffers_move_groups_coalesce_and_its_types_and_ops_are_checked():
    def main(rank, size):
        place = SimpleNamespace(
            rank=rank, world_size=size, device=torch.device("cpu"), state={"groups": [dist.group.WORLD]}
        )

        def measure(cell, iterations=2, together=2):
            timing = NcclTiming(blocking=0, average=1, buffer_bytes=3500)
            repeats = Repeats(
                warmup=0, iterations=iterations, calls_per_iteration=together, nccl_tests=timing
            )
            return nccl_timing.measure(place, cell, repeats)[1]

        collectives = [name for name in COLLECTIVES if name != "barrier"]
        axes = {"dtypes": ["uint32", "float8_e4m3fn"], "reduce_ops": ["sum", "mulsum"], "roots": [1]}
        for cell in Sweep(collectives=collectives, sizes=[8, 3500], nccl_tests=True, **axes).cells(size):
            is_unchecked = cell.in_place and cell.collective in ("all_to_all", "batch_isend_irecv")
            assert measure(cell) == (None if is_unchecked else 0), cell

        seen, all_reduce = [], dist.all_reduce

        def watched(tensor, *arguments):
            seen.append((tensor.storage_offset(), bool(dist.distributed_c10d._world.pg_coalesce_state)))
            return all_reduce(tensor, *arguments)

        dist.all_reduce, cell = watched, Cell("all_reduce", 1000, 250, "float32", "sum")
        measure(cell, iterations=4, together=1)
        assert seen[1:-1] == [(offset, False) for offset in (0, 250, 500, 0)]
        seen.clear()
        measure(cell)
        assert seen[2:-1] == [(offset, True) for offset in (0, 250, 500, 0)]

    run_ranks(main, 3, "shm")
