"""Sends a header before each message, for a Communicator that doesn't compare it with its receive."""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from accel_plugins.api.communicator import Handle, Message
from accel_plugins.engine.dispatch.headers import HEADER_BYTES, MessageHeader, as_bytes, as_tensor
from accel_plugins.engine.transport.fit import Epilogue, run_all
from accel_plugins.engine.transport.transport import Transport, poll

#: A message in the Communicator's ranks, and what its call says of it.
Labelled = tuple[Message, MessageHeader]


class Receive:
    """:param waits: Its data is asked for only once its header has come."""

    def __init__(self, message: Message, expected: MessageHeader, header: Tensor, waits: bool) -> None:
        self.message, self.expected, self.waits = message, expected, waits
        self.header = Message(header, message.peer, message.tag)


class Envelopes:
    """One Communicator's. A header travels in the same batch as its data, so it adds no round trip.

    Receives from one peer read their headers first, so the library never sees a wrong one. In any other batch
    that could deadlock, since a peer's own batch may end only once its data has been taken.
    """

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        #: By tag, a receive that waits for its header, and the later ones, which could take its data.
        self.queues: dict[int, deque[Receive]] = {}
        #: The receives whose data has been asked for unseen.
        self.unchecked: dict[Receive, None] = {}

    def start(self, sends: Sequence[Labelled], recvs: Sequence[Labelled]) -> Handle:
        transport, device = self.transport, self.transport.device
        outgoing = []
        for message, header in sends:
            outgoing.append(Message(as_tensor(bytes(header), device), message.peer, message.tag))
            outgoing += [message] * bool(header.numel)
        sources = {(message.peer, message.tag) for message, _ in recvs}
        is_alone = len(sources) == 1 and not (sends or transport.capabilities.independent_p2p)
        receives = [
            Receive(message, header, as_tensor(bytes(HEADER_BYTES), device), is_alone or message.peer < 0)
            for message, header in recvs
        ]
        for receive in receives:
            if receive.waits or receive.message.tag in self.queues:
                self.queues.setdefault(receive.message.tag, deque()).append(receive)
        return _Batch(self, outgoing, receives)

    def check(self) -> None:
        """Raise if a header has come that doesn't fit. Its receive may be waiting for data that won't."""
        for receive in list(self.unchecked) if self.transport.is_on_host else ():
            if MessageHeader.read(as_bytes(receive.header.tensor)).is_whole:
                self.compare(receive)

    def compare(self, receive: Receive) -> None:
        sender = self.transport.declaration.global_ranks[receive.header.peer]
        receive.expected.compare(MessageHeader.read(as_bytes(receive.header.tensor)), sender)


class _Batch:
    """A handle that makes as many of the Communicator's calls as its receives need."""

    def __init__(self, envelopes: Envelopes, sends: list[Message], receives: list[Receive]) -> None:
        self._envelopes, self._transport = envelopes, envelopes.transport
        self._unposted = receives
        self._running: deque[tuple[Handle | None, Epilogue]] = deque()
        self._post_what_is_due(sends)

    def wait(self, timeout: float) -> bool:
        while self._running or self._unposted:
            for _ in range(len(self._running)):
                handle, epilogue = step = self._running.popleft()
                if handle is None or poll(handle, 0 if self._running else timeout):
                    run_all(epilogue)
                    break
                self._running.append(step)
            else:
                if not self._post_what_is_due([]):
                    time.sleep(0 if self._running else timeout)
                    return False
        return True

    def _post_what_is_due(self, sends: list[Message]) -> bool:
        recvs: list[Message] = []
        afterwards: Epilogue = []
        capabilities, has_posted = self._transport.capabilities, False
        # In a device's memory a header can't be watched for, so it needs a handle of its own.
        is_apart = capabilities.independent_p2p and not (
            self._transport.is_on_host or capabilities.stream_ordered
        )
        for receive in self._take_due():
            data, has_posted = [receive.message] * bool(receive.expected.numel), True
            if receive.waits:
                recvs.append(receive.header)
                afterwards.append(functools.partial(self._follow_header, receive))
            elif is_apart:
                self._post([], [receive.header], [functools.partial(self._envelopes.compare, receive)])
                for message in data:
                    self._post([], [message], [])
            else:
                recvs += [receive.header, *data]
                self._envelopes.unchecked[receive] = None
                afterwards.append(functools.partial(self._conclude, receive))
        if sends or recvs:
            self._post(sends, recvs, afterwards)
        return has_posted

    def _take_due(self) -> Iterator[Receive]:
        receives, self._unposted = self._unposted, []
        for receive in receives:
            queue = self._envelopes.queues.get(receive.message.tag)
            if queue and receive is not queue[0] and receive in queue:
                self._unposted.append(receive)
                continue
            if queue and receive is queue[0] and not receive.waits:
                self._leave_queue(receive)
            yield receive

    def _follow_header(self, receive: Receive) -> None:
        self._envelopes.compare(receive)
        receive.message.peer = receive.header.peer
        if receive.expected.numel:
            self._post([], [receive.message], [])
        self._leave_queue(receive)

    def _conclude(self, receive: Receive) -> None:
        del self._envelopes.unchecked[receive]
        self._envelopes.compare(receive)

    def _leave_queue(self, receive: Receive) -> None:
        queues, tag = self._envelopes.queues, receive.message.tag
        queues[tag].popleft()
        if not queues[tag]:
            del queues[tag]

    def _post(
        self, sends: list[Message], recvs: list[Message], afterwards: list[Callable[[], object]]
    ) -> None:
        epilogue: Epilogue = []
        handle = self._transport.start_exchange(sends, recvs, epilogue)
        if handle is not None and not self._transport.capabilities.independent_p2p:
            self._transport.finish(handle)
            handle = None
        # The messages' tensors must outlive the call.
        self._running.append((handle, [*epilogue, *afterwards, lambda: (sends, recvs)]))
