from __future__ import annotations

from collections.abc import Sequence

from accel_plugins import Communicator, GroupInfo, Handle, Message
from accel_relay.connections import Completion, Connections
from accel_relay.frames import Frames


class RelayCommunicator(Communicator):
    """Gloo kills the process if a message is larger than its buffer, so sizes must be known to agree.

    For collectives the engine has compared the ranks' calls. The user's messages go through ``Frames``.
    """

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self._connections = Connections(group)
        self._frames = Frames(group, self._connections) if group.channel == "p2p" else None

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        completion = Completion(len(sends) + len(recvs))
        if self._frames is not None:
            for message in recvs:
                self._frames.receive(message, completion)
            for message in sends:
                self._frames.send(message, completion)
        elif sends or recvs:
            posted = [self._connections.recv(message.tensor, message.peer) for message in recvs]
            posted += [self._connections.send(message.tensor, message.peer) for message in sends]
            self._connections.follow(posted, completion, in_turn=False)
        return completion

    def check(self) -> None:
        if self._frames is not None:
            self._frames.notice_packets()
        self._connections.fates.check()

    def abort(self) -> None:
        self._connections.fates.fail()
        if self._frames is not None:
            self._frames.abort()

    def close(self) -> None:
        if self._frames is not None:
            self._frames.flush()
        self._connections.close()
        self._frames = None
