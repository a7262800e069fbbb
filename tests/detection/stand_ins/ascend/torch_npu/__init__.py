"""Stands in for torch-npu, with gloo on CPU tensors where it has HCCL."""

import os
import types

# So a script that imports this package before torch gets no other package's autoload.
os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

import torch
import torch.distributed as dist

from torch_npu import replacements

npu = types.ModuleType("npu")
npu.current = None
npu.device_count = lambda: int(os.environ.get("STAND_IN_DEVICES", "0"))
npu.is_available = lambda: npu.device_count() > 0
npu.set_device = lambda index: setattr(npu, "current", index)


def create_backend(options, pg_options):
    return dist.ProcessGroupGloo(options.store, options.group_rank, options.group_size, options.timeout)


torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
dist.is_hccl_available = lambda: not os.environ.get("STAND_IN_WITHOUT_BACKEND")
dist.Backend.register_backend("hccl", create_backend, extended_api=True, devices=["npu"])
dist.distributed_c10d._new_process_group_helper = replacements.make_group
dist.batch_isend_irecv = dist.distributed_c10d.batch_isend_irecv = replacements.start_batch
