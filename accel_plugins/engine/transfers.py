"""Sends and receives through a vendor's ``transfer``, whatever its limits."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from accel_plugins.communicator import Handle, Message
from accel_plugins.engine.link import Link
from accel_plugins.engine.wire import Epilogue, Wire, moving_wire, run_all


class Transfers:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.rank, self.size = link.rank, link.size
        self._start = link.starter("transfer")
        self._wires: dict[torch.dtype, Wire] = {}

    def run(self, sends: Sequence[Message], recvs: Sequence[Message]) -> None:
        """Carry out one batch."""
        epilogue: Epilogue = []
        if (handle := self.start(sends, recvs, epilogue)) is not None:
            self.link.finish(handle)
        run_all(epilogue)

    def start(self, sends: Sequence[Message], recvs: Sequence[Message], epilogue: Epilogue) -> Handle | None:
        """Start one batch. The caller keeps ``epilogue`` until the batch has ended, and then runs it."""
        sends, recvs = self._fit(sends, False, epilogue), self._fit(recvs, True, epilogue)
        if not self.link.capabilities.blocking_only:
            return self._start(sends, recvs) if sends or recvs else None
        # Every rank follows one order of the group's edges, so no two wait for each other.
        turns: list[tuple[tuple[int, int, int], list[Message], list[Message]]]
        turns = [((self.rank, each.peer, each.tag), [each], []) for each in sends]
        turns += [((each.peer % (self.size + 1), self.rank, each.tag), [], [each]) for each in recvs]
        for _, send, recv in sorted(turns, key=lambda turn: turn[0]):
            if (handle := self._start(send, recv)) is not None:
                self.link.finish(handle)
        return None

    def wire(self, dtype: torch.dtype) -> Wire:
        if (wire := self._wires.get(dtype)) is None:
            if (wire := moving_wire(self.link, "transfer", dtype)) is None:
                raise TypeError(f"the plugin's `transfer` declares no dtype that can carry {dtype}")
            self._wires[dtype] = wire
        return wire

    def _fit(self, messages: Sequence[Message], receiving: bool, epilogue: Epilogue) -> Sequence[Message]:
        fitted = []
        for message in messages:
            wire = self.wire(message.tensor.dtype)
            if wire.is_direct:
                fitted.append(message)
                continue
            conversions: Epilogue = []
            tensor = wire.convert(message.tensor, receiving, conversions)
            spans = wire.spans(tensor.numel())
            if message.peer < 0 and len(spans) > 1:
                raise ValueError("a receive from any source can't be larger than the backend's max_bytes")
            for span in spans:
                piece = wire.piece(tensor, 1, span, not receiving, receiving, epilogue)
                fitted.append(carried := Message(piece, message.peer, message.tag))
                # Tells the caller the source, and keeps a staged piece alive until the batch has ended.
                epilogue.append(lambda ours=message, theirs=carried: setattr(ours, "peer", theirs.peer))  # type: ignore[misc]
            epilogue += conversions
        return fitted
