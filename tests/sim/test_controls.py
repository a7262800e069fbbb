"""What a declaration can ask of the engine, on libraries that refuse anything else."""

import threading
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner

import accel_plugins
from accel_plugins import Capabilities, Support
from accel_plugins.cli import main as command
from accel_sim import _NARROW, Simccl
from accel_sim.simccl import StreamOrdered
from collective_checks import check_collectives
from losing_ranks import meet
from ranks import run_ranks
from sim_ranks import NARROW, run_on_sim
from toy_backends import TransferOnly, init, toy


def sim_plugin(name, communicator, capabilities):
    members = {"name": name, "communicator": communicator, "capabilities": capabilities}
    return type(name, (Simccl,), {**members, "default_for_device": False})


def test_the_narrow_library_is_used_exactly_where_it_is_declared():
    def main(rank, size):
        library, calls = accel_plugins.get_communicator(), []
        for name in ("broadcast", "all_reduce", "reduce_into", "allocate"):

            def noting(*arguments, name=name, method=getattr(library, name), **options):  # noqa: B008
                calls.append((name, *options.values()))
                return method(*arguments, **options)

            setattr(library, name, noting)

        def made_by(function, *arguments):
            calls.clear()
            function(*arguments)
            return calls

        def halves(count):
            return torch.full([count + 1], rank + 1.0, dtype=torch.float16, device="sim")[1:]  # misaligned

        for count, is_native in ((511, False), (512, True), (1 << 19, True), ((1 << 19) + 1, False)):
            assert made_by(dist.broadcast, tensor := halves(count), 1) == [("broadcast",)] * is_native
            assert tensor.eq(2).all()
        for count, pieces in ((1, 1), (1 << 20, 1), ((1 << 20) + 1, 2)):
            assert made_by(dist.all_reduce, tensor := halves(count)) == [("all_reduce",)] * pieces
            assert tensor.eq(3).all()
        premul_sum = dist._make_nccl_premul_sum(rank + 1.0)
        assert made_by(dist.all_reduce, tensor := halves(5), premul_sum) == [("all_reduce", rank + 1)]
        assert tensor.eq(5).all()
        assert made_by(dist.reduce, tensor := halves(5), 1) == [("reduce_into",)] * rank
        assert tensor.eq(3 if rank else 1).all()
        for allocations in (2, 0):
            gathered = halves(6)
            assert made_by(dist.all_gather_into_tensor, gathered, halves(3)) == [("allocate",)] * allocations
            assert gathered.tolist() == [1, 1, 1, 2, 2, 2]
        assert not library._acquired

    run_on_sim(main, 2, "simccl", env=NARROW)


def test_the_narrow_library_refuses_a_declaration_that_promises_more():
    def loosened(op, **fields):
        return replace(_NARROW, ops={**_NARROW.ops, op: replace(_NARROW.ops[op], **fields)})

    def halves(count, offset=0):
        return torch.ones(count + offset, dtype=torch.float16, device="sim")[offset:]

    def all_reduce(*arguments):
        return lambda group: dist.all_reduce(halves(*arguments), group=group)

    trials = {
        "multiples of 512 bytes": (loosened("all_reduce", multiple_of=1), all_reduce(3)),
        "1 MiB times the ranks": (loosened("all_reduce", max_bytes=None), all_reduce(1 << 20)),
        "multiples of 128": (loosened("all_reduce", aligned_to=1), all_reduce(256, 1)),
        "has acquired": (replace(_NARROW, acquires=False), all_reduce(256)),
        "only torch.float16": (
            loosened("all_reduce", dtypes=["float32"]),
            lambda group: dist.all_reduce(halves(4).float(), group=group),
        ),
        "from 1 KiB": (loosened("broadcast", sizes=None), lambda group: dist.broadcast(halves(4), 0, group)),
        "its own allocator": (
            loosened("all_gather", allocates=False),
            lambda group: dist.all_gather_into_tensor(halves(4), halves(4), group),
        ),
    }

    def main(rank, size):
        for number, (rule, (capabilities, call)) in enumerate(trials.items()):
            accel_plugins.register(sim_plugin(f"loose{number}", "accel_sim.narrow:Narrow", capabilities))
            with pytest.raises(dist.DistBackendError, match=f"the narrow library .*{rule}"):
                call(dist.new_group(backend=f"loose{number}"))
        with pytest.raises(NotImplementedError, match="no streams"):
            torch.Stream("sim")

    run_on_sim(main, 1, "simccl", env=NARROW)


def test_explain_shows_each_control_at_work():
    expected = {
        "all_reduce --dtype float16 --world-size 3": [
            "padded to multiples of 512 bytes, in pieces of up to 3145728 bytes",
            "at addresses that are multiples of 128",
            "each tensor: acquired before",
        ],
        "all_reduce --dtype float16 --op premul_sum": ["Route: native\n", "premul_sum, factor=0.5)"],
        "all_reduce --op premul_sum": ["native PREMUL_SUM: The plugin's declaration has neither"],
        "all_reduce --size 1M --world-size 4": ["derived + ring", "The plugin names this algorithm"],
        "all_gather": ["copied through buffers from its allocate"],
        "broadcast --dtype uint8 --size 1023": [
            "sizes from 1024 bytes to 1048576, and a rank's part has 1023",
            "transfer of uint8: as int8, padded",
        ],
        "reduce --dtype float16": ["with SUM, by the Communicator's reduce_into"],
    }

    def main(rank, size):
        for arguments, words in expected.items():
            output = CliRunner().invoke(command, ["explain", "--backend=simccl", *arguments.split()]).output
            assert all(each in output for each in words), output

    run_on_sim(main, 1, env=NARROW)


class Holding:
    """Notes which addresses are held."""

    made = []

    def __init__(self, group):
        super().__init__(group)
        self.held = []
        Holding.made.append(self)

    def acquire(self, tensor):
        self.held.append(tensor.data_ptr())
        return tensor.data_ptr()

    def release(self, tensor, address):
        self.held.remove(address)

    def allocate(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8, device=self.group.device)


def test_a_stream_ordered_call_holds_its_tensors_until_its_stream_has_passed_it():
    def main(rank, size):
        library, gate = accel_plugins.get_communicator(), threading.Event()
        tensors = [torch.full([3], float(each), device="sim") for each in (1, 2, 3)]
        torch.sim.launch(lambda: gate.wait(60))
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        assert len(library.held) == 3 and len(set(library.held)) == 1, "one buffer serves them in turn"
        gate.set()
        assert [work.wait() and tensor[0].item() for work, tensor in zip(works, tensors, strict=True)] == [
            2,
            4,
            6,
        ]
        dist.all_reduce(tensors[0])
        assert len(library.held) <= 1
        dist.destroy_process_group()
        assert not library.held

    ops = {"all_reduce": Support(allocates=True, aligned_to=512), "all_gather": ()}
    capabilities = Capabilities(ops=ops, stream_ordered=True, abort=True, acquires=True)
    plugin = sim_plugin("holding", type("Library", (Holding, StreamOrdered), {}), capabilities)
    run_on_sim(main, 2, "holding", plugins=[plugin])


def test_a_handle_holds_its_tensors_until_it_ends_or_the_group_does():
    class Library(Holding, TransferOnly):
        def transfer(self, sends, recvs):
            assert all(each.tensor.data_ptr() in self.held for each in (*sends, *recvs))
            assert all(each.tensor.data_ptr() % 256 == 0 for each in (*sends, *recvs))
            return super().transfer(sends, recvs)

        def abort(self):
            self.inner.abort()

    def main(rank, size):
        init("toy", rank, size)
        check_collectives(rank, size)
        assert not any(each.held for each in Holding.made)
        dist.irecv(torch.empty(3), 1 - rank)
        assert sum(len(each.held) for each in Holding.made) == 2  # with its header
        dist.barrier()
        meet("passed", rank, range(size))  # leaving fails the peer's receive, and so its barrier
        dist.destroy_process_group()
        assert not any(each.held for each in Holding.made)

    ops = {"transfer": Support(allocates=True, aligned_to=256)}
    run_ranks(main, 2, plugins=[toy(Library, ops=ops, acquires=True, independent_p2p=True, abort=True)])
