"""Gaudi's table on CPU tensors, against stand-ins for its C library and its Python package."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

import accel_plugins
from collective_checks import check_collectives
from ranks import run_ranks
from vendor_stand_ins import install_stand_in, use_site


@pytest.fixture
def run(tmp_path, build_library):
    site = install_stand_in("gaudi", tmp_path)
    env = {"ACCEL_PLUGINS_HCCL_LIBRARY": build_library("gaudi"), "STAND_IN_DEVICES": "3"}

    def run(function, members=lambda table: {}):
        def job(rank, size):
            import os

            use_site(site)
            from accel_hccl.pyhccl import GaudiCommunicator

            assert accel_plugins.probe_backend("pyhccl").devices == 3

            @accel_plugins.register
            class OnCpu(accel_plugins.CclPlugin):
                name = "gaudi_on_cpu"
                device_type = "cpu"
                communicator = type("Changed", (GaudiCommunicator,), members(GaudiCommunicator.table))

            dist.init_process_group(OnCpu.name, os.environ["INIT_METHOD"], rank=rank, world_size=size)
            return function(rank, size)

        return run_ranks(job, 3, env=env)

    return run


def test_every_collective_is_right_under_gaudis_conventions(run):
    run(check_collectives)


def test_nccls_codes_for_min_and_max_would_be_wrong(run):
    def largest_rank(rank, size):
        value = torch.tensor([rank], dtype=torch.int32)
        dist.all_reduce(value, dist.ReduceOp.MAX)
        return value.item()

    assert run(largest_rank) == [2, 2, 2]
    assert (
        run(largest_rank, lambda table: {"table": dataclasses.replace(table, reduce_ops={"max": 2})})
        == [0] * 3
    )


@pytest.mark.parametrize("hook", ["acquire", "stream"])
def test_the_library_refuses_an_unlocked_address_and_a_null_stream(run, hook):
    def job(rank, size):
        with pytest.raises(RuntimeError, match="invalid argument: refused by the stand-in"):
            dist.all_reduce(torch.ones(4))

    run(job, lambda table: {hook: getattr(accel_plugins.CclCommunicator, hook)})


def test_every_address_is_released_also_after_a_failure(run):
    def members(table):
        refused = dataclasses.replace(table, reduce_ops={**table.reduce_ops, "avg": 4})
        return {"table": refused, "release": lambda self, tensor, address: table.library.cdll.unlockAddress()}

    def job(rank, size):
        from accel_hccl.pyhccl import GaudiCommunicator

        dist.all_to_all_single(torch.empty(size), torch.ones(size))
        dist.reduce(torch.ones(4), 0)
        with pytest.raises(RuntimeError, match="invalid argument"):
            dist.all_reduce(torch.ones(4), dist.ReduceOp.AVG)
        return GaudiCommunicator.table.library.cdll.lockedAddresses()

    assert run(job, members) == [0, 0, 0]
