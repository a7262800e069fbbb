"""The stand-in library holds its callers to NCCL's rules. All its ranks are in this process."""

import ctypes
import time

import pytest

from accel_plugins import CclTable
from accel_plugins.ccl.library import NonblockingConfig

SUCCESS, INVALID_ARGUMENT, INVALID_USAGE, IN_PROGRESS = 0, 4, 5, 7
BUFFER = (ctypes.c_int * 1)()
OPERANDS = {"input": BUFFER, "output": BUFFER, "count": 1, "dtype": 2, "op": 0, "stream": 1}


@pytest.fixture
def standin(library):
    return CclTable(libraries=[library], prefix="standin").library


@pytest.fixture
def connect(standin):
    made = []

    def connect():
        standin.call("GetUniqueId", id_out=ctypes.byref(unique_id := standin.id_type()))
        pair = [ctypes.c_void_p(), ctypes.c_void_p()]
        shared = {"size": 2, "id": unique_id, "config": ctypes.byref(NonblockingConfig())}
        for rank, comm in enumerate(pair):
            standin.call("CommInitRankConfig", comm_out=ctypes.byref(comm), rank=rank, **shared)
        made.extend(pair)
        assert [outcome(standin, comm) for comm in pair] == [SUCCESS] * 2
        return pair

    yield connect
    assert {standin.call("CommAbort", comm=comm) for comm in made} == {SUCCESS}


def outcome(standin, comm, patience=60):
    state, deadline = ctypes.c_int(IN_PROGRESS), time.monotonic() + patience
    while state.value == IN_PROGRESS and time.monotonic() < deadline:
        time.sleep(0.001)
        standin.call("CommGetAsyncError", comm=comm, result_out=ctypes.byref(state))
    return state.value


def test_only_the_first_send_in_each_direction_waits_for_its_receive(standin, connect):
    pair = connect()
    for sender, receiver in ((0, 1), (1, 0)):
        for patience, unmatched in ((0.1, IN_PROGRESS), (60, SUCCESS)):
            standin.call("Send", comm=pair[sender], peer=receiver, **OPERANDS)
            assert outcome(standin, pair[sender], patience) == unmatched
            standin.call("Recv", comm=pair[receiver], peer=sender, **OPERANDS | {"stream": None})
            assert [outcome(standin, comm) for comm in pair] == [SUCCESS] * 2


def test_a_call_on_a_stream_waits_for_one_that_another_communicator_launched_earlier(standin, connect):
    first, second = connect(), connect()
    # Rank 1 names no stream, as it would otherwise share rank 0's device.
    elsewhere = OPERANDS | {"stream": None}
    for comm, operands in ((first[0], OPERANDS), (second[0], OPERANDS), (second[1], elsewhere)):
        standin.call("AllReduce", comm=comm, **operands)
    assert outcome(standin, second[1], 0.1) == IN_PROGRESS
    assert standin.call("AllReduce", comm=second[1], **elsewhere) == INVALID_ARGUMENT
    standin.call("AllReduce", comm=first[1], **elsewhere)
    assert {outcome(standin, comm) for comm in first + second} == {SUCCESS}


def test_abort_is_refused_inside_a_group_and_on_a_blocking_communicator(standin, connect):
    comm = connect()[0]
    standin.call("GroupStart")
    standin.call("Recv", comm=comm, peer=1, **OPERANDS)
    assert standin.call("CommAbort", comm=comm) == INVALID_USAGE
    assert standin.call("GroupEnd") == IN_PROGRESS

    alone = ctypes.c_void_p()
    standin.call("GetUniqueId", id_out=ctypes.byref(unique_id := standin.id_type()))
    assert standin.call("CommInitRank", comm_out=ctypes.byref(alone), size=1, id=unique_id, rank=0) == SUCCESS
    assert standin.call("CommAbort", comm=alone) == INVALID_USAGE
    assert standin.call("CommDestroy", comm=alone) == SUCCESS
