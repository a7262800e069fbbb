"""Stands in for the functions with which torch-npu replaces torch's. They never call the ones they replace.

They behave as torch_npu/distributed/distributed_c10d.py does in Ascend/pytorch at 9e73e70.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed import Backend, ProcessGroup
from torch.distributed import distributed_c10d as c10d

TYPES = ProcessGroup.BackendType


def make_group(
    size, rank, ranks, backend, store, name, backend_options=None, timeout=None, device_id=None, **others
):
    """On every release of torch this keeps the ways of 2.13: a creator is not told the group."""
    if ranks and dist.get_rank() not in ranks:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    store = dist.PrefixStore(f"{name}/", store)
    group, config = ProcessGroup(store, rank, size), c10d.BackendConfig(backend)
    backends = config.get_device_backend_map()
    if backend == Backend.UNDEFINED:
        group._set_default_backend(TYPES.CUSTOM if "hccl" in backends.values() else TYPES.GLOO)
    elif ":" not in backend:
        group._set_default_backend(Backend.backend_type_map[backend])
    elif not Backend._plugins.keys():
        group._set_default_backend(TYPES.GLOO)
    if device_id:
        group.bound_device_id = device_id

    made = None
    for device, its_backend in backends.items():
        options = c10d._DistributedBackendOptions()
        options.store, options.timeout = dist.PrefixStore(f"{device}/", store), timeout
        options.group_rank, options.group_size = rank, size
        options.group_id, options.global_ranks_in_group = name, ranks
        if made is None or len(set(backends.values())) > 1:
            made = _create(its_backend, options, backend_options)
        group._register_backend(torch.device(device), *made)
    group._set_group_name(name)
    group._set_group_desc(others.get("group_desc") or "undefined")
    if device_id and group._get_backend(device_id).supports_splitting:
        group._get_backend(device_id).eager_connect_single_device(device_id)

    world = c10d._world
    world.pg_map[group], world.pg_names[group] = (backend, store), name
    c10d._register_process_group(name, group)
    world.pg_backend_config[group], world.pg_to_tag[group] = str(config), f"ptd:{name}"
    for tag in ("", f"ptd:{name}"):
        world.tags_to_pg.setdefault(tag, []).append(group)
    return group, store


def _create(backend, options, backend_options):
    plain = options.store, options.group_rank, options.group_size, options.timeout
    if backend == "gloo":
        return TYPES.GLOO, dist.ProcessGroupGloo(*plain)
    creator, extended_api = Backend._plugins[backend.upper()]
    return TYPES.CUSTOM, creator(options, backend_options) if extended_api else creator(*plain)


def start_batch(ops):
    """It never asks whether the backend coalesces. With STAND_IN_CHIP, CPU tensors play the NPU's."""
    group, device, chip = ops[0].group, ops[0].tensor.device, os.environ.get("STAND_IN_CHIP")
    if chip == "new":
        with c10d._coalescing_manager(group, device, async_ops=True) as manager:
            for each in ops:
                each.op(each.tensor, each.peer, each.group, each.tag)
        return manager.works
    if chip == "old":
        kinds, tensors = [each.op.__name__ for each in ops], [each.tensor for each in ops]
        peers = [dist.get_group_rank(group, each.peer) for each in ops]
        return [group._get_backend(device).batch_isend_irecv(kinds, tensors, peers)]
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in ops]
