"""Tags, any-source receives and size checks, on top of gloo.

Every message starts with a frame, in a packet for which a receive is always posted. A peer gets a thread
that reads its packets once one has come or is expected.
A small payload rides in the frame. A large one follows under a gloo tag of its own, once it has a buffer.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import struct
import threading
import time
from dataclasses import dataclass
from enum import IntEnum

import torch

from accel_plugins import GroupInfo, Mailbox, Message
from accel_relay.connections import Completion, Connections, Posted
from accel_relay.fates import PeerLost
from accel_relay.outbox import Outbox

# Kind, the user's tag, the payload's gloo tag, the numbers of elements and of bytes in the frame, the dtype.
_HEADER = struct.Struct("<Bqiqh24s")
_PACKET_BYTES = 4096 + _HEADER.size
_FLUSH_SECONDS = 2.0


class Kind(IntEnum):
    """What a frame says. ``ACCEPT`` tells a large message's sender that its payload has a buffer."""

    MESSAGE = 1
    ACCEPT = 2


@dataclass(frozen=True, eq=False)
class Arrival:
    """A message whose frame has come."""

    peer: int
    payload_tag: int
    contents: str
    payload: bytes


class Frames:
    """The user's messages of one group."""

    def __init__(self, group: GroupInfo, connections: Connections) -> None:
        self._group, self._connections = group, connections
        self._lock = threading.RLock()
        self._mailbox: Mailbox[tuple[Message, Completion], Arrival] = Mailbox()
        self._unaccepted: dict[int, tuple[Posted, Completion]] = {}
        self._payload_tags = itertools.count()
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._outboxes = {peer: Outbox(connections, peer, _PACKET_BYTES) for peer in self._peers}
        self._gone: dict[int, PeerLost] = {}
        self._is_aborted = False
        #: For each peer that has no thread yet, the buffer of its first packet and the receive for that.
        self._unread: dict[int, tuple[bytearray, Posted]] = {}
        for peer in self._peers:
            packet = bytearray(_PACKET_BYTES)
            try:
                self._unread[peer] = packet, connections.recv(_as_tensor(packet), peer)
            except PeerLost as error:
                self._gone[peer] = error

    def send(self, message: Message, completion: Completion) -> None:
        tensor, peer = message.tensor, message.peer
        with self._lock:
            if peer in self._gone:
                raise self._gone[peer]
            if tensor.nbytes <= _PACKET_BYTES - _HEADER.size:
                self._send_frame(peer, Kind.MESSAGE, completion, message)
                return
            self._listen_to(peer)
            payload_tag = 1 + next(self._payload_tags) % 2**30
            # Waited for only once it is accepted, so that it never holds up another message's completion.
            self._unaccepted[payload_tag] = self._connections.send(tensor, peer, payload_tag), completion
            self._send_frame(peer, Kind.MESSAGE, Completion(1), message, payload_tag)

    def receive(self, message: Message, completion: Completion) -> None:
        with self._lock:
            if self._unread:
                for peer in list(self._unread) if message.peer < 0 else [message.peer]:
                    self._listen_to(peer)
            if arrival := self._mailbox.post(message.peer, message.tag, (message, completion)):
                self._deliver(arrival, message, completion)
            elif self._gone:
                self._fail_if_hopeless(message, completion)

    def notice_packets(self) -> None:
        """Listen to the peers that have sent unasked, so that their next small sends need no receive."""
        for peer, (packet, _) in list(self._unread.items()):
            if packet[0]:
                with self._lock, contextlib.suppress(RuntimeError):  # try again at the next call
                    self._listen_to(peer)

    def abort(self) -> None:
        """Write to no receive buffer from now on."""
        with self._lock:
            self._is_aborted = True

    def flush(self) -> None:
        """A peer's large send ends only with the frame that accepts it, which may not have left yet."""
        deadline = time.monotonic() + _FLUSH_SECONDS
        for outbox in self._outboxes.values():
            while not (self._is_aborted or outbox.is_empty()) and time.monotonic() < deadline:
                time.sleep(0.001)

    def _listen_to(self, peer: int) -> None:
        if unread := self._unread.get(peer):
            if not self._connections.threads.submit(functools.partial(self._read_frames, peer, *unread)):
                raise RuntimeError("relay can't start the thread that reads a peer's messages")
            del self._unread[peer]

    def _read_frames(self, peer: int, packet: bytearray, posted: Posted) -> None:
        buffer = _as_tensor(packet)
        try:
            while True:
                self._connections.wait(posted)
                with self._lock:
                    start = 0
                    while start < _PACKET_BYTES and packet[start]:  # no kind is 0
                        start = self._handle(peer, packet, start)
                posted = self._connections.recv(buffer, peer)
        except PeerLost as error:
            with self._lock:
                self._lose(peer, PeerLost(*error.args))  # a copy, which holds no frames

    def _handle(self, peer: int, packet: bytearray, start: int) -> int:
        """Act on the frame that starts here, and return where it ends."""
        kind, tag, payload_tag, numel, nbytes, dtype = _HEADER.unpack_from(packet, start)
        end: int = start + _HEADER.size + nbytes
        if kind == Kind.ACCEPT:
            posted, completion = self._unaccepted.pop(payload_tag)
            self._connections.follow([posted], completion)
        else:
            contents = _contents(dtype.rstrip(b"\0").decode(), numel)
            arrival = Arrival(peer, payload_tag, contents, bytes(packet[end - nbytes : end]))
            if receive := self._mailbox.arrive(peer, tag, arrival):
                self._deliver(arrival, *receive)
        return end

    def _deliver(self, arrival: Arrival, message: Message, completion: Completion) -> None:
        tensor, message.peer = message.tensor, arrival.peer
        if self._is_aborted:
            completion.fail(ConnectionAbortedError("the group was aborted"))
        elif (expected := _contents(_dtype_name(tensor), tensor.numel())) != arrival.contents:
            sender = self._group.global_ranks[arrival.peer]
            problem = f"rank {sender} sent {arrival.contents}, but the receive buffer is {expected}"
            completion.fail(ValueError(f"size or dtype mismatch: {problem}"))
        elif not arrival.payload_tag:
            ctypes.memmove(tensor.data_ptr(), arrival.payload, tensor.nbytes)
            completion.step()
        else:
            try:
                self._connections.follow(
                    [self._connections.recv(tensor, arrival.peer, arrival.payload_tag)], completion
                )
                self._send_frame(arrival.peer, Kind.ACCEPT, Completion(1), None, arrival.payload_tag)
            except PeerLost as error:
                completion.fail(error)

    def _send_frame(
        self,
        peer: int,
        kind: Kind,
        completion: Completion,
        message: Message | None = None,
        payload_tag: int = 0,
    ) -> None:
        if message is None:
            frame = _HEADER.pack(kind, 0, payload_tag, 0, 0, b"")
        else:
            tensor = message.tensor
            dtype, nbytes = _dtype_name(tensor).encode(), 0 if payload_tag else tensor.nbytes
            frame = _HEADER.pack(kind, message.tag, payload_tag, tensor.numel(), nbytes, dtype)
            frame += ctypes.string_at(tensor.data_ptr(), nbytes)
        self._outboxes[peer].put(frame, completion)

    def _lose(self, peer: int, error: PeerLost) -> None:
        self._gone[peer] = error
        for posted, completion in self._unaccepted.values():
            if posted.peer == peer:
                completion.fail(error)
        for receive in self._mailbox.waiting():
            self._fail_if_hopeless(*receive)

    def _fail_if_hopeless(self, message: Message, completion: Completion) -> None:
        senders = self._peers if message.peer < 0 else [message.peer]
        if all(sender in self._gone for sender in senders):
            completion.fail(self._gone[senders[0]])


def _as_tensor(packet: bytearray) -> torch.Tensor:
    return torch.frombuffer(packet, dtype=torch.uint8)


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _contents(dtype: str, numel: int) -> str:
    return f"{dtype}[{numel}]"
