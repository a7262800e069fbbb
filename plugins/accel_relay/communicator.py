from __future__ import annotations

from collections.abc import Sequence

from accel_plugins import Communicator, GroupInfo, Handle, Message
from accel_relay.connections import Connections
from accel_relay.exchanges import Exchanges
from accel_relay.frames import Frames


class RelayCommunicator(Communicator):
    """Gloo kills the process if a message is larger than its buffer, so sizes must be known to agree.

    For collectives the engine has compared the ranks' calls. The user's messages go through ``Frames``.
    """

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self._connections = Connections(group)
        self._carrier = (
            Frames(group, self._connections) if group.channel == "p2p" else Exchanges(self._connections)
        )

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        return self._carrier.start(sends, recvs)

    def check(self) -> None:
        if isinstance(self._carrier, Frames):
            self._carrier.notice_packets()
        self._connections.fates.check()

    def dead_peers(self) -> list[int]:
        return self._connections.fates.dead_peers()

    def abort(self) -> None:
        self._connections.abort()
        if isinstance(self._carrier, Frames):
            self._carrier.abort()

    def close(self) -> None:
        if isinstance(self._carrier, Frames):
            self._carrier.flush()
        self._connections.close()
        del self._carrier
