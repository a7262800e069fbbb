"""What a table may declare beyond NCCL's calls."""

import ctypes

import pytest
import torch
import torch.distributed as dist

from accel_plugins import CclCommunicator, CclPlugin, CclTable, PluginError
from ranks import run_ranks


def plugin_for(library, **fields):
    table = CclTable(libraries=[library], prefix="standin", in_progress=7, nonblocking=True, **fields)
    communicator = type("Library", (CclCommunicator,), {"table": table})
    return type("Plugin", (CclPlugin,), {"name": "table", "device_type": "cpu", "communicator": communicator})


def test_a_declared_all_to_all_v_takes_unequal_and_empty_parts(build_library):
    library = build_library("uneven")

    def main(rank, size):
        sent, expected = (
            [(rank + peer) % 3 for peer in range(size)],
            [(rank + peer) % 3 for peer in range(size)],
        )
        output = torch.empty(sum(expected))
        dist.all_to_all_single(output, torch.full([sum(sent)], float(rank)), expected, sent)
        assert output.tolist() == [peer for peer in range(size) for _ in range(expected[peer])]
        return ctypes.c_int.in_dll(ctypes.CDLL(library), "uneven_calls").value

    assert run_ranks(main, 3, "table", plugins=[plugin_for(library, all_to_all_v=True)]) == [1] * 3


def test_each_reduce_op_may_have_its_own_dtypes(library):
    dtypes = {"sum": ["float32", "int32"], "max": ["int32"]}
    capabilities = plugin_for(library, reduce_ops={"sum": 0, "max": 2}, reduce_dtypes=dtypes)().capabilities
    pairs = [(dtype, op) for dtype in ("float32", "int32", "int64") for op in ("sum", "max")]
    found = [each for each in pairs if capabilities.find("all_reduce", *each)]
    assert found == [("float32", "sum"), ("int32", "sum"), ("int32", "max")]
    with pytest.raises(PluginError, match="unknown name 'avg'"):
        plugin_for(library, reduce_dtypes={"avg": ["float32"]})
