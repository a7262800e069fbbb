"""Starts and stops a job on the sim device again and again, and checks every rank's exit status.

    python benchmarks/sim_start_stop.py --runs 200

The job has two ranks, on `simccl` and `relay`, under both schedules and with five endings: a destroy, an
abort, and an exit with nothing, collectives or a receive pending. Every rank must exit with status 0.
Ranks are forked from this process, which has done their imports, and leave through the interpreter's exit.
"""

from __future__ import annotations

import argparse
import faulthandler
import gc
import itertools
import os
import shutil
import signal
import sys
import tempfile

import torch
import torch.distributed as dist

import accel_plugins.bridge.factory
import accel_plugins.detection.start
import accel_relay.communicator  # noqa: F401
import accel_sim.simccl  # noqa: F401
from accel_sim import runtime

WORLD_SIZE = 2
BACKENDS = ("simccl", "relay")
SCHEDULES = ("lazy", "side_first")
ENDINGS = ("destroy", "exit", "exit with work queued", "exit with a receive pending", "abort")
RANK_SECONDS = 120


def rank_main(rank: int, folder: str, backend: str, schedule: str, ending: str) -> None:
    faulthandler.enable()
    signal.alarm(RANK_SECONDS)
    torch.set_num_threads(1)
    os.environ.update(
        ACCEL_PLUGINS_SIM=str(WORLD_SIZE), ACCEL_PLUGINS_SIM_SCHEDULE=schedule, GLOO_SOCKET_IFNAME="lo"
    )
    runtime.install()
    device = accel_plugins.init_process_group(
        backend, f"file://{folder}/store", rank=rank, world_size=WORLD_SIZE, device="sim"
    )
    weight = torch.full((256,), rank + 1.0, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(weight.square().sum(), weight)
    future = dist.all_reduce(gradient, async_op=True).get_future()
    assert future.then(lambda done: done.value()[0] / 2).wait().tolist() == [3.0] * 256
    dist.barrier()
    if ending == "destroy":
        dist.destroy_process_group()
    elif ending == "exit with work queued":
        for _ in range(20):
            dist.all_reduce(gradient * 2, async_op=True)
        gradient.add_(1)
    elif ending == "exit with a receive pending" and rank == 0:
        dist.irecv(gradient, 1)
    elif ending == "abort":
        dist.distributed_c10d._abort_process_group()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = parser.parse_args().runs
    runtime.check_installable()  # compiles the device
    gc.freeze()  # or every rank spends most of its time collecting the objects of torch
    failures = 0
    for settings in itertools.islice(itertools.cycle(itertools.product(BACKENDS, SCHEDULES, ENDINGS)), runs):
        folder = tempfile.mkdtemp()
        children = []
        for rank in range(WORLD_SIZE):
            if (child := os.fork()) == 0:
                rank_main(rank, folder, *settings)
                return 0
            children.append(child)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        shutil.rmtree(folder)
        if any(statuses):
            failures += 1
            print(f"{', '.join(settings)}: exit statuses {statuses}", flush=True)
    print(f"torch {torch.__version__}: every rank exited with status 0 in {runs - failures} of {runs} runs")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
