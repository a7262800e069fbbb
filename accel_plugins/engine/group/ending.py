"""Keeps a failure on a stream from being lost: its call has returned, and so can't raise it."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import sys
from typing import NoReturn

import torch

from accel_plugins.engine.supervision.health import log
from accel_plugins.engine.threads import call_with_timeout
from accel_plugins.engine.transport import devices

_STATUS = os.EX_SOFTWARE


def end_process(error: BaseException) -> NoReturn:
    """End it now, before an abort frees the stream and the program reads what a call has left undone."""
    log.critical(
        "%s The process ends, since it would go on with undefined results. A program that handles such "
        "failures sets TORCH_NCCL_ASYNC_ERROR_HANDLING=2.",
        error,
    )
    _exit_now()


def fail_exit(error: BaseException) -> None:
    """Have a process that is exiting do so with a failure status."""
    log.critical("%s The program never saw this error, so its results are undefined.", error)
    if multiprocessing.parent_process() is not None:  # it leaves through os._exit, with a status of its own
        _exit_now()
    # C's exit handlers come after Python has closed the program's files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(_STATUS), None)


def is_crashing() -> bool:
    """Say whether this thread is handling an exception, or the interpreter is exiting because of one."""
    error = sys.exc_info()[1]
    is_interactive = hasattr(sys, "ps1")  # where `last_value` stays after each error
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None or (hasattr(sys, "last_value") and not is_interactive)


def has_error(device: torch.device, patience: float) -> bool:
    """Say whether the device still holds an error that it has not raised to the program, and take it."""

    def synchronize() -> None:
        devices.make_current(device)
        torch.accelerator.synchronize(device)

    try:
        call_with_timeout("drain", synchronize, patience)
    except Exception:
        return True
    return False


def _exit_now() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(_STATUS)
