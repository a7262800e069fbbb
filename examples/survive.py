"""Trains with DDP, loses a rank half way, shrinks the world and finishes.

    python examples/survive.py [BACKEND]

It starts its own ranks, since torchrun would end them all when one dies. It also keeps the store, so that
any rank may be lost.
"""

import os
import signal
import sys

import torch
import torch.distributed as dist
from torch import nn

import accel_plugins

RANKS, STEPS = 3, 20


def train(first_rank: int, backend: str, port: int) -> None:
    store = dist.TCPStore("127.0.0.1", port)
    device = accel_plugins.init_process_group(backend, store=store, rank=first_rank, world_size=RANKS)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    inputs = torch.randn(240, 8).to(device)

    step = 0
    while True:
        rank, world_size = dist.get_rank(), dist.get_world_size()
        try:
            # A survivor may be one step ahead of another. DDP starts from rank 0's weights, so take its step.
            parallel = nn.parallel.DistributedDataParallel(model)
            dist.broadcast(agreed := torch.tensor(step, device=device), src=0)
            step = int(agreed)
            if rank == 0:
                print(f"{world_size} rank(s) on {device.type} with {backend}", flush=True)
            while step < STEPS:
                if (first_rank, step) == (0, STEPS // 2):
                    os.kill(os.getpid(), signal.SIGKILL)
                batch = inputs[rank::world_size]
                optimizer.zero_grad()
                loss = nn.functional.mse_loss(parallel(batch), batch.sum(dim=1, keepdim=True))
                loss.backward()
                dist.all_reduce(total := loss.detach())
                mean = total.item() / world_size
                optimizer.step()
                if rank == 0:
                    print(f"step {step} loss {mean:.6f}", flush=True)
                step += 1
            break
        except RuntimeError:  # DDP passes on only the text of a DistBackendError
            parallel = loss = None  # or the old reducer would keep its hooks on the parameters
            if not (lost := accel_plugins.lost_ranks()):
                raise
            dist.shrink_group(lost)
    dist.destroy_process_group()


if __name__ == "__main__":
    backend = sys.argv[1] if len(sys.argv) > 1 else "shm"
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = torch.multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo"])  # DDP imports it, which is slow
    ranks = [context.Process(target=train, args=(rank, backend, server.port)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for process in ranks[1:]))
