from __future__ import annotations

from collections.abc import Sequence

from accel_plugins import Communicator, GroupInfo, Handle, Message
from accel_relay.mailbox import Mailbox
from accel_relay.wire import Completion, Wire


class RelayCommunicator(Communicator):
    """Gloo kills the process if a message is larger than its buffer, so sizes must be known to agree.

    For collectives the engine has compared the ranks' calls. The user's messages go through a ``Mailbox``.
    """

    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self._wire = Wire(group)
        self._mailbox = Mailbox(group, self._wire) if group.channel == "p2p" else None

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle:
        completion = Completion(len(sends) + len(recvs))
        if self._mailbox is not None:
            for message in recvs:
                self._mailbox.receive(message, completion)
            for message in sends:
                self._mailbox.send(message, completion)
        else:
            posted = [self._wire.recv(message.tensor, message.peer) for message in recvs]
            posted += [self._wire.send(message.tensor, message.peer) for message in sends]
            self._wire.follow(posted, completion)
        return completion

    def check(self) -> None:
        if self._mailbox is not None:
            self._mailbox.check()

    def abort(self) -> None:
        self._wire.cut()

    def close(self) -> None:
        if self._mailbox is not None:
            self._mailbox.say_goodbye()
        self._wire.close()
