"""The parent of one rank. It imports torch once, so that a restart is a fork, and it outlives no command.

The command sends it a signal number, or to start the rank the modules to import first. It answers
with the rank's exit status.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from accel_plugins.launch.worker import extend_search_path, serve


def keep(control: Connection, folder: str) -> int | None:
    """Serve the command until it goes away. Returns in a new rank too, with its connection's descriptor."""
    rank_id = None
    try:
        while True:
            if control.poll(0.02 if rank_id else None):
                request = control.recv()
                if isinstance(request, tuple):
                    descriptor = recv_handle(control)
                    _preload(*request)
                    if (rank_id := _fork(descriptor)) == 0:
                        control.close()
                        return descriptor
                    os.close(descriptor)
                elif rank_id:
                    os.kill(rank_id, request)
            elif rank_id and os.waitid(os.P_PID, rank_id, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                status, rank_id = _reap(rank_id), None
                control.send(status)
    except (EOFError, OSError):
        if rank_id:
            _reap(rank_id)
        shutil.rmtree(folder, ignore_errors=True)
        return None


def _preload(search_path: list[str], modules: tuple[str, ...]) -> None:
    extend_search_path(search_path)
    for module in ("torch.distributed", *modules):
        importlib.import_module(module)
    gc.freeze()  # or the rank's first collection would copy every page that it shares with this process


def _fork(descriptor: int) -> int:
    # A vendor's package may have started threads during `import torch`, and those don't survive a fork.
    can_fork = len(os.listdir("/proc/self/task")) == 1
    child = os.fork()
    if child == 0:
        os.setpgid(0, 0)
        if not can_fork:
            os.set_inheritable(descriptor, True)
            os.execv(sys.executable, [sys.executable, "-u", "-m", __spec__.name, str(descriptor)])
    return child


def _reap(rank_id: int) -> int:
    """End a rank and whatever it started, and return its exit status."""
    os.kill(rank_id, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(rank_id, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(rank_id, 0)[1])


def main(descriptor: str, folder: str | None = None) -> None:
    rank_descriptor = int(descriptor) if folder is None else keep(Connection(int(descriptor)), folder)
    if rank_descriptor is None:
        os._exit(0)
    os.set_inheritable(rank_descriptor, False)
    serve(Connection(rank_descriptor))


if __name__ == "__main__":
    main(*sys.argv[1:])
