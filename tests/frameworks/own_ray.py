"""A Ray cluster that can reach nothing, for the jobs that ``test_ray.py`` starts."""

import socket
import sys

import ray
import torch

BACKEND = sys.argv[1]


def start():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this through test_ray.py"
    ray.init(
        "local",
        num_cpus=8,
        num_gpus=0,
        object_store_memory=100 << 20,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )


def take_device(index):
    """No process takes device 0, which is where a thread that has chosen none would allocate."""
    if not hasattr(torch, "sim"):
        return torch.device("cpu")
    torch.sim.set_device(1 + index)
    return torch.device("sim", 1 + index)
