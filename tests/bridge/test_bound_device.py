"""Groups that are made in a world with a bound device."""

import dataclasses
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import accel_plugins
from accel_sim import Simccl
from sim_ranks import run_on_sim

# With an empty cache, the simulated device and the C++ bridge are compiled first.
pytestmark = pytest.mark.timeout(900)


class Unsplittable(Simccl):
    """A backend without ``split_group``, like XCCL and a vendor's default plugin."""

    name = "unsplittable"
    default_for_device = False

    @property
    def capabilities(self):
        return dataclasses.replace(super().capabilities, supports_splitting=False)


def total(group, device="cpu"):
    dist.all_reduce(value := torch.ones(1, device=device), group=group)
    return value.item()


def start_with_torch(backend):
    dist.init_process_group(
        backend, store=dist.HashStore(), rank=0, world_size=1, device_id=torch.device("sim:0")
    )


def test_torch_binds_a_cpu_group_to_the_worlds_device_and_only_the_sdks_world_is_spared():
    def main(rank, size):
        for _ in ("unpatched", "patched"):
            start_with_torch("simccl")
            with pytest.raises(RuntimeError, match="No backend type associated with device type sim"):
                dist.new_group(backend="gloo")
            dist.destroy_process_group()
            accel_plugins.init_process_group()
            assert total(dist.new_group(backend="gloo")) == 1
            dist.destroy_process_group()

    run_on_sim(main, 1)


@pytest.mark.parametrize(
    "arguments", [{}, {"cpu_backend": "gloo"}, {"backend": "relay"}, {"backend": "unsplittable"}], ids=str
)
def test_cpu_groups_meshes_and_splits_work_after_autodetection(arguments):
    def main(rank, size):
        device = accel_plugins.init_process_group(init_method=os.environ["INIT_METHOD"], **arguments)
        for backend in ("gloo", "cpu:gloo", "shm"):
            assert total(dist.new_group(backend=backend)) == 2
        with pytest.raises(ValueError, match=r"range|world_size"):
            dist.new_group([0, 5], backend="gloo")
        mesh = init_device_mesh("sim", (2, 1))
        assert [total(mesh.get_group(dimension), device) for dimension in range(2)] == [2, 1]
        if dist.get_backend() != "unsplittable":
            assert dist.new_group().bound_device_id == device
            if torch.__version__ >= "2.13":  # older releases split only on cuda
                assert total(dist.split_group(split_ranks=[[0, 1]]), device) == 2
        dist.barrier()

    run_on_sim(main, 2, plugins=[Unsplittable])


def test_a_backend_that_cannot_split_keeps_the_device_that_was_asked_for():
    def main(rank, size):
        accel_plugins.init_process_group("unsplittable", device="sim:1")
        return [
            accel_plugins.get_communicator(group, "sim").group.device.index
            for group in (None, dist.new_group())
        ]

    assert run_on_sim(main, 1, plugins=[Unsplittable]) == [[1, 1]]
