"""Tags, any-source receives, size checks and news of a peer's death, on top of gloo.

Every message starts with a frame, in a packet that one thread for each peer is always ready to receive.
A small payload rides in the frame. A large one follows under a gloo tag of its own, once it has a buffer.
"""

from __future__ import annotations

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
from accel_relay.connections import Completion, Connections, PeerLost, Posted
from accel_relay.outbox import Outbox

# Kind, the user's tag, the payload's gloo tag, the numbers of elements and of bytes in the frame, the dtype.
_HEADER = struct.Struct("<Bqiqh24s")
_PACKET_BYTES = 4096 + _HEADER.size
#: A rank that exits at once after its last call looks dead. Its peers get this long to finish that call.
_DEATH_GRACE_SECONDS = 0.5
_GOODBYE_SECONDS = 2.0


class Kind(IntEnum):
    """What a frame says. ``ACCEPT`` tells a large message's sender that its payload has a buffer."""

    MESSAGE = 1
    ACCEPT = 2
    GOODBYE = 3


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
        self._changed = threading.Condition()
        self._mailbox: Mailbox[tuple[Message, Completion], Arrival] = Mailbox()
        self._unaccepted: dict[int, tuple[Posted, Completion]] = {}
        self._payload_tags = itertools.count()
        self._peers = [peer for peer in range(group.size) if peer != group.rank]
        self._outboxes = {peer: Outbox(connections, peer, _PACKET_BYTES) for peer in self._peers}
        self._gone: dict[int, PeerLost] = {}
        self._told_goodbye: set[int] = set()
        self._death: tuple[float, int] | None = None
        for peer in self._peers:
            connections.start_thread(functools.partial(self._read_frames, peer))

    def send(self, message: Message, completion: Completion) -> None:
        tensor, peer = message.tensor, message.peer
        with self._changed:
            if peer in self._gone:
                raise self._gone[peer]
            if tensor.nbytes <= _PACKET_BYTES - _HEADER.size:
                self._send_frame(peer, Kind.MESSAGE, completion, message)
                return
            payload_tag = 1 + next(self._payload_tags) % 2**30
            # Waited for only once it is accepted, so that it never holds up another message's completion.
            self._unaccepted[payload_tag] = self._connections.send(tensor, peer, payload_tag), completion
            self._send_frame(peer, Kind.MESSAGE, Completion(1), message, payload_tag)

    def receive(self, message: Message, completion: Completion) -> None:
        with self._changed:
            if arrival := self._mailbox.post(message.peer, message.tag, (message, completion)):
                self._deliver(arrival, message, completion)
            elif self._gone:
                self._fail_if_hopeless(message, completion)

    def check(self) -> None:
        if self._death is not None and time.monotonic() > self._death[0] + _DEATH_GRACE_SECONDS:
            raise PeerLost(self._group, self._death[1], "died or failed")

    def say_goodbye(self) -> None:
        """Tell the peers that this is no death. Their answers show that all that was sent has arrived."""
        with self._changed:
            for peer in self._peers:
                self._send_goodbye(peer)
            self._changed.wait_for(lambda: len(self._gone) == len(self._peers), _GOODBYE_SECONDS)

    def _read_frames(self, peer: int) -> None:
        packet = bytearray(_PACKET_BYTES)
        buffer = torch.frombuffer(packet, dtype=torch.uint8)
        try:
            while peer not in self._gone:
                self._connections.wait(self._connections.recv(buffer, peer))
                with self._changed:
                    start = 0
                    while start < _PACKET_BYTES and packet[start]:  # no kind is 0
                        start = self._handle(peer, packet, start)
        except PeerLost:
            with self._changed:
                self._death = self._death or (time.monotonic(), peer)
                self._lose(peer, "died or failed")

    def _handle(self, peer: int, packet: bytearray, start: int) -> int:
        """Act on the frame that starts here, and return where it ends."""
        kind, tag, payload_tag, numel, nbytes, dtype = _HEADER.unpack_from(packet, start)
        end: int = start + _HEADER.size + nbytes
        if kind == Kind.GOODBYE:
            self._send_goodbye(peer)
            self._lose(peer, "destroyed the group")
        elif kind == Kind.ACCEPT:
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
        if (expected := _contents(_dtype_name(tensor), tensor.numel())) != arrival.contents:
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

    def _send_goodbye(self, peer: int) -> None:
        if peer not in self._told_goodbye and peer not in self._gone:
            self._told_goodbye.add(peer)
            try:
                self._send_frame(peer, Kind.GOODBYE, Completion(1))
            except PeerLost:
                self._lose(peer, "died or failed")

    def _lose(self, peer: int, how: str) -> None:
        error = self._gone.setdefault(peer, PeerLost(self._group, peer, how))
        for posted, completion in self._unaccepted.values():
            if posted.peer == peer:
                completion.fail(error)
        for receive in self._mailbox.waiting():
            self._fail_if_hopeless(*receive)
        self._changed.notify_all()

    def _fail_if_hopeless(self, message: Message, completion: Completion) -> None:
        senders = self._peers if message.peer < 0 else [message.peer]
        if all(sender in self._gone for sender in senders):
            completion.fail(self._gone[senders[0]])


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _contents(dtype: str, numel: int) -> str:
    return f"{dtype}[{numel}]"
