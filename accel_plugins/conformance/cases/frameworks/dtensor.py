"""DTensor gives the values of plain tensors, whatever the placements."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from accel_plugins.conformance.case import Case
from accel_plugins.conformance.cases.frameworks.job import Job, Result, Results, case, needs_ranks, sample
from accel_plugins.conformance.setting import Setting

_CHOICES = (Replicate(), Shard(0), Shard(1), Partial())
_NAMES = ("replicate", "shard0", "shard1", "partial")


def cases(setting: Setting) -> Iterator[Case]:
    size = setting.world_size
    for shape in dict.fromkeys([(size,), (1, size), (size, 1), (2, 2)]):
        skip = needs_ranks(size, math.prod(shape))
        for first in _placements(len(shape)):
            variant = f"mesh{'x'.join(map(str, shape))}-{_label(first)}"
            yield case("dtensor_redistribute", variant, redistribute, shape, first, skip=skip)
            yield case("dtensor_mm", variant, mm, shape, first, skip=skip)
    yield case("checkpoint", "resharded", checkpoint)


def redistribute(job: Job, shape: tuple[int, ...], source: Sequence[Placement]) -> Results:
    """Go to every placement but Partial, which torch doesn't redistribute to. Shards are uneven."""
    mesh = job.mesh(*shape)
    value = _integers(0, 2 * job.size + 1, 3 * job.size + 2)
    for target in _placements(mesh.ndim, _CHOICES[:-1]):
        moved = _spread(job, value, mesh, source).redistribute(mesh, target)
        yield Result(f"to {_label(target)}", moved.to_local(), _local(value, mesh, target))


def mm(job: Job, shape: tuple[int, ...], first: Sequence[Placement]) -> Results:
    mesh = job.mesh(*shape)
    left, right = _integers(1, 2 * job.size, 3 * job.size), _integers(2, 3 * job.size, job.size)
    for second in _placements(mesh.ndim):
        product = torch.mm(_spread(job, left, mesh, first), _spread(job, right, mesh, second))
        yield Result(f"times {_label(second)}", product, left @ right)


def checkpoint(job: Job) -> Results:
    """Save shards of rows and load them as shards of columns."""
    import torch.distributed.checkpoint as dcp

    mesh = job.mesh(job.size)
    value = _integers(3, 2 * job.size + 1, 3 * job.size + 2)
    saved = {"sharded": _spread(job, value, mesh, [Shard(0)]), "plain": value.to(job.device)}
    blank = torch.zeros_like(value)
    sharded, plain = _spread(job, blank, mesh, [Shard(1)]), blank.to(job.device, copy=True)
    with tempfile.TemporaryDirectory(prefix="accel-plugins-") as own_folder:
        folder = job.context.exchange(own_folder)[0]
        if "False" in job.context.exchange(str(os.path.isdir(folder))):
            job.context.skip("the ranks share no temporary folder. Set TMPDIR to one on a shared file system")
        dcp.save(saved, checkpoint_id=folder)
        dcp.load({"sharded": sharded, "plain": plain}, checkpoint_id=folder)
        job.context.exchange()
    yield Result("the sharded tensor", sharded.to_local(), _local(value, mesh, [Shard(1)]))
    yield Result("the plain tensor", plain, value)


def _integers(seed: int, *shape: int) -> Tensor:
    """Return small whole numbers, whose sums and products are exact in any order."""
    return (sample(seed, *shape) * 4).round()


def _placements(ndim: int, choices: Sequence[Placement] = _CHOICES) -> list[tuple[Placement, ...]]:
    return list(itertools.product(choices, repeat=ndim))


def _label(placements: Sequence[Placement]) -> str:
    return "_".join(_NAMES[_CHOICES.index(placement)] for placement in placements)


def _spread(job: Job, value: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    """Make a DTensor without communicating."""
    local = _local(value, mesh, placements).contiguous().to(job.device, copy=True)
    return DTensor.from_local(local, mesh, placements, shape=value.shape, stride=value.stride())


def _local(value: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    """Return this rank's part of ``value``."""
    for count, index, placement in zip(mesh.shape, mesh.get_coordinate() or (), placements, strict=True):
        if isinstance(placement, Shard):
            length = value.size(placement.dim)
            chunk = -(-length // count)
            start = min(index * chunk, length)
            value = value.narrow(placement.dim, start, min(chunk, length - start))
        elif isinstance(placement, Partial):
            # Every rank has a different term, and all but the first rank's `value` cancel in the sum.
            value = value * (index == 0) + (2 * index + 1 - count)
    return value
