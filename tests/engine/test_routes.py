import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import accel_plugins
from accel_plugins import Support
from accel_shm.communicator import ShmCommunicator
from collective_checks import check_collectives
from ranks import UNCHECKED, run_ranks
from sim_ranks import run_on_sim
from toy_backends import TransferOnly, init, toy

SUM_AND_MAX = Support(dtypes=["float32", "uint8"], reduce_ops=["sum", "max"])


class WithAllReduce(TransferOnly):
    def __init__(self, group):
        super().__init__(group)
        self.reductions = []

    def all_reduce(self, tensor, op):
        self.reductions.append((tensor.dtype, op))
        return self.inner.all_reduce(tensor, op)


def only(*ops, support):
    """A backend with just these of shm's methods, which insists on what it declares."""

    def strict(op):
        def method(self, *arguments):
            tensors = (
                [each.tensor for each in (*arguments[0], *arguments[1])] if op == "transfer" else arguments
            )
            tensors = [each for each in tensors if isinstance(each, torch.Tensor)]
            part = min(tensor.nbytes for tensor in tensors) // (self.group.size if op == "all_to_all" else 1)
            assert part % support.multiple_of == 0 and part <= (support.max_bytes or part)
            assert part in support.size_range(self.group.size)
            assert all(tensor.data_ptr() % support.aligned_to == 0 for tensor in tensors)
            assert all(str(tensor.dtype)[6:] in support.dtypes for tensor in tensors)
            return getattr(self.inner, op)(*arguments)

        return method

    methods = {"transfer": None, **{op: strict(op) for op in ops}}
    return toy(type("Only", (TransferOnly,), methods), ops=dict.fromkeys(ops, support))


def test_the_vendors_collective_is_used_exactly_where_it_gives_the_right_answer():
    def main(rank, size):
        vendor = accel_plugins.get_communicator()
        for value, op, expected, native in [
            (torch.tensor([rank + 1.0]), ReduceOp.SUM, 3, (torch.float32, "sum")),
            (torch.tensor([rank + 1.0]), ReduceOp.AVG, 1.5, (torch.float32, "sum")),
            (torch.tensor([rank + 1.0]), dist._make_nccl_premul_sum(0.5), 1.5, (torch.float32, "sum")),
            (torch.tensor([True]), ReduceOp.SUM, True, (torch.uint8, "max")),
            (torch.tensor([rank + 1.0]), ReduceOp.MIN, 1, None),
            (torch.tensor([2**53 + 1]), ReduceOp.SUM, 2**54 + 2, None),
        ]:
            vendor.reductions.clear(), vendor.batches.clear()
            dist.all_reduce(value, op)
            assert value.item() == expected
            assert vendor.reductions == ([native] if native else [])
            assert bool(vendor.batches) == (native is None)

    run_ranks(main, 2, "toy", plugins=[toy(WithAllReduce, ops={"all_reduce": SUM_AND_MAX})], env=UNCHECKED)


def test_the_names_of_hooks_that_are_not_declared_are_the_vendors_own():
    class WithItsOwnNames(WithAllReduce):
        allocate = acquire = release = reduce_into = "not declared, so not the engine's business"

    def main(rank, size):
        dist.all_reduce(value := torch.tensor([rank + 1.0]), dist._make_nccl_premul_sum(0.5))
        assert (value.item(), accel_plugins.get_communicator().reductions) == (1.5, [(torch.float32, "sum")])

    support = Support()
    run_ranks(main, 2, "toy", plugins=[toy(WithItsOwnNames, ops={"all_reduce": support})])


def test_the_plugin_names_the_algorithm_for_each_size():
    def wish(nbytes, ranks):
        return {16: "ring", 32: "direct", 48: "spiral"}.get(nbytes)

    def main(rank, size):
        batches = accel_plugins.get_communicator().batches
        for count, peers_at_each_step in ((4, [1] * 6), (8, [3, 3])):
            batches.clear()
            dist.all_reduce(tensor := torch.ones(count))
            assert tensor.tolist() == [size] * count
            assert [len(sends) for sends, _ in batches] == peers_at_each_step
        with pytest.raises(ValueError, match=r"gives 'spiral' for 48 bytes and 4 rank.* one of: doubling"):
            dist.all_reduce(torch.ones(12))

    run_ranks(main, 4, "toy", plugins=[toy(algorithms={"all_reduce": wish})], env=UNCHECKED)


def test_native_only_names_what_would_be_derived_and_leaves_the_group_usable():
    def main(rank, size):
        with pytest.raises(dist.DistBackendError, match="all_reduce with MIN on float32 is not native"):
            dist.all_reduce(torch.ones(1), ReduceOp.MIN)
        dist.all_reduce(value := torch.ones(1))
        assert value.item() == size

    plugin = toy(WithAllReduce, ops={"all_reduce": SUM_AND_MAX})
    run_ranks(main, 2, "toy", plugins=[plugin], env={"ACCEL_PLUGINS_NATIVE_ONLY": "1"})


MOVERS = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")
REDUCERS = ("all_reduce", "reduce", "reduce_scatter")


@pytest.mark.parametrize(
    "plugin",
    [
        only("transfer", support=Support(dtypes=["float32"], multiple_of=12, max_bytes=30)),
        only(
            *MOVERS,
            *REDUCERS,
            support=Support(dtypes=["int32", "float32"], multiple_of=16, max_bytes=16, aligned_to=128),
        ),
        only("all_gather", support=Support(dtypes=["uint8"])),
        only("broadcast", support=Support()),
        only("all_reduce", support=Support(dtypes=["float32"], sizes=lambda ranks: (8, 28 * ranks))),
    ],
    ids=["padded-transfer", "chunked-collectives", "all_gather", "broadcast", "all_reduce"],
)
def test_any_limited_library_gives_every_collective(plugin):
    run_ranks(check_collectives, 3, "toy", plugins=[plugin])


def test_a_native_uneven_all_to_all_serves_splits_and_lists():
    class Uneven(TransferOnly):
        def all_to_all_v(self, output, input, output_counts, input_counts):
            assert output.dtype == torch.uint8 and input.data_ptr() % 256 == 0
            outputs, inputs = output.split(output_counts), input.split(input_counts)
            rank, peer = self.group.rank, 1 - self.group.rank
            outputs[rank].copy_(inputs[rank])
            messages = ([accel_plugins.Message(side[peer], peer)] for side in (inputs, outputs))
            return self.inner.transfer(*messages)

    def main(rank, size):
        outputs = [torch.empty(rank + 1, dtype=torch.int16) for _ in range(size)]
        dist.all_to_all(outputs, [torch.full([peer + 1], rank, dtype=torch.int16) for peer in range(size)])
        assert [each.tolist() for each in outputs] == [[0] * (rank + 1), [1] * (rank + 1)]
        dist.all_to_all_single(flat := torch.empty(2 * rank), torch.tensor([7.0 + rank]), [rank] * 2, [0, 1])
        assert flat.tolist() == [7, 8][: 2 * rank]
        assert not accel_plugins.get_communicator().batches

    run_ranks(
        main,
        2,
        "toy",
        plugins=[toy(Uneven, ops={"all_to_all_v": Support(dtypes=["uint8"], aligned_to=256)})],
        env=UNCHECKED,
    )


@pytest.mark.parametrize("first", ["send", "all_to_all"])
def test_going_through_the_host_warns_once(first):
    def main(rank, size):
        import sim_backends  # noqa: F401

        init("collectives_only", rank, size)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if first == "send":
                (dist.recv if rank else dist.send)(torch.ones(1, device="sim"), 1 - rank)
                assert len(caught) == 1
            for length in (1, 2):
                splits = [length, 3][:: 1 - 2 * rank]
                dist.all_to_all_single(*torch.ones(2, length + 3, device="sim"), splits, splits)
        assert sum("host memory" in str(warning.message) for warning in caught) == 1

    run_on_sim(main, 2)


def test_an_operation_is_derived_on_groups_that_it_does_not_accept():
    def main(rank, size):
        pair = dist.new_group([0, 2])
        for group in [None, pair] if rank != 1 else [None]:
            dist.all_reduce(value := torch.ones(1), group=group)
            assert value.item() == dist.get_world_size(group)
            assert bool(accel_plugins.get_communicator(group).reductions) == (group is None)

    support = Support(groups=lambda ranks, world_size: len(ranks) == world_size)
    run_ranks(main, 3, "toy", plugins=[toy(WithAllReduce, ops={"all_reduce": support})])


def test_a_blocking_only_library_gets_one_message_at_a_time_and_does_not_deadlock():
    class Blocking(TransferOnly):
        def transfer(self, sends, recvs):
            assert len(sends) + len(recvs) == 1
            handle = ShmCommunicator.transfer(self.inner, sends, recvs)
            while not handle.wait(1):
                pass

    def main(rank, size):
        large = torch.full([1 << 20], float(rank))
        received = [torch.empty_like(large) for _ in range(size)]
        ops = [dist.P2POp(dist.isend, large, peer) for peer in range(size)]
        for work in dist.batch_isend_irecv(
            ops + [dist.P2POp(dist.irecv, received[p], p) for p in range(size)]
        ):
            work.wait()
        assert [each[-1] for each in received] == [0, 1, 2]
        check_collectives(rank, size)

    run_ranks(main, 3, "toy", plugins=[toy(Blocking, blocking_only=True)])


def test_a_long_coalesced_call_is_a_few_collectives():
    def main(rank, size):
        pieces = [torch.full([50_000], float(index + rank)) for index in range(30)]
        wholes, batches = [torch.empty(100_000) for _ in pieces], accel_plugins.get_communicator().batches
        with dist._coalescing_manager():
            for whole, piece in zip(wholes, pieces, strict=True):
                dist.all_gather_into_tensor(whole, piece)
        assert [each[::50_000].tolist() for each in wholes] == [[index, index + 1] for index in range(30)]
        with dist._coalescing_manager():
            for whole, piece in zip(wholes, pieces, strict=True):
                dist.reduce_scatter_tensor(piece, whole)
        with dist._coalescing_manager():
            for piece in pieces:
                dist.all_reduce(piece)
        assert [each.unique().item() for each in pieces] == [4 * index + 2 for index in range(30)]
        return len(batches)

    assert max(run_ranks(main, 2, "toy", plugins=[toy()], env=UNCHECKED)) <= 12
