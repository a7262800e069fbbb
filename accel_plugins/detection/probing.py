"""Runs plugins' probes, which are vendor code and may raise, hang or kill their process."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import IO, Any, Generic, TypeVar

from accel_plugins.api.plugin import BasePlugin, Probe

PROBE_TIMEOUT = 60.0
_LONGEST_TIMEOUT = 1e6  # poll() counts milliseconds in a C int
Result = TypeVar("Result")


class CallFailed(Exception):
    """An isolated call gave no result. The message continues a sentence that names the call."""


class IsolatedCall(Generic[Result]):
    """A function running in a forked process, so that what it imports, prints or breaks stays there."""

    def __init__(self, function: Callable[[], Result], timeout: float) -> None:
        context = multiprocessing.get_context("fork")
        self._timeout = timeout = min(timeout, _LONGEST_TIMEOUT)
        self._deadline = time.monotonic() + timeout
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - closed by result()
        self._pipe, child_pipe = context.Pipe(duplex=False)
        self._process = context.Process(target=_answer, args=(function, timeout, child_pipe, self._output))
        self._process.start()
        child_pipe.close()

    def result(self) -> Result:
        """Wait for the function's value, and end its process.

        :raises CallFailed: If it raised, died or ran out of time.
        """
        try:
            if not self._pipe.poll(max(0, self._deadline - time.monotonic())):
                raise CallFailed(f"did not answer within {self._timeout:g} s")
            error, value = self._pipe.recv()
        except EOFError:
            self._process.join(1)
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
            raise CallFailed(_describe_exit(self._process.exitcode, output)) from None
        finally:
            # A process that is stuck in a driver may outlast even SIGKILL, so the wait has a limit.
            self._process.kill()
            self._process.join(1)
            self._pipe.close()
            self._output.close()
        if error:
            raise CallFailed(f"raised {error}")
        return value


def _describe_exit(status: int | None, output: str) -> str:
    """Say how a process ended, and what it printed last."""
    how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
    last_words = output.strip().rpartition("\n")[2][-500:]
    return f"ended its process ({how})" + (f" after printing {last_words!r}" if last_words else "")


def probe_here(plugin: BasePlugin) -> Probe:
    """Probe in this process. An exception becomes a no."""
    from accel_plugins.bridge.registration import name_released

    try:
        with name_released(plugin.name):
            probe = plugin.probe()
    except (Exception, SystemExit) as error:
        return failed_probe(f"raised {error!r}")
    if not (isinstance(probe, Probe) and isinstance(probe.devices, int)):
        return failed_probe(f"returned {probe!r} instead of a Probe with a number of devices")
    if not probe and not probe.reason:
        return Probe(0, probe.problem or "no device", f"no {plugin.device_type} device was found")
    return probe


def probe_isolated(plugin: BasePlugin, timeout: float = PROBE_TIMEOUT) -> Probe:
    """Probe in another process. An exception, a hang or a crash becomes a no."""
    try:
        return IsolatedCall(lambda: probe_here(plugin), timeout).result()
    except CallFailed as failure:
        return failed_probe(str(failure))


def explain(probe: Probe) -> str:
    """Put a no into words."""
    return probe.reason.rstrip(".") + (f"; {probe.remedy.rstrip('.')}." if probe.remedy else ".")


def failed_probe(what_happened: str) -> Probe:
    remedy = "check the driver, then repair or uninstall the plugin's package"
    return Probe(0, "probe failed", f"the probe {what_happened}", remedy)


def _answer(function: Callable[[], Any], timeout: float, pipe: Connection, output: IO[bytes]) -> None:
    # Python's handlers don't run inside a stuck C call. These end it on Ctrl-C, or if its parent is killed.
    for number in (signal.SIGINT, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    signal.alarm(int(2 * timeout) + 10)
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    try:
        pipe.send((None, function()))
    except Exception as error:
        pipe.send((repr(error) + (f" from {error.__cause__!r}" if error.__cause__ else ""), None))
