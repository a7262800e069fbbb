import os
from pathlib import Path

import torch
import torch.distributed as dist

from habana_frameworks.torch import hpu, overwrites

built_for = Path(__file__).with_name("required_version.txt").read_text()
assert torch.__version__.split(".")[:2] == built_for.split(".")[:2], f"built for torch {built_for}"

# The card is chosen now, and only if a launcher has set its variables.
if (
    "HLS_MODULE_ID" not in os.environ
    and "LOCAL_RANK" in os.environ
    and os.environ.get("WORLD_SIZE", "1") != "1"
):
    cards = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
    os.environ["HLS_MODULE_ID"] = cards[int(os.environ["LOCAL_RANK"])]


def create_backend(options, pg_options):
    hpu.acquired_card = os.environ.get("HLS_MODULE_ID", "any")
    return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)


torch._register_device_module("hpu", hpu)
if not os.environ.get("STAND_IN_WITHOUT_BACKEND"):
    dist.Backend.register_backend("hccl", create_backend, devices=["hpu"], extended_api=True)
dist.init_process_group, dist.new_group = overwrites.init_process_group, overwrites.new_group
