"""Sends frames to one peer. Each costs gloo a round trip, so under a backlog several share a packet."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from accel_relay.connections import Completion, Connections, as_tensor
from accel_relay.fates import PeerLost

_PACKETS_IN_FLIGHT = 8


class Outbox:
    """Keeps the frames' order. A packet has a fixed size, and zeros after its last frame."""

    def __init__(self, connections: Connections, peer: int, packet_bytes: int) -> None:
        self._connections, self._peer, self._packet_bytes = connections, peer, packet_bytes
        self._waiting: deque[tuple[bytes, Completion]] = deque()
        self._in_flight = 0
        self._lock = threading.RLock()

    def put(self, frame: bytes, completion: Completion) -> None:
        """Step ``completion`` once the frame has been sent."""
        with self._lock:
            self._waiting.append((frame, completion))
            if self._in_flight < _PACKETS_IN_FLIGHT:
                self._send_packet()

    def is_empty(self) -> bool:
        with self._lock:
            return not (self._in_flight or self._waiting)

    def _send_packet(self) -> None:
        data, packet = bytearray(), _Packet(self._on_end)
        while self._waiting and len(data) + len(self._waiting[0][0]) <= self._packet_bytes:
            frame, completion = self._waiting.popleft()
            data += frame
            packet.completions.append(completion)
        buffer = as_tensor(data.ljust(self._packet_bytes, b"\0"))
        try:
            self._connections.follow([self._connections.send(buffer, self._peer)], packet)
        except PeerLost as error:
            for completion in (*packet.completions, *(each for _, each in self._waiting)):
                completion.fail(error)
            self._waiting.clear()
            raise
        self._in_flight += 1

    def _on_end(self) -> None:
        with self._lock, contextlib.suppress(PeerLost):  # the frames' completions have that error
            self._in_flight -= 1
            if self._waiting:
                self._send_packet()


class _Packet(Completion):
    """Passes a packet's end on to the frames in it."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        super().__init__(1)
        self.completions: list[Completion] = []
        self._on_end = on_end

    def step(self) -> None:
        for completion in self.completions:
            completion.step()
        self._on_end()

    def fail(self, error: Exception) -> None:
        for completion in self.completions:
            completion.fail(error)
        self._on_end()
