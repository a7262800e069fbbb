"""The stand-in library on sim's streams, declared as ``pynccl`` is."""

import ctypes
import os

import torch

from accel_plugins import CclCommunicator, CclPlugin, CclTable, register
from accel_sim import driver

_SHARED = ("GetUniqueId", "GetErrorString", "GetVersion", "CommInitRank")


class Library(CclCommunicator):
    table = CclTable(
        libraries=["libstreamed.so"],
        path_variable="STREAMED_LIBRARY",
        prefix="streamed",
        symbols={"CommDestroy": "streamedCommAbort", **{name: f"standin{name}" for name in _SHARED}},
        lacks=("Reduce",),
        reduce_dtypes=("int32", "int64", "float32", "float64", "bfloat16"),
        in_progress=7,
        nonblocking=True,
        stream_ordered=True,
        fixed_streams=True,
        ordered_launches=True,
    )

    def connect(self):
        ctypes.CDLL(os.environ["STREAMED_LIBRARY"]).streamedUse(driver.load().sim_queue)
        return super().connect()

    def stream(self):
        stream = torch.accelerator.current_stream(self.group.device)
        return stream.device_index + 1 << 32 | stream.stream_id


@register
class Streamed(CclPlugin):
    name, device_type, api_version, communicator = "streamed", "sim", 2, Library
    default_for_device = False
