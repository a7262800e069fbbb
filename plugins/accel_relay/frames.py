"""Tags, any-source receives and size checks, on top of gloo.

Every message starts with a frame, in a packet for which a receive is always posted. A peer gets a thread
that reads its packets once one has come or is expected.
A small payload rides in the frame. A large one follows under a gloo tag that the frame names, once it has a
buffer. Messages that are alike keep their gloo tag, so a later receive need not wait for its frame.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import itertools
import struct
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from accel_plugins import GroupInfo, Mailbox, Message
from accel_relay.connections import Completion, Connections, Posted, as_tensor
from accel_relay.fates import PeerLost
from accel_relay.outbox import Outbox

# Kind, the user's tag, the payload's gloo tag, the ticket, the numbers of elements and of bytes in the frame,
# and the dtype. A message's ticket is 0 unless its sender wants it accepted.
_HEADER = struct.Struct("<Bqiqqh24s")
_SMALL_BYTES = 4096
_PACKET_BYTES = _SMALL_BYTES + _HEADER.size
#: Gloo tags up to this each stand for one peer, user's tag, dtype and size. A higher one serves one message.
_LASTING_TAGS = 1024
_FLUSH_SECONDS = 2.0


class Kind(IntEnum):
    """What a frame says. ``ACCEPT`` tells a sender that the payload with this ticket has a buffer."""

    MESSAGE = 1
    ACCEPT = 2


@dataclass(frozen=True, eq=False)
class Arrival:
    """A message whose frame has come."""

    peer: int
    payload_tag: int
    ticket: int
    contents: str
    payload: bytes


@dataclass(eq=False, slots=True)
class Receive:
    """:param payload: Gloo's receive, which may be posted before the frame comes."""

    message: Message
    completion: Completion
    payload: Posted | None = None


class Frames:
    """The user's messages of one group."""

    def __init__(self, group: GroupInfo, connections: Connections) -> None:
        self._group, self._connections = group, connections
        self._lock = threading.RLock()
        self._mailbox: Mailbox[Receive, Arrival] = Mailbox()
        self._unaccepted: dict[int, tuple[Posted, Completion]] = {}
        self._tickets = itertools.count(1)
        #: The lasting gloo tags that this rank has given out, and those that it has been told of.
        self._given: dict[tuple[int, int, str], int] = {}
        self._learnt: dict[tuple[int, int, str], int] = {}
        #: By source and tag, how many receives wait with nothing posted in gloo.
        self._unposted: Counter[tuple[int, int]] = Counter()
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._outboxes = {peer: Outbox(connections, peer, _PACKET_BYTES) for peer in self._peers}
        self._gone: dict[int, PeerLost] = {}
        #: Why nothing more is delivered. After a mismatch, gloo would give payloads to the wrong receives.
        self._problem: Exception | None = None
        #: For each peer that has no thread yet, the buffer of its first packet and the receive for that.
        self._unread: dict[int, tuple[bytearray, Posted]] = {}
        for peer in self._peers:
            packet = bytearray(_PACKET_BYTES)
            try:
                self._unread[peer] = packet, connections.recv(as_tensor(packet), peer)
            except PeerLost as error:
                self._gone[peer] = error

    def start(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Completion:
        # A large send has two steps: its frame and its payload.
        steps = len(recvs) + sum(1 + (message.tensor.nbytes > _SMALL_BYTES) for message in sends)
        completion = Completion(steps)
        with self._lock:
            for message in recvs:
                self._receive(Receive(message, completion))
            for message in sends:
                self._send(message, completion)
        return completion

    def notice_packets(self) -> None:
        """Listen to the peers that have sent unasked, so that their next small sends need no receive."""
        for peer, (packet, _) in list(self._unread.items()):
            if packet[0]:
                with self._lock, contextlib.suppress(RuntimeError):  # try again at the next call
                    self._listen_to(peer)

    def abort(self) -> None:
        """Write to no receive buffer from now on."""
        with self._lock:
            self._problem = self._problem or ConnectionAbortedError("the group was aborted")

    def flush(self) -> None:
        """A peer's send that has a ticket ends only with its ``ACCEPT``, which may not have left yet."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        for outbox in self._outboxes.values():
            while not (self._problem or outbox.is_empty()) and time.monotonic() < deadline:
                time.sleep(0.001)

    def _send(self, message: Message, completion: Completion) -> None:
        tensor, peer, connections = message.tensor, message.peer, self._connections
        if peer in self._gone:
            raise self._gone[peer]
        if tensor.nbytes <= _SMALL_BYTES:
            self._outboxes[peer].put(_frame(message), completion)
            return
        self._listen_to(peer)
        key, ticket = (peer, message.tag, _contents_of(tensor)), next(self._tickets)
        if key not in self._given and len(self._given) < _LASTING_TAGS:
            self._given[key] = 1 + len(self._given)
        payload_tag = self._given.get(key) or _LASTING_TAGS + 1 + ticket % 2**30
        # Its receive may never be posted. So it needs a thread to itself, or else to be told of that receive.
        if has_thread := connections.spare_threads.has_free_thread():
            ticket = 0
        self._outboxes[peer].put(_frame(message, payload_tag, ticket), completion)
        posted = connections.send(tensor, peer, payload_tag)
        if has_thread:
            connections.follow([posted], completion, connections.spare_threads)
        else:
            self._unaccepted[ticket] = posted, completion

    def _receive(self, receive: Receive) -> None:
        message, peer, tag = receive.message, receive.message.peer, receive.message.tag
        if self._unread:
            for each in list(self._unread) if peer < 0 else [peer]:
                self._listen_to(each)
        if arrival := self._mailbox.post(peer, tag, receive):
            if payload := self._deliver(arrival, receive):
                self._connections.follow([payload], receive.completion)
            return
        if self._gone:
            self._fail_if_hopeless(message, receive.completion)
        payload_tag = self._learnt.get((peer, tag, _contents_of(message.tensor))) if self._learnt else None
        # Gloo matches in order, so no earlier receive may be left to take the next payload.
        is_next = not (self._unposted[peer, tag] or self._unposted[-1, tag])
        if payload_tag and is_next and self._problem is None:
            receive.payload = self._connections.recv(message.tensor, peer, payload_tag)
        else:
            self._unposted[peer, tag] += 1

    def _listen_to(self, peer: int) -> None:
        if unread := self._unread.get(peer):
            if not self._connections.threads.submit(functools.partial(self._read_frames, peer, *unread)):
                raise RuntimeError("relay can't start the thread that reads a peer's messages")
            del self._unread[peer]

    def _read_frames(self, peer: int, packet: bytearray, posted: Posted) -> None:
        try:
            while True:
                posted = self._read_packet(peer, packet, posted)
        except PeerLost as error:
            with self._lock:
                self._lose(peer, PeerLost(*error.args))  # a copy, which holds no frames

    def _read_packet(self, peer: int, packet: bytearray, posted: Posted) -> Posted:
        """Wait for a packet, act on its frames, and return the receive for the next."""
        connections, start = self._connections, 0
        payloads: list[tuple[Posted, Completion]] = []
        connections.wait(posted)
        with self._lock:
            while start < _PACKET_BYTES and packet[start]:  # no kind is 0
                start = self._handle(peer, packet, start, payloads)
        # Their sender may have exited. Posting a receive would then reset the connection, and lose the rest.
        outcomes = [connections.outcome(*each) for each in payloads]
        try:
            return connections.recv(as_tensor(packet), peer)
        finally:
            for tell in outcomes:
                tell()

    def _handle(
        self, peer: int, packet: bytearray, start: int, payloads: list[tuple[Posted, Completion]]
    ) -> int:
        """Act on the frame that starts here, add any payload that is on its way, and return where it ends."""
        kind, tag, payload_tag, ticket, numel, nbytes, dtype = _HEADER.unpack_from(packet, start)
        end: int = start + _HEADER.size + nbytes
        if kind == Kind.ACCEPT:
            posted, completion = self._unaccepted.pop(ticket)
            self._connections.follow([posted], completion)
            return end
        contents = _contents(dtype.rstrip(b"\0").decode(), numel)
        if 0 < payload_tag <= _LASTING_TAGS:
            self._learnt[peer, tag, contents] = payload_tag
        arrival = Arrival(peer, payload_tag, ticket, contents, bytes(packet[end - nbytes : end]))
        if receive := self._mailbox.arrive(peer, tag, arrival):
            if receive.payload is None:
                self._unposted[key := (receive.message.peer, tag)] -= 1
                if not self._unposted[key]:
                    del self._unposted[key]
            if payload := self._deliver(arrival, receive):
                payloads.append((payload, receive.completion))
        return end

    def _deliver(self, arrival: Arrival, receive: Receive) -> Posted | None:
        """Return gloo's receive for a large message, for which the caller must have a thread wait."""
        message, completion = receive.message, receive.completion
        tensor, message.peer = message.tensor, arrival.peer
        if self._problem is None and (expected := _contents_of(tensor)) != arrival.contents:
            sender = self._group.global_ranks[arrival.peer]
            problem = f"rank {sender} sent {arrival.contents}, but the receive buffer is {expected}"
            self._problem = ValueError(f"size or dtype mismatch: {problem}")
        if self._problem is not None:
            completion.fail(copy.copy(self._problem))  # one that has been raised holds its frames
        elif not arrival.payload_tag:
            ctypes.memmove(tensor.data_ptr(), arrival.payload, tensor.nbytes)
            completion.step()
        else:
            try:
                payload = receive.payload or self._connections.recv(tensor, arrival.peer, arrival.payload_tag)
                if arrival.ticket:
                    frame = _HEADER.pack(Kind.ACCEPT, 0, 0, arrival.ticket, 0, 0, b"")
                    self._outboxes[arrival.peer].put(frame, Completion(1))
                return payload
            except PeerLost as error:
                completion.fail(error)
        return None

    def _lose(self, peer: int, error: PeerLost) -> None:
        self._gone[peer] = error
        for posted, completion in self._unaccepted.values():
            if posted.peer == peer:
                completion.fail(error)
        for receive in self._mailbox.waiting():
            self._fail_if_hopeless(receive.message, receive.completion)

    def _fail_if_hopeless(self, message: Message, completion: Completion) -> None:
        senders = self._peers if message.peer < 0 else [message.peer]
        if all(sender in self._gone for sender in senders):
            completion.fail(self._gone[senders[0]])


def _frame(message: Message, payload_tag: int = 0, ticket: int = 0) -> bytes:
    tensor = message.tensor
    dtype, nbytes = _dtype_name(tensor).encode(), 0 if payload_tag else tensor.nbytes
    header = _HEADER.pack(Kind.MESSAGE, message.tag, payload_tag, ticket, tensor.numel(), nbytes, dtype)
    return header + ctypes.string_at(tensor.data_ptr(), nbytes)


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _contents_of(tensor: torch.Tensor) -> str:
    return _contents(_dtype_name(tensor), tensor.numel())


def _contents(dtype: str, numel: int) -> str:
    return f"{dtype}[{numel}]"
