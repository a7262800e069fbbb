"""All of pynccl that needs no GPU, against the NCCL wheel that torch brought."""

import ctypes
import re
from importlib import metadata
from pathlib import Path

import pytest
import torch

from accel_nccl import PyNccl
from accel_nccl.pynccl import NcclCommunicator
from accel_plugins.ccl.communicator import _ON_HOST
from accel_plugins.ccl.library import NonblockingConfig
from accel_plugins.ccl.table import CALLS

WHEELS = [
    wheel for name in ("nvidia-nccl-cu12", "nvidia-nccl-cu13") for wheel in metadata.distributions(name=name)
]
pytestmark = pytest.mark.skipif(not WHEELS, reason="this torch brought no NCCL wheel")
TABLE = NcclCommunicator.table

# The C type of each argument, and a pattern for its name in the header.
PARAMETERS = {
    "input": ("const void*", "sendbuff"),
    "output": ("void*", "recvbuff"),
    "count": ("size_t", ".*count"),
    "dtype": ("ncclDataType_t", "datatype"),
    "op": ("ncclRedOp_t", "op"),
    "root": ("int", "root"),
    "peer": ("int", "peer"),
    "rank": ("int", "rank"),
    "size": ("int", "nranks"),
    "comm": ("ncclComm_t", "comm"),
    "stream": ("cudaStream_t", "stream"),
    "id": ("ncclUniqueId", "commId"),
    "config": ("ncclConfig_t*", "config"),
    "result": ("ncclResult_t", "result"),
    "scalar": ("void*", "scalar"),
    "residence": ("ncclScalarResidence_t", "residence"),
    "op_out": ("ncclRedOp_t*", "op"),
    "id_out": ("ncclUniqueId*", "uniqueId"),
    "comm_out": ("ncclComm_t*", "comm"),
    "result_out": ("ncclResult_t*", "asyncError"),
    "version_out": ("int*", "version"),
}


@pytest.fixture(scope="module")
def header():
    text = Path(WHEELS[0].locate_file("nvidia/nccl/include/nccl.h")).read_text()
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL)


def test_the_library_is_the_one_that_torch_uses():
    assert Path(TABLE.library.path).samefile(WHEELS[0].locate_file("nvidia/nccl/lib/libnccl.so.2"))
    assert PyNccl().versions() == {"cuda": torch.version.cuda, "nccl": WHEELS[0].version}


def test_errors_come_in_nccls_words():
    library = TABLE.library
    with pytest.raises(RuntimeError, match="ncclGroupEnd failed with result 5: invalid usage"):
        library.check("GroupEnd", library.call("GroupEnd"))
    assert [library.call("GroupStart"), library.call("GroupEnd")] == [TABLE.success] * 2
    result = library.call("CommGetAsyncError", comm=None, result_out=ctypes.byref(ctypes.c_int()))
    with pytest.raises(RuntimeError, match="result 4: invalid argument"):
        library.check("CommGetAsyncError", result)


def test_the_codes_are_the_headers(header):
    enums = {name: int(value) for name, value in re.findall(r"\bnccl(\w+)\s*=\s*(\d+)", header)}
    assert TABLE.dtypes == {name: enums[name.capitalize()] for name in TABLE.dtypes}
    spelled = {"sum": "Sum", "product": "Prod", "max": "Max", "min": "Min"}
    assert TABLE.reduce_ops == {name: enums[word] for name, word in spelled.items()}
    assert (TABLE.success, TABLE.in_progress) == (enums["Success"], enums["InProgress"])
    assert enums["ScalarHostImmediate"] == _ON_HOST
    assert re.search(rf"#define NCCL_UNIQUE_ID_BYTES {TABLE.id_bytes}\b", header)


def test_the_config_begins_as_the_headers_does(header):
    members = re.findall(r"([\w ]+) (\w+);", header.partition("typedef struct ncclConfig_v")[2])
    c_types = {"size_t": ctypes.c_size_t, "unsigned int": ctypes.c_uint, "int": ctypes.c_int}
    assert NonblockingConfig._fields_ == [(name, c_types[kind.strip()]) for kind, name in members[:4]]
    assert hex(NonblockingConfig().magic) in header
    assert TABLE.nonblocking and TABLE.library.has("CommInitRankConfig")


@pytest.mark.parametrize("call", CALLS)
def test_the_arguments_are_the_headers(header, call):
    prototype = re.search(rf"\b{TABLE.symbol(call)}\(([^)]*)\);", header)
    assert bool(prototype) == TABLE.library.has(call)
    if prototype:
        parameters = [re.fullmatch(r"\s*(.*?)\s*(\w+)\s*", each) for each in prototype[1].split(",")]
        found = [(match[1].replace(" *", "*"), match[2]) for match in parameters if match and match[1]]
        for argument, (c_type, name) in zip(CALLS[call], found, strict=True):
            assert c_type == PARAMETERS[argument][0]
            assert re.fullmatch(PARAMETERS[argument][1], name)
