"""Sends an FSDP model's weights to a separate job after each step. The server dies once, and joins again.

    torchrun --standalone --nproc-per-node 2 examples/send_weights.py train &
    torchrun --standalone --nproc-per-node 3 --max-restarts 1 examples/send_weights.py serve

The trainer keeps the store where the two jobs meet.
"""

import argparse
import os
import signal
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import accel_plugins
from accel_plugins.frameworks.weights import load_weights, send_weights

parser = argparse.ArgumentParser()
parser.add_argument("job", choices=["train", "serve"])
parser.add_argument("--backend", default="shm")
parser.add_argument("--address", default="127.0.0.1", help="of the trainer's rank 0")
parser.add_argument("--port", type=int, default=29600)
parser.add_argument("--servers", type=int, default=3, help="the ranks of the serving job")
options = parser.parse_args()

STEPS, BUCKET_BYTES, TIMEOUT = 6, 64 << 10, timedelta(minutes=3)

device = accel_plugins.init_process_group(options.backend)
rank = dist.get_rank()
torch.manual_seed(0)
inputs = torch.randn(64, 8).to(device)
model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 255), nn.Tanh(), nn.Linear(255, 1))
model.register_buffer("step", torch.tensor(0))
model.to(device)


def loss_of(batch):
    return nn.functional.mse_loss(model(batch), batch.sum(dim=1, keepdim=True))


def join(store, place):
    size = 1 + options.servers
    return accel_plugins.create_group(options.backend, store=store, rank=place, size=size, timeout=TIMEOUT)


def train():
    fully_shard(model, mesh=dist.init_device_mesh(device.type, [dist.get_world_size()]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    store = group = None
    if rank == 0:
        store = dist.TCPStore(options.address, options.port, is_master=True, wait_for_workers=False)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_of(inputs[rank :: dist.get_world_size()]).backward()
        optimizer.step()
        model.step.fill_(step)

        is_sent = torch.zeros(1, device=device)
        while not is_sent:
            if rank == 0 and group is None:
                group = join(store, 0)
            try:
                send_weights(group, model.state_dict().items(), BUCKET_BYTES)
                is_sent += 1
            except dist.DistBackendError:
                print(f"step {step}: the server is lost", flush=True)
                group = None
            dist.broadcast(is_sent, src=0)  # only rank 0 knows

        with torch.no_grad():
            loss = loss_of(inputs).item()
        model.reshard()
        if rank == 0:
            print(f"step {step} loss {loss:.6f}", flush=True)
    if group is not None:
        group.shutdown()


def serve():
    group = join(dist.TCPStore(options.address, options.port, timeout=TIMEOUT), 1 + rank)
    while model.step < STEPS:
        load_weights(group, model.state_dict())
        print(f"server {rank} step {int(model.step)} loss {loss_of(inputs).item():.6f}\n", end="", flush=True)
        if (rank, int(model.step), os.environ["TORCHELASTIC_RESTART_COUNT"]) == (0, STEPS // 2, "0"):
            os.kill(os.getpid(), signal.SIGKILL)
    group.shutdown()


train() if options.job == "train" else serve()
dist.destroy_process_group()
