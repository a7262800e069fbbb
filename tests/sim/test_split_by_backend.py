import os

import pytest
import torch
import torch.distributed as dist

from sim_ranks import run_on_sim

pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch splits only by its own names")


def test_a_split_by_relays_name_keeps_the_renamed_device():
    def main(rank, size):
        place = {"world_size": size, "rank": rank, "device_id": torch.device("sim", rank)}
        dist.init_process_group("relay", os.environ["INIT_METHOD"], **place)
        group = dist.split_group(split_ranks=[[0, 1]], backend="relay")
        dist.all_reduce(total := torch.ones(1, device="sim"), group=group)
        return total.item()

    assert run_on_sim(main, 2) == [2, 2]
