"""torch's own ways to dump its flight recorder."""

import json
import pickle

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from ranks import run_ranks
from toy_backends import store


def calls(trace):
    return [entry.get("call", entry["profiling_name"]) for entry in trace.get("entries", ())]


def test_they_hold_our_groups_beside_torchs():
    gloos, finished, pending = (
        "gloo:all_reduce",
        "all_reduce(float32[2], op=SUM)",
        "all_reduce(float32[3], op=SUM)",
    )

    def main(rank, size):
        unpatched = c10d._dump_fr_trace
        group = dist.new_group(backend="shm")
        dist.all_reduce(torch.ones(2), group=group)
        dist.all_reduce(torch.ones(1))
        if rank == 1:
            store().get("dumped")
        work = dist.all_reduce(torch.ones(3), group=group, async_op=True)
        if rank == 0:
            assert calls(pickle.loads(unpatched())) == [gloos]  # the fault that the patch repairs
            for load, dump in ((pickle.loads, c10d._dump_fr_trace), (json.loads, c10d._dump_fr_trace_json)):
                assert calls(load(dump())) == [finished, gloos, pending]
                assert [call for call in calls(load(dump(onlyActive=True))) if call != gloos] == [pending]
                assert calls(trace := load(dump(False))) == []
                assert trace["pg_config"][group.group_name]["ranks"] == "[0, 1]"
            store().set("dumped", "")
        work.wait()
        dist.destroy_process_group(group)
        return calls(pickle.loads(c10d._dump_fr_trace()))

    assert run_ranks(main, 2, "gloo", env={"TORCH_FR_BUFFER_SIZE": "100"}) == [[gloos]] * 2
