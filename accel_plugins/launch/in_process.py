"""``--in-process``: the launched process is the rank, and the command goes on in a child of it.

MPI knows only the processes that its launcher started, and the launcher ends them all when one dies. The
child is outside all that, so it can still report a hang or a crash.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import faulthandler
import os
import signal
import socket
import struct
import sys
import time
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from accel_plugins.api.errors import SetupError
from accel_plugins.launch import coordination, worker
from accel_plugins.launch.launched_rank import EXIT_SIGNAL, LaunchedRank
from accel_plugins.launch.process import STACK_SIGNAL
from accel_plugins.launch.target import Placement
from accel_plugins.support import launcher_variables

_FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_MEETING_SECONDS = 120
_EXIT_SECONDS = 60


def become_rank() -> None:
    """Make this process the rank that its launcher meant it to be. Returns in the child only.

    Call it before anything imports torch.
    """
    if (place := Placement.from_launcher()) is None:
        raise SetupError(
            "--in-process runs in the processes that a launcher started, and there is no launcher. Write "
            "`mpiexec -n 2 accel-plugins ...`, or leave the option out."
        )
    has_address = "MASTER_ADDR" in os.environ or launcher_variables.spans_hosts()
    if not has_address:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    job = os.environ.get("PMIX_NAMESPACE") or os.getppid()
    rank_id, (command_end, rank_end), (stacks_out, stacks_in) = os.getpid(), Pipe(), os.pipe()
    if command_id := os.fork():
        command_end.close()
        os.close(stacks_out)
        _serve(rank_end, stacks_in, command_id)
    os.setsid()  # the launcher ends a rank's whole process group
    rank_end.close()
    os.close(stacks_in)
    LaunchedRank.current = LaunchedRank(place.rank, rank_id, command_end, stacks_out)
    atexit.register(LaunchedRank.current.release)
    LaunchedRank.current.send([*sys.path, os.getcwd()])
    server = None if has_address else _meet_on_this_host(place, f"\0accel-plugins/{os.getuid()}/{job}")
    # This runs before `release`: the launcher would cut rank 0's report short once any rank exits with 1.
    atexit.register(coordination.launched(place).finish)
    del server  # the coordinator's store now shares it


def _serve(connection: Connection, stacks: int, command_id: int) -> NoReturn:
    signal.signal(signal.SIGINT, lambda number, _: os.kill(command_id, number))
    with contextlib.suppress(EOFError, BrokenPipeError):
        worker.answer_calls(connection, before_each=partial(_catch_signals, stacks))
    faulthandler.dump_traceback_later(_EXIT_SECONDS, exit=True, file=2)
    faulthandler.disable()
    for number in _FATAL_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    status = os.waitstatus_to_exitcode(os.waitpid(command_id, 0)[1])
    worker.leave()
    sys.exit(status if status >= 0 else 128 - status)


def _catch_signals(stacks: int) -> None:
    """Have a crash write its stack and then wait, so that the launcher leaves the job alone meanwhile.

    The handlers are C functions, since Python may be stuck. MPI libraries replace them as they start.
    """
    libc = ctypes.CDLL(None)
    faulthandler.disable()
    for number in _FATAL_SIGNALS:
        libc.signal(number, libc.pause)
    libc.signal(EXIT_SIGNAL, libc._exit)
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks)


def _meet_on_this_host(place: Placement, address: str) -> Any:
    """Set MASTER_ADDR and MASTER_PORT, which mpiexec doesn't. Rank 0 returns its store."""
    try:
        port, store = _offer_port(place, address) if place.rank == 0 else (_ask_for_port(address), None)
    except OSError as error:
        raise SetupError(
            f"the ranks could not find each other on this host ({error}). Set MASTER_ADDR to the host of "
            "rank 0, and MASTER_PORT to a free port on it."
        ) from error
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    return store


def _offer_port(place: Placement, address: str) -> tuple[int, Any]:
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    with socket.create_server(address, family=socket.AF_UNIX) as door:
        door.settimeout(_MEETING_SECONDS)
        for _ in range(place.world_size - 1):
            with door.accept()[0] as visitor:
                visitor.sendall(str(port).encode())
    from torch.distributed import TCPStore

    # Left to itself, torch would listen on every interface.
    options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    return port, TCPStore("127.0.0.1", port, is_master=True, **options)  # type: ignore[arg-type]


def _ask_for_port(address: str) -> int:
    deadline = time.monotonic() + _MEETING_SECONDS
    with socket.socket(socket.AF_UNIX) as door:
        while door.connect_ex(address):
            if time.monotonic() > deadline:
                raise TimeoutError("rank 0 did not come")
            time.sleep(0.02)
        _, user, _ = struct.unpack("3i", door.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user != os.getuid():
            raise PermissionError("another user answers for rank 0")
        return int(door.recv(16) or 0)
