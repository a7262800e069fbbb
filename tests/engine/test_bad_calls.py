import pytest
import torch
import torch.distributed as dist
from torch.distributed import P2POp, ReduceOp

import accel_plugins
from ranks import run_ranks
from toy_backends import toy


def rooted(root):
    options = dist.BroadcastOptions()
    options.rootRank = root
    return options


def test_a_bad_call_names_its_argument_sends_nothing_and_leaves_the_group_usable():
    def main(rank, size):
        ones, world, peer = torch.ones, dist.group.WORLD, 1 - rank
        (freed := ones(2)).untyped_storage().resize_(0)
        for words, call in [
            ("`op` is BAND.*float32", lambda: dist.all_reduce(ones(2), ReduceOp.BAND)),
            ("`op` is AVG.*bool", lambda: dist.all_reduce(ones(2).bool(), ReduceOp.AVG)),
            ("root .* is 2", lambda: world.broadcast([ones(2)], rooted(2))),
            ("the output has the size 3", lambda: dist.all_gather_into_tensor(ones(3), ones(2))),
            ("the input has the size 5", lambda: dist.reduce_scatter_tensor(ones(2), ones(5))),
            ("one dtype", lambda: dist.all_gather_into_tensor(ones(4).int(), ones(2))),
            ("tensor_list holds 3", lambda: dist.all_gather([ones(2)] * 3, ones(2))),
            ("input_split_sizes is .1, 2.", lambda: dist.all_to_all_single(ones(4), ones(4), [2, 2], [1, 2])),
            ("Pass input_split_sizes", lambda: dist.all_to_all_single(ones(3), ones(3))),
            ("sparse_coo", lambda: dist.all_reduce(ones(2).to_sparse(), ReduceOp.MAX)),
            ("expanded", lambda: dist.all_reduce(ones(1).expand(3))),
            ("expanded", lambda: dist.irecv(ones(1).expand(3), peer)),
            ("storage has been freed", lambda: dist.all_gather_into_tensor(ones(4), freed)),
            ("storage has been freed", lambda: dist.isend(freed, peer)),
            ("peer .* is 7", lambda: world.send([ones(1)], 7, 0)),
            ("`tag` is 3", lambda: dist.isend(ones(1), peer, tag=3)),
            ("any source", lambda: dist.irecv(ones(1))),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                call()
        assert not accel_plugins.get_communicator().batches
        dist.all_reduce(value := ones(1))
        assert value.item() == size

    run_ranks(main, 2, "toy", plugins=[toy()])


def test_an_error_in_a_batch_comes_from_its_end_and_nothing_of_the_batch_is_sent():
    def main(rank, size):
        peer, value = 1 - rank, torch.tensor([float(rank)])
        with pytest.raises(ValueError, match="`tag` is 1"):
            dist.batch_isend_irecv(
                [P2POp(dist.isend, value + 5, peer), P2POp(dist.irecv, value, peer, tag=1)]
            )
        with pytest.raises(TypeError, match="BOR"), dist._coalescing_manager(device=value.device):
            dist.all_reduce(value, ReduceOp.BOR)
        for work in dist.batch_isend_irecv(
            [P2POp(dist.isend, value + 1, peer), P2POp(dist.irecv, value, peer)]
        ):
            work.wait()
        assert value.item() == peer + 1
        dist.all_reduce(value)
        assert value.item() == 3

    run_ranks(main, 2, "toy", plugins=[toy()])


def test_waiting_inside_a_batch_is_an_error_and_no_hang():
    def main(rank, size):
        dist.group.WORLD._start_coalescing(torch.device("cpu"))
        with pytest.raises(RuntimeError, match="batch that has not ended"):
            dist.send(torch.ones(1), 1 - rank)
        dist.broadcast(value := torch.tensor([rank]), 1)
        assert value.item() == 1

    run_ranks(main, 2, "toy", plugins=[toy()])


def test_a_destroyed_group_refuses_calls():
    def main(rank, size):
        group = dist.new_group()
        dist.destroy_process_group(group)
        for call in (
            lambda: group.allreduce([torch.ones(1)]),
            lambda: group.send([torch.ones(1)], 1 - rank, 0),
        ):
            with pytest.raises(dist.DistBackendError, match="has been destroyed"):
                call()

    run_ranks(main, 2, "toy", plugins=[toy()])
