"""Backends for the sim device: some with a planted fault, some with a limit. Ranks import this module."""

import torch
import torch.distributed as dist

from accel_plugins import Capabilities, GroupInfo, NativePlugin, Support, register
from accel_plugins.bridge.backend import wrap
from accel_sim import Simccl
from accel_sim.simccl import StreamOrdered

FLAWS = ("no_producer_wait", "idle_wait", "input_freed", "list_output_freed", "wrong_device")


class SideStreamBackend:
    """A backend written without the engine, as vendors write them. It is right but for its ``flaw``."""

    supports_coalescing = supports_splitting = False

    def __init__(self, flaw, store, rank, size, timeout):
        self.name, self.rank, self.size, self.timeout = flaw, rank, size, timeout
        self.flaw = flaw
        self.device = torch.device("sim", torch.sim.current_device())
        self.side = torch.Stream("sim:0" if flaw == "wrong_device" else self.device)
        place = {"rank": rank, "size": size, "global_ranks": tuple(range(size)), "device": self.device}
        info = GroupInfo(store=store, name=flaw, timeout=timeout, channel="collectives", **place)
        self.library = StreamOrdered(info)

    def all_gather_single(self, output, input, options):
        return self.queue(lambda: self.library.all_gather(output, input), [output], [input])

    def alltoall(self, outputs, inputs, options):
        def exchange():
            for owner, part in enumerate(inputs):
                self.library.all_gather(everyones := part.new_empty(self.size * len(part)), part)
                if owner == self.rank:
                    for output, values in zip(outputs, everyones.chunk(self.size), strict=True):
                        output.copy_(values)

        return self.queue(exchange, outputs[:1] if self.flaw == "list_output_freed" else outputs, inputs)

    def barrier(self, options):
        tokens = torch.zeros(self.size + 1, device=self.device)
        work = self.all_gather_single(tokens[1:], tokens[:1], options)
        work.end.synchronize()
        return work

    def queue(self, call, outputs, inputs):
        if self.flaw != "no_producer_wait":
            self.side.wait_stream(torch.accelerator.current_stream(self.device))
        with torch.sim.stream(self.side):
            call()
        for tensor in outputs if self.flaw == "input_freed" else (*outputs, *inputs):
            tensor.record_stream(self.side)
        return SideStreamWork(self, self.side.record_event())

    def shutdown(self):
        self.library.close()

    abort = shutdown


class SideStreamWork(dist.Work):
    def __init__(self, backend, end):
        super().__init__()
        self.backend, self.end = backend, end

    def wait(self, timeout=None):
        if self.backend.flaw != "idle_wait":
            torch.accelerator.current_stream(self.backend.device).wait_event(self.end)
        return True


class HandWritten(NativePlugin):
    device_type = "sim"
    default_for_device = False
    capabilities = Capabilities(ops=dict.fromkeys(("all_gather", "all_to_all", "barrier"), Support()))
    stream_schedules = Simccl.stream_schedules

    def load(self):
        def create(*arguments):
            self.backend = wrap(SideStreamBackend(self.name, *arguments))
            return self.backend

        dist.Backend.register_backend(self.name, create, devices=["sim"])


for flaw in ("flawless", *FLAWS):
    register(type(flaw, (HandWritten,), {"name": flaw}))


def sim_plugin(name, **declared):
    """Register a Communicator as a backend of the sim device."""

    def decorate(communicator):
        capabilities = Capabilities(**{"abort": True, "stream_ordered": True, **declared})
        members = {"communicator": communicator, "capabilities": capabilities, "default_for_device": False}
        register(type(name, (Simccl,), {"name": name, **members}))
        return communicator

    return decorate


class TransferOnly(StreamOrdered):
    all_gather = all_reduce = None


@sim_plugin("ungrouped")
class Ungrouped(TransferOnly):
    def transfer(self, sends, recvs):
        for message in sends:
            super().transfer([message], [])
        for message in recvs:
            super().transfer([], [message])


@sim_plugin("lossy", ops={"transfer": Support()})
class Lossy(TransferOnly):
    def transfer(self, sends, recvs):
        super().transfer(sends, recvs)
        for message in recvs:
            if message.tensor.is_floating_point():
                message.tensor.mul_(0.9)


SUMS = {"dtypes": ["float32", "int32"], "reduce_ops": ["sum"]}


@sim_plugin("collectives_only", ops={"all_gather": Support(dtypes=["uint8"]), "all_reduce": Support(**SUMS)})
class CollectivesOnly(StreamOrdered):
    transfer = None


@sim_plugin("blocking_only", blocking_only=True, stream_ordered=False)
class BlockingOnly(TransferOnly):
    def transfer(self, sends, recvs):
        assert len(sends) + len(recvs) == 1
        # The library knows nothing of the caller's stream.
        with torch.Stream(self.group.device) as own:
            super().transfer(sends, recvs)
        own.synchronize()


def is_world(ranks, world_size):
    return len(ranks) == world_size


@sim_plugin(
    "world_only",
    ops={
        "transfer": Support(groups=is_world),
        "all_gather": Support(groups=is_world),
        "all_reduce": Support(groups=is_world, **SUMS),
    },
)
class WorldOnly(StreamOrdered):
    def _launch(self, kernel, *tensors):
        assert self.group.size == dist.get_world_size()
        super()._launch(kernel, *tensors)


BLOCKS = {"multiple_of": 512, "max_bytes": 1 << 20}


@sim_plugin(
    "aligned",
    ops={
        "transfer": Support(**BLOCKS),
        "all_gather": Support(**BLOCKS),
        "all_reduce": Support(**BLOCKS, **SUMS),
    },
)
class Aligned(StreamOrdered):
    def transfer(self, sends, recvs):
        require_blocks(*(message.tensor for message in (*sends, *recvs)))
        super().transfer(sends, recvs)

    def all_gather(self, output, input):
        require_blocks(input)
        super().all_gather(output, input)

    def all_reduce(self, tensor, op):
        require_blocks(tensor)
        super().all_reduce(tensor, op)


def require_blocks(*tensors):
    for tensor in tensors:
        assert tensor.nbytes % 512 == 0 and 0 < tensor.nbytes <= 1 << 20, tensor.nbytes
