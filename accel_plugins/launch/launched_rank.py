"""The command's handle on the rank of an ``--in-process`` run, which is its parent and is never restarted."""

from __future__ import annotations

import contextlib
import os
import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

from accel_plugins.api.errors import SetupError
from accel_plugins.launch.process import STACK_SIGNAL, START_SECONDS
from accel_plugins.launch.reply import Reply

#: Makes the rank exit at once, whatever it is doing, with this signal's number as its status.
EXIT_SIGNAL = signal.SIGHUP


class LaunchedRank:
    """Takes calls as a ``RankProcess`` does, in a process that a launcher started.

    :param stacks: The descriptor to which the rank writes its stacks, when asked and when it crashes.
    """

    #: Set in the command's process during an ``--in-process`` run.
    current: LaunchedRank | None = None

    def __init__(self, rank: int, process_id: int, connection: Connection, stacks: int) -> None:
        self.rank = rank
        #: Some rank of the job hung or died, so this one could wait for ever in its library's last call.
        self.abandoned = False
        self._process_id, self._connection, self._stacks = process_id, connection, stacks

    @property
    def waitables(self) -> list[Any]:
        return [self._connection, self._stacks]

    def call(
        self, function: str, arguments: Sequence[Any], environment: Mapping[str, str], purpose: str
    ) -> Any:
        """Like ``call_in_new_process``. A new process must not load a library that starts through MPI."""
        self.set_environment(environment)
        self.send((function, arguments))
        reply = self.receive() if wait(self.waitables, START_SECONDS) else self.give_up(START_SECONDS)
        self.abandoned |= reply.status in ("hung", "died")
        if reply.status == "unusable":
            raise SetupError(reply.summary)
        if reply.status != "returned":
            raise SetupError(f"{purpose} failed: the process {reply.summary}\n{reply.detail}")
        return reply.value

    def set_environment(self, environment: Mapping[str, str]) -> None:
        self.send(("os:environ.update", (dict(environment),)))
        self.receive()

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # the death shows in `receive`
            self._connection.send(message)

    def receive(self) -> Reply:
        if self._stacks not in wait(self.waitables):
            with contextlib.suppress(EOFError, OSError):
                return replace(self._connection.recv(), rank=self.rank)
        stack = self._read_stacks()
        if crash := re.match(r"Fatal Python error: (.*)", stack):
            return Reply(self.rank, "died", summary=f"crashed: {crash[1]}", detail=stack)
        return Reply(self.rank, "died", summary="exited, or was ended by the launcher")

    def give_up(self, seconds: float) -> Reply:
        self._signal(STACK_SIGNAL)
        return Reply(self.rank, "hung", None, f"gave no answer in {seconds:.3g} s", self._read_stacks())

    def release(self) -> None:
        """Let the rank exit. Called as the command exits."""
        if self.abandoned:
            self._signal(EXIT_SIGNAL)
        else:
            self.send(None)

    def _signal(self, number: int) -> None:
        if os.getppid() == self._process_id:  # or the id may be another process's by now
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process_id, number)

    def _read_stacks(self) -> str:
        text = b""
        while wait([self._stacks], 0.2 if text else 2) and (more := os.read(self._stacks, 65536)):
            text += more
        return text.decode(errors="replace")
