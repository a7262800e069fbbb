"""Capture and replay on every torch release. Newer ones also have ``torch.accelerator.Graph``."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections.abc import Iterator

import torch

from accel_sim import driver

#: In the order of ``CaptureMode`` in capture.h.
CAPTURE_MODES = ("global", "thread_local", "relaxed")


class Graph:
    """The work that ``graph()`` has captured, and the memory that it uses."""

    def __init__(self) -> None:
        self._handle = ctypes.c_void_p(driver.load().sim_graph_new())
        weakref.finalize(self, driver.load().sim_graph_delete, self._handle).atexit = False

    def replay(self) -> None:
        """Queue the work on the current stream."""
        driver.check(driver.load().sim_graph_replay(self._handle))


@contextlib.contextmanager
def graph(stream: torch.Stream | None = None, capture_error_mode: str = "global") -> Iterator[Graph]:
    """Wait for the device, and capture the block's work on ``stream``, by default one from the pool."""
    mode, captured, library = _number_of(capture_error_mode), Graph(), driver.load()
    stream = torch.Stream() if stream is None else stream
    torch.accelerator.synchronize(stream.device_index)
    # A Stream keeps the state of `with` in itself, and the block may enter the caller's again.
    with torch.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    ):
        driver.check(library.sim_graph_begin(captured._handle, mode))
        try:
            yield captured
        finally:
            error = library.sim_graph_end(captured._handle)
        driver.check(error)  # the block's own exception says more, so that goes first


@contextlib.contextmanager
def thread_capture_mode(mode: str) -> Iterator[None]:
    """Say whose captures forbid this thread's queries and waits, as ``cudaThreadExchangeStreamCaptureMode``.

    With ``thread_local`` only its own do, and with ``relaxed`` none.
    """
    previous = driver.load().sim_exchange_capture_mode(_number_of(mode))
    try:
        yield
    finally:
        driver.load().sim_exchange_capture_mode(previous)


def _number_of(mode: str) -> int:
    if mode not in CAPTURE_MODES:
        raise ValueError(f"there is no capture mode {mode!r}. Use one of: {', '.join(CAPTURE_MODES)}.")
    return CAPTURE_MODES.index(mode)
