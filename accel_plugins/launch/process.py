"""The command's handle on one rank's process."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from accel_plugins.api.errors import SetupError
from accel_plugins.launch.reply import Reply

#: Time for a rank to import torch, compile what it needs and meet the others.
START_SECONDS = 600.0
#: Makes a rank print its stack. Backends and schedulers have their own uses for SIGUSR1 and SIGUSR2.
STACK_SIGNAL = signal.SIGRTMAX - 3
_OUTPUT_LIMIT = 20_000


class RankProcess:
    """One rank, which can be started again and again. ``environment`` is set before it imports torch."""

    def __init__(self, rank: int, environment: Mapping[str, str], folder: Path) -> None:
        self.rank = rank
        self._connection: Connection | None = None
        self._control, far_end = Pipe()
        log = folder / f"rank{rank}.log"
        with far_end, log.open("ab") as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-u", "-m", "accel_plugins.launch.keeper", str(far_end.fileno()), folder],
                env={"OMP_NUM_THREADS": "1", **os.environ, **environment, "ACCEL_PLUGINS_CHILD": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )
        self._log = log.open("rb")

    @property
    def waitables(self) -> list[Connection]:
        """Once one of these is readable, ``receive`` returns without a long wait."""
        return [self._control, *filter(None, [self._connection])]

    def start(self, preload: Sequence[str] = ()) -> None:
        search_path = [*sys.path, os.getcwd()]
        self._connection, far_end = Pipe()
        with far_end, contextlib.suppress(OSError):
            self._control.send((search_path, tuple(preload)))
            send_handle(self._control, far_end.fileno(), self._keeper.pid)
        self.send(search_path)

    def stop_preempting(self) -> None:
        """From the next start, a thread of this rank that wakes up waits for its turn on a core.

        On a crowded host gloo's network thread otherwise displaces the holder of a lock, and spins on it.
        """
        with contextlib.suppress(OSError):
            os.sched_setscheduler(self._keeper.pid, os.SCHED_BATCH, os.sched_param(0))

    def send(self, message: Any) -> None:
        assert self._connection is not None
        with contextlib.suppress(OSError):  # the death shows in `receive`
            self._connection.send(message)

    def receive(self) -> Reply:
        assert self._connection is not None
        with contextlib.suppress(EOFError, OSError):
            if self._connection.poll():
                return replace(self._connection.recv(), rank=self.rank, output=self._new_output())
        status = self._exit_status(timeout=10)
        return self._death(self.kill() if status is None else status)

    def give_up(self, seconds: float) -> Reply:
        """Take the stack of a rank that has not answered."""
        output = self._new_output()
        self._signal(STACK_SIGNAL)
        stack, deadline = "", time.monotonic() + 2
        while time.monotonic() < deadline:
            time.sleep(0.03)
            if not (more := self._new_output()) and stack:
                break
            stack += more
        return Reply(self.rank, "hung", None, f"gave no answer in {seconds:.3g} s", stack, output)

    def ask_to_exit(self) -> None:
        if self._connection is not None:
            self.send(None)

    def await_exit(self, seconds: float) -> Reply:
        if self._connection is None:
            return Reply(self.rank, "returned")
        status = self._exit_status(seconds)
        if status is None:
            return self.give_up(seconds)
        return self._death(status) if status else Reply(self.rank, "returned", output=self._new_output())

    def kill(self) -> int | None:
        if self._connection is None:
            return None
        self._signal(signal.SIGKILL)
        return self._exit_status(START_SECONDS)

    def close(self) -> None:
        """Have the keeper end the rank and itself."""
        self._control.close()
        try:
            self._keeper.wait(timeout=2)
        except subprocess.TimeoutExpired:  # it is still importing torch
            self._keeper.kill()
            self._keeper.wait()
        if self._connection is not None:
            self._connection.close()
        self._log.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            self._control.send(number)

    def _exit_status(self, timeout: float) -> int | None:
        if not self._control.poll(timeout):
            return None
        assert self._connection is not None
        self._connection.close()
        self._connection = None
        try:
            return self._control.recv()
        except (EOFError, OSError):
            return self._keeper.wait()

    def _death(self, status: int | None) -> Reply:
        if status is not None and status < 0:
            summary = f"was killed by {_signal_name(-status)}"
        else:
            summary = f"exited with status {status}"
        return Reply(self.rank, "died", status, summary, output=self._new_output())

    def _new_output(self) -> str:
        end = os.fstat(self._log.fileno()).st_size
        if end == self._log.tell():
            return ""
        self._log.seek(max(self._log.tell(), end - _OUTPUT_LIMIT))
        return self._log.read(_OUTPUT_LIMIT).decode(errors="replace")


def call_in_new_process(
    function: str, arguments: Sequence[Any], environment: Mapping[str, str], purpose: str
) -> Any:
    """Return what ``"module:function"`` returns in a process of its own, which belongs to no group."""
    with (
        tempfile.TemporaryDirectory(prefix="accel-plugins-", ignore_cleanup_errors=True) as folder,
        contextlib.closing(RankProcess(0, environment, Path(folder))) as process,
    ):
        process.start()
        process.send((function, arguments))
        answered = wait(process.waitables, START_SECONDS)
        reply = process.receive() if answered else process.give_up(START_SECONDS)
    if reply.status == "unusable":
        raise SetupError(reply.summary)
    if reply.status != "returned":
        raise SetupError(f"{purpose} failed: the process {reply.summary}\n{reply.detail}{reply.output}")
    return reply.value


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
