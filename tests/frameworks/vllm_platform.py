"""A vendor's vLLM platform plugin, whose device is the CPU and whose backend is ``shm``."""

from vllm.platforms.interface import Platform, PlatformEnum

from accel_plugins.frameworks.vllm import PlatformMixin


class AcmePlatform(PlatformMixin, Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "shm"
