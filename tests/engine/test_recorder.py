import os
import pickle
import signal
import subprocess
import sys
import time
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from collective_checks import check_collectives
from ranks import run_ranks
from toy_backends import store


def analyse(folder):
    command = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", str(folder)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout + result.stderr


@pytest.mark.skipif(
    not find_spec("torch.distributed.flight_recorder"), reason="this torch has no torchfrtrace"
)
def test_torchfrtrace_names_the_rank_that_diverged(tmp_path):
    def main(rank, size):
        check_collectives(rank, size)
        dist.all_gather([torch.ones(peer) for peer in range(size)], torch.ones(rank))
        if rank == 2:
            while not (tmp_path / "rank_2").exists():
                time.sleep(0.05)
            return
        options = dist.AllreduceOptions()
        options.timeout = timedelta(seconds=1)
        with pytest.raises(dist.DistBackendError, match=str(tmp_path)):
            dist.group.WORLD.allreduce([torch.ones(4)], options).wait()

    run_ranks(main, 3, "shm", env={"TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "rank_")})
    report = analyse(tmp_path)
    assert "missing ranks: {2}" in report and "nccl:all_reduce" in report
    assert report.count("collective: ") == 1, report


def test_a_signal_dumps_the_last_operations_even_while_the_rank_is_blocked(tmp_path):
    def main(rank, size):
        for count in range(1, 6):
            dist.all_reduce(torch.ones(count))
        if rank == 0:
            store().set("pid", str(os.getpid()))
        else:
            dump, pid = Path(tmp_path / "rank_0"), int(store().get("pid"))
            while not dump.exists() or "barrier" not in str(dump.read_bytes()):
                os.kill(pid, signal.SIGUSR2)
                time.sleep(0.2)
        dist.barrier()

    env = {"TORCH_FR_DUMP_TEMP_FILE": str(tmp_path / "rank_"), "TORCH_FR_BUFFER_SIZE": "3"}
    run_ranks(main, 2, "shm", env=env)
    entries = pickle.loads((tmp_path / "rank_0").read_bytes())["entries"]
    assert [entry["collective_seq_id"] for entry in entries] == [4, 5, 6]
    assert [entry["input_sizes"] for entry in entries[:2]] == [[[4]], [[5]]]


def test_collectives_show_in_the_profiler():
    def main(rank, size):
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(1))
            dist.broadcast(torch.ones(1), 0, async_op=True).wait()
        return {event.name for event in profile.events()}

    (names,) = run_ranks(main, 1, "shm")
    assert {"accel_plugins::all_reduce", "accel_plugins::broadcast", "accel_plugins::wait"} <= names
