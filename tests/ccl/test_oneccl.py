"""Intel's real oneCCL, on loopback. `.ci/install-oneccl` installs it."""

import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from accel_oneccl import OneCcl
from collective_checks import check_collectives
from losing_ranks import meet
from ranks import run_ranks
from timing import shorten_timeout
from vendor_stand_ins import write_distribution

needs_oneccl = pytest.mark.skipif(not OneCcl().installed(), reason="oneCCL is not installed")


@needs_oneccl
def test_oneccl_moves_real_data():
    run_ranks(check_collectives, 2, "oneccl")


@needs_oneccl
def test_a_dead_peer_hangs_the_library_but_the_caller_gets_its_timeout():
    def job(rank, size):
        dist.all_reduce(torch.ones(1))
        meet("reduced", rank, range(size))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        shorten_timeout(dist.group.WORLD, 8)
        with pytest.raises(dist.DistBackendError, match="all_reduce"):
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()
        return "survived"

    assert run_ranks(job, 2, "oneccl", may_die=[1])[0] == "survived"


@needs_oneccl
def test_messages_that_arrive_log_no_error(tmp_path):
    def job(rank, size):
        with open(tmp_path / f"log{rank}", "w") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        received = torch.zeros(2, 5)
        batch = [dist.P2POp(dist.isend, torch.ones(5), 1 - rank) for _ in received]
        for work in dist.batch_isend_irecv(
            batch + [dist.P2POp(dist.irecv, row, 1 - rank) for row in received]
        ):
            work.wait()
        return received.sum().item()

    assert run_ranks(job, 2, "oneccl") == [10, 10]
    assert not any("ERROR" in (tmp_path / f"log{rank}").read_text() for rank in range(2))


@needs_oneccl
def test_sums_of_16_bit_floats_are_rounded_as_torch_rounds_them():
    def job(rank, size):
        for dtype in (torch.bfloat16, torch.float16):
            parts = torch.rand(size, 1000, generator=torch.Generator().manual_seed(0)).to(dtype)
            dist.all_reduce(total := parts[rank].clone())
            assert torch.equal(total, parts[0] + parts[1]), dtype

    # This is oneCCL's choice on a CPU without AVX-512.
    run_ranks(job, 2, "oneccl", env={"CCL_BF16": "scalar"})


@needs_oneccl
def test_every_thread_stays_on_the_cores_that_the_rank_was_given():
    def job(rank, size):
        def threads():
            return set(map(int, os.listdir("/proc/self/task")))

        # oneCCL's own choice is the last core.
        os.sched_setaffinity(0, given := {min(os.sched_getaffinity(0))})
        older = threads()
        dist.init_process_group("oneccl", os.environ["INIT_METHOD"], rank=rank, world_size=size)
        dist.all_reduce(torch.ones(1))
        assert set().union(*map(os.sched_getaffinity, threads() - older)) == given

    run_ranks(job, 2)


@needs_oneccl
@pytest.mark.slow
def test_messages_in_several_groups_at_once_all_arrive():
    def job(rank, size):
        groups = [dist.group.WORLD, *(dist.new_group() for _ in range(3))]
        start = dist.irecv if rank else dist.isend
        for step in range(100):
            sent = torch.arange(20.0 * len(groups)).reshape(20, -1, 1) + step
            mine = torch.zeros_like(sent) if rank else sent
            works = [start(row[i], 1 - rank, group) for row in mine for i, group in enumerate(groups)]
            for work in works:
                work.wait()
            assert torch.equal(mine, sent)

    run_ranks(job, 2, "oneccl")


@needs_oneccl
@pytest.mark.slow
@pytest.mark.timeout(900)
def test_oneccl_passes_the_suite_on_three_ranks():
    command = [sys.executable, "-m", "accel_plugins", "test", "--backend", "oneccl", "--world-size", "3"]
    # Its ranks spin, so on few cores each message takes a time slice.
    subprocess.run([*command, "-k", "not (entries300 or program) or random0"], check=True)


@needs_oneccl
@pytest.mark.slow
def test_two_messages_to_one_peer_in_a_batch_keep_their_order():
    # oneCCL now and then swaps them, if they are in one group.
    command = [sys.executable, "-m", "accel_plugins", "test", "--backend", "oneccl", "--world-size", "3"]
    subprocess.run(
        [*command, "-k", "halo and n5x3 or many_messages and entries5", "--repeat", "20"], check=True
    )


def test_the_sycl_build_is_refused_before_it_can_crash(tmp_path, monkeypatch):
    write_distribution(tmp_path, "oneccl")
    write_distribution(tmp_path, "oneccl-cpu")
    (tmp_path / "oneccl_cpu-1.0.dist-info/RECORD").write_text("libccl.so.1,,3\n")
    (tmp_path / "libccl.so.1").write_text("much larger")
    monkeypatch.syspath_prepend(tmp_path)
    assert "overwritten" in OneCcl().probe().reason
    (tmp_path / "libccl.so.1").unlink()
    assert not OneCcl().probe()
