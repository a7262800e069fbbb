"""The communication library of the sim device. The rings of ``shm`` are its wire."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributed import PrefixStore

from accel_plugins import Communicator, GroupInfo, Handle, Message
from accel_shm.communicator import ShmCommunicator
from accel_sim import device_module, settings

_READY_TAG = 1
#: As in all of the device's new memory.
_POISON = 0xFF
_FOLDS: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "min": torch.minimum, "max": torch.maximum}


def open_wire(group: GroupInfo) -> ShmCommunicator:
    # A wire needs only what shm's p2p channel has.
    return ShmCommunicator(replace(group, device=torch.device("cpu"), channel="p2p"))


def exchange(
    wire: ShmCommunicator, sends: list[Message], recvs: list[Message], check: Callable[[], None]
) -> None:
    """Each receiver says that it is ready, so that no send ends before its receive starts."""

    def signals(messages: list[Message]) -> list[Message]:
        return [Message(torch.empty(0, device="cpu"), message.peer, _READY_TAG) for message in messages]

    if sends or recvs:
        handle = wire.transfer(sends + signals(recvs), recvs + signals(sends))
        while not handle.wait(0.1):
            check()


class HostDriven(Communicator):
    """The host moves the bytes, so the device needs only to copy them."""

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self._wire = open_wire(group)

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle | None:
        outgoing = [replace(each, tensor=each.tensor.cpu()) for each in sends]
        incoming = [replace(each, tensor=torch.empty_like(each.tensor, device="cpu")) for each in recvs]
        return _Upload(self._wire.transfer(outgoing, incoming), incoming, recvs, self.group.device)

    @staticmethod
    def share_memory(device: torch.device, nbytes: int, handle: bytes | None) -> tuple[Tensor, bytes]:
        host, its_handle = ShmCommunicator.share_memory(torch.device("cpu"), nbytes, handle)
        if handle is None:
            host.fill_(_POISON)
        return torch.ops.accel_sim.device_view(host, device), its_handle

    def check(self) -> None:
        self._wire.check()

    def abort(self) -> None:
        self._wire.abort()

    def close(self) -> None:
        self._wire.close()


class _Upload:
    """Ends when the messages have arrived and are on the device."""

    def __init__(
        self, arrival: Handle, sources: Sequence[Message], targets: Sequence[Message], device: torch.device
    ) -> None:
        self._arrival = arrival
        self._copies = list(zip(targets, sources, strict=True))
        self._stream = device_module.current_stream(device)

    def wait(self, timeout: float) -> bool:
        if not self._arrival.wait(timeout):
            return False
        with device_module.stream(self._stream), torch.inference_mode():
            while self._copies:
                target, source = self._copies.pop()
                target.tensor.copy_(source.tensor)
        return True


class StreamOrdered(HostDriven):
    """As in NCCL, each call is a kernel on the current stream, which holds that stream until its peers come.

    Two sends that face each other therefore block, unless they are in a batch with their receives. Without
    coalescing there are no batches, and the host drives the user's messages.

    With NCCL's rules, the first message in each direction also blocks the host until the peer posts its own.
    """

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self._is_host_driven = group.channel == "p2p" and not settings.coalesces()
        self._failure: Exception | None = None
        # The host connects on a wire of its own, since a kernel may be using the other.
        self._host_wire: ShmCommunicator | None = None
        if settings.has_nccl_rules() and not self._is_host_driven:
            self._host_wire = open_wire(replace(group, store=PrefixStore("connections", group.store)))
        self._sent_to: set[int] = set()
        self._received_from: set[int] = set()

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle | None:
        if self._is_host_driven:
            return super().transfer(sends, recvs)
        self._connect({each.peer for each in sends}, {each.peer for each in recvs})
        peers, split = [message.peer for message in (*sends, *recvs)], len(sends)

        def kernel(*views: Tensor) -> None:
            messages = list(map(Message, views, peers))
            exchange(self._wire, messages[:split], messages[split:], self.check)

        self._launch(kernel, *(message.tensor for message in (*sends, *recvs)))
        return None

    def all_gather(self, output: Tensor, input: Tensor) -> None:
        self._launch(self._gather, output, input)

    def all_reduce(self, tensor: Tensor, op: str) -> None:
        def kernel(view: Tensor) -> None:
            self._gather(everyones := view.new_empty(self.group.size, len(view)), view)
            view.copy_(functools.reduce(_FOLDS[op], everyones.unbind()))

        self._launch(kernel, tensor)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure
        super().check()

    def abort(self) -> None:
        self._failure = self._failure or ConnectionAbortedError("the simccl communicator was aborted")
        super().abort()
        if self._host_wire is not None:
            self._host_wire.abort()

    def close(self) -> None:
        self._failure = self._failure or ConnectionAbortedError("the simccl communicator was closed")
        super().close()
        if self._host_wire is not None:
            self._host_wire.close()

    def _connect(self, targets: set[int], sources: set[int]) -> None:
        if self._host_wire is None:
            return
        exchange(
            self._host_wire,
            [Message(torch.empty(0, device="cpu"), peer) for peer in targets - self._sent_to],
            [Message(torch.empty(0, device="cpu"), peer) for peer in sources - self._received_from],
            self.check,
        )
        self._sent_to |= targets
        self._received_from |= sources

    def _launch(self, kernel: Callable[..., None], *tensors: Tensor) -> None:
        if (device := tensors[0].device) != self.group.device:
            raise ValueError(
                f"this communicator is on {self.group.device}, but was given a tensor on {device}"
            )

        def run(*views: Tensor) -> None:
            try:
                self.check()
                kernel(*views)
            except Exception as error:
                self._failure = self._failure or error
                raise

        device_module.launch(run, *tensors)

    def _gather(self, output: Tensor, input: Tensor) -> None:
        parts = output.view(self.group.size, -1)
        peers = [peer for peer in range(self.group.size) if peer != self.group.rank]
        exchange(
            self._wire,
            [Message(input, peer) for peer in peers],
            [Message(parts[peer], peer) for peer in peers],
            self.check,
        )
        parts[self.group.rank].copy_(input)
