import subprocess
import sys

import pytest

JOB = """
import os, signal, sys
import torch, torch.distributed as dist

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group(sys.argv[1])
for step in range(20):
    if step == 10 and dist.get_rank() == attempt:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(total := torch.full((100_000,), float(step)))
    assert total.eq(2 * step).all()
os.write(1, f"rank {dist.get_rank()} finished in attempt {attempt}\\n".encode())
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["shm", "relay"])
def test_a_job_comes_back_after_each_rank_was_killed_once(backend, tmp_path):
    (job := tmp_path / "job.py").write_text(JOB)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "--max-restarts=2", job, backend]
    result = subprocess.run(command, capture_output=True, text=True, timeout=250)

    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == [f"rank {rank} finished in attempt 2" for rank in range(2)]
