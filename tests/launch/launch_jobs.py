"""Functions for the launch tests to call on ranks."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def add_ranks(rank, offset):
    total = torch.tensor(rank.rank + offset, device=rank.device)
    dist.all_reduce(total)
    return rank.rank, total.item()


def fail_on_rank_one(rank, how):
    if rank.rank == 1:
        print("last words")
        if how == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        if how == "raise":
            raise KeyError("planted")
        time.sleep(600)


def record_processes_and_sleep(rank, folder):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(folder, f"partial{rank.rank}").write_text(f"{os.getpid()} {os.getppid()} {child.pid}")
    Path(folder, f"partial{rank.rank}").rename(Path(folder, f"ids{rank.rank}"))
    time.sleep(600)
