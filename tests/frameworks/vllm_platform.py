"""A vendor's vLLM platform plugin. By default its device is the CPU and its backend is ``shm``."""

import os

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from accel_plugins.frameworks.vllm import PlatformMixin


class AcmePlatform(PlatformMixin, Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "sim" if hasattr(torch, "sim") else "cpu"
    dispatch_key = "PrivateUse1" if hasattr(torch, "sim") else "CPU"
    dist_backend = os.environ.get("ACME_BACKEND", "shm")

    @classmethod
    def support_static_graph_mode(cls):
        return "ACME_HAS_GRAPHS" in os.environ
