"""Training with each kind of parallelism gives the weights that one process gets."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.frameworks.job import (
    WIDTH,
    Job,
    Result,
    Results,
    batch,
    blocks,
    case,
    needs_ranks,
    parameters,
    seeded,
    train,
)
from accel_plugins.conformance.setting import Needs, Setting


def cases(setting: Setting) -> Iterator[Case]:
    size = setting.world_size
    yield case("ddp", "plain", ddp, uses_streams=setting.has_streams)
    yield case("ddp", "comm_hook", ddp, True, uses_streams=setting.has_streams)
    yield case("ddp", "unused_parameters", ddp_with_unused_parameters)
    yield case("fsdp2", "sharded", fsdp2, uses_streams=setting.has_streams)
    yield case("fsdp2", "hybrid", fsdp2, 2, uses_streams=setting.has_streams, skip=needs_ranks(size, 4))
    # FSDP1 takes no CPU.
    yield from [case("fsdp1", "sharded", fsdp1, uses_streams=setting.has_streams)] * (
        setting.device_type != "cpu"
    )
    yield case("tensor_parallel", "mlp", tensor_parallel)
    for schedule in ("GPipe", "1F1B"):
        skip = "" if size > 1 else "it needs 2 ranks"
        yield case("pipeline", schedule, pipeline, schedule, needs=Needs("transfer", "float32"), skip=skip)


def ddp(job: Job, comm_hook: bool = False) -> Results:
    # Only rank 0 starts with the reference's weights, and small buckets put several calls in flight.
    model = nn.parallel.DistributedDataParallel(blocks(seed=job.rank).to(job.device), bucket_cap_mb=1e-4)
    if comm_hook:
        model.register_comm_hook(None, _average)
    yield from _train_on_own_rows(job, model)


# DDP compares a hook's annotations with classes, so it refuses postponed ones.
def _average(state, bucket):  # type: ignore[no-untyped-def]
    future = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return future.then(lambda done: done.value()[0] / dist.get_world_size())


class _Branches(nn.Module):
    """A model of which each rank uses other parameters, and one layer is used by none."""

    def __init__(self) -> None:
        super().__init__()
        self.branches = seeded(nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)))

    def forward(self, rows: Tensor, rank: int) -> Tensor:
        """Ranks take different branches, and none takes the last."""
        return list(self.branches.children())[rank % 2](rows)


def ddp_with_unused_parameters(job: Job) -> Results:
    model = nn.parallel.DistributedDataParallel(_Branches().to(job.device), find_unused_parameters=True)
    train(model, lambda step: model(job.own(batch(job, step)), job.rank))

    reference = _Branches()

    def every_rank(step: int) -> Tensor:
        return torch.cat(
            [reference(rows, rank) for rank, rows in enumerate(batch(job, step).chunk(job.size))]
        )

    train(reference, every_rank)
    yield from parameters(model, reference)


def fsdp2(job: Job, replicas: int = 1) -> Results:
    from torch.distributed.fsdp import fully_shard

    mesh = job.mesh(job.size) if replicas == 1 else job.mesh(replicas, job.size // replicas)
    model = blocks().to(job.device)
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    yield from _train_on_own_rows(job, model)


def fsdp1(job: Job) -> Results:
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    model = FullyShardedDataParallel(
        blocks(), auto_wrap_policy=ModuleWrapPolicy([nn.Linear]), device_id=job.device
    )
    train(model, lambda step: model(job.own(batch(job, step))))
    with model.summon_full_params(model):
        yield from parameters(model, _reference(job))


def _reference(job: Job) -> nn.Module:
    reference = blocks()
    train(reference, lambda step: reference(batch(job, step)))
    return reference


def _train_on_own_rows(job: Job, model: nn.Module) -> Results:
    train(model, lambda step: model(job.own(batch(job, step))))
    yield from parameters(model, _reference(job))


def tensor_parallel(job: Job) -> Results:
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    hidden = 3 * job.size
    model = blocks(hidden=hidden, seed=job.rank).to(job.device)
    for block in model:
        parallelize_module(block, job.mesh(job.size), {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(model, lambda step: model(batch(job, step).to(job.device)))
    reference = blocks(hidden=hidden)
    train(reference, lambda step: reference(batch(job, step)))
    yield from parameters(model, reference)


def pipeline(job: Job, schedule: str) -> Results:
    from torch.distributed import pipelining

    if torch.__version__.startswith("2.9."):
        job.context.skip(
            "torch 2.9's pipelines begin by sending an int64 to a float32 buffer of half its size"
        )
    if torch.__version__.startswith("2.12.") and job.device.type not in ("cpu", "cuda"):
        job.context.skip("torch 2.12's pipelines ask CUDA for the random state of any device")

    def loss(output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square().sum()

    rows, target = batch(job, 0), batch(job, 1)
    module = blocks(job.size)[job.rank].to(job.device)
    stage = pipelining.PipelineStage(module, job.rank, job.size, job.device)
    runner = getattr(pipelining, f"Schedule{schedule}")(stage, job.size, loss, scale_grads=False)
    inputs = [rows.to(job.device)] if stage.is_first else []
    runner.step(*inputs, target=target.to(job.device) if stage.is_last else None)

    reference = blocks(job.size)
    loss(reference(rows), target).backward()
    for (name, got), expected in zip(
        module.named_parameters(), reference[job.rank].parameters(), strict=True
    ):
        assert got.grad is not None and expected.grad is not None
        yield Result(f"gradient of {name}", got.grad, expected.grad)
