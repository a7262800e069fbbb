"""Trains small models with DeepSpeed's ZeRO, MoE and pipeline. On a CPU, DeepSpeed asks for gloo.

pip install deepspeed
ACCEL_PLUGINS_REPLACE=gloo=shm torchrun --standalone --nproc-per-node 2 examples/train_deepspeed.py
"""

import itertools

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.pipe import PipelineModule
from torch import nn
from torch.nn.functional import mse_loss

WIDTH, STEPS = 16, 4


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        ranks = dist.get_world_size()
        self.layer = MoE(WIDTH, nn.Linear(WIDTH, WIDTH), num_experts=2 * ranks, ep_size=ranks, min_capacity=0)

    def forward(self, inputs):
        return self.layer(inputs)[0]


def layers(*middle):
    torch.manual_seed(0)
    return [nn.Linear(WIDTH, WIDTH), nn.Tanh(), *(make() for make in middle), nn.Linear(WIDTH, WIDTH)]


def start(model, **config):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    config["train_micro_batch_size_per_gpu"] = 8
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def batch(seed):
    inputs = torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs.sin()


def report(name, step, loss):
    if dist.get_rank() == 0:
        print(f"{name} step {step} loss {loss.item():.6f}")


def train(name, engine):
    inputs, targets = batch(dist.get_rank())
    for step in range(STEPS):
        loss = mse_loss(engine(inputs), targets)
        engine.backward(loss)
        engine.step()
        report(name, step, loss)


deepspeed.init_distributed()
if dist.get_rank() == 0:
    print(f"{dist.get_world_size()} rank(s) on cpu with {dist.get_backend()}")

for stage in (1, 2, 3):
    zero = {"stage": stage, "reduce_bucket_size": 1024, "allgather_bucket_size": 1024}
    zero["stage3_param_persistence_threshold"] = 0  # or these small parameters would stay whole
    train(f"ZeRO-{stage}", start(nn.Sequential(*layers()), zero_optimization=zero))

train("MoE", start(nn.Sequential(*layers(Experts))))

pipeline = start(PipelineModule(layers(), num_stages=2, loss_fn=mse_loss), gradient_accumulation_steps=2)
batches = itertools.cycle([batch(0), batch(1)])
for step in range(STEPS):
    report("pipeline", step, pipeline.train_batch(batches))

dist.destroy_process_group()
