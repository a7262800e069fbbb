"""Where collectives meet: in each round every rank writes its own slot, and then reads anyone's.

There are two sets of slots. Nobody can pass round r + 1 before all have finished reading round r, so a
rank may fill the next set at once, while slower ranks still read the last.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from accel_shm import libc
from accel_shm.segment import Layout, Segment

NOTE_BYTES = 16
_MAX_VIEWS = 1024
_SLEEP_SECONDS = 0.05


class Board:
    """Two sets of slots, with a slot for each rank, and the semaphores at which the ranks meet."""

    def __init__(self, layout: Layout, size: int) -> None:
        #: Small enough to stay in a core's cache between its writer and its readers.
        self.slot_bytes = max((256 if size <= 4 else 128) << 10, 64 * size)
        self.rounds = 0
        self._size = size
        self._gate_offsets = [[layout.semaphore() for _ in range(size)] for _ in range(2)]
        self._note_offsets = [layout.reserve(size * NOTE_BYTES) for _ in range(2)]
        self._slot_offsets = [[layout.reserve(self.slot_bytes) for _ in range(size)] for _ in range(2)]
        self._views: dict[tuple[int, torch.dtype, int], Tensor] = {}

    def attach(self, segment: Segment) -> None:
        self._segment = segment
        gates = [[segment.semaphore(offset) for offset in offsets] for offsets in self._gate_offsets]
        self._own_gates = [each[segment.rank] for each in gates]
        self._peer_gates = [[each[peer] for peer in segment.peers] for each in gates]
        self._slots = [[segment.address + offset for offset in offsets] for offsets in self._slot_offsets]
        self._notes = [
            [slice(start + rank * NOTE_BYTES, start + (rank + 1) * NOTE_BYTES) for rank in range(self._size)]
            for start in self._note_offsets
        ]

    def own_slot(self) -> int:
        """Return the address to write to before the next ``meet``."""
        return self._slots[self.rounds & 1][self._segment.rank]

    def meet(self) -> Sequence[int]:
        """Wait for every rank, and return the addresses of what they wrote."""
        if self._segment.is_aborted:  # the user may have had the tensor back, and changed it
            self._segment.raise_if_aborted()
        side = self.rounds & 1
        peer_gates, gate = self._peer_gates[side], self._own_gates[side]
        for peer_gate in peer_gates:
            libc.post(peer_gate)
        for _ in peer_gates:
            while libc.try_take(gate) and not libc.take(gate, _SLEEP_SECONDS, self._segment.spin):
                self._raise_if_hopeless()
        self.rounds += 1
        return self._slots[side]

    def written(self, rank: int, offset: int, dtype: torch.dtype, count: int) -> Tensor:
        """Return part of what a rank wrote in the last round, as a tensor."""
        key = (self._slot_offsets[~self.rounds & 1][rank] + offset, dtype, count)
        if (view := self._views.get(key)) is None:
            if len(self._views) >= _MAX_VIEWS:
                self._views.clear()
            view = torch.frombuffer(self._segment.memory, dtype=dtype, count=count, offset=key[0])
            self._views[key] = view
        return view

    def share_notes(self, note: bytes) -> list[bytes]:
        memory, notes = self._segment.memory, self._notes[self.rounds & 1]
        memory[notes[self._segment.rank]] = note
        self.meet()
        return [memory[place] for place in notes]

    def _raise_if_hopeless(self) -> None:
        self._segment.raise_if_aborted()
        for peer in self._segment.peers:
            rounds = self._segment.rounds_before_leaving(peer)
            if rounds is not None and rounds <= self.rounds:
                raise self._segment.departure(peer)
