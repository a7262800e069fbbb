"""A backend over UCX's tagged messages, written as a vendor would write it.

    micromamba create -p ucx -c conda-forge ucx
    export LD_LIBRARY_PATH=ucx/lib UCX_POSIX_ERROR_HANDLING=y UCX_SYSV_ERROR_HANDLING=y PYTHONPATH=examples
    accel-plugins test --import ucx_backend --backend ucx

`ACCEL_PLUGINS_BETWEEN_ISLANDS=ucx` makes it the way between the hosts of `shm`, which then refuses a receive
from any source.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
import time
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int8, c_size_t, c_ssize_t, c_uint64, c_void_p

from accel_plugins import Capabilities, Communicator, GroupInfo, Handle, Message, Plugin, Probe, register

IN_PROGRESS, LAST_ERROR = 1, -100
OnError = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int8)


def parameters(layout: str, *fields: int) -> bytes:
    """Each of UCX's structures starts with a mask of the fields that are set."""
    return struct.pack(layout, *fields).ljust(256, b"\0")


DEFAULTS, FORCE = parameters("I", 0), parameters("II", 16, 1)


@functools.cache
def load() -> ctypes.CDLL:
    ucp = ctypes.CDLL("libucp.so.0")
    for name in ("init_version", "worker_create", "worker_get_address", "ep_create", "request_check_status"):
        getattr(ucp, f"ucp_{name}").restype = c_int8
    ucp.ucp_tag_send_nbx.argtypes = [c_void_p, c_void_p, c_size_t, c_uint64, c_char_p]
    ucp.ucp_tag_recv_nbx.argtypes = [c_void_p, c_void_p, c_size_t, c_uint64, c_uint64, c_char_p]
    ucp.ucp_request_check_status.argtypes = ucp.ucp_request_free.argtypes = [c_void_p]
    ucp.ucp_tag_send_nbx.restype = ucp.ucp_tag_recv_nbx.restype = ucp.ucp_ep_close_nbx.restype = c_ssize_t
    ucp.ucs_status_string.restype = c_char_p
    return ucp


def check(status: int) -> int:
    if LAST_ERROR <= status < 0:
        raise ConnectionError(f"UCX: {load().ucs_status_string(status).decode()}")
    return status


class UcxCommunicator(Communicator):
    def __init__(self, group: GroupInfo) -> None:
        super().__init__(group)
        self.ucp, self.context, self.worker = ucp, context, worker = load(), c_void_p(), c_void_p()
        # Only `abort` comes from a second thread.
        self.lock, self.is_aborted = threading.Lock(), False
        #: Each unfinished request with its peer.
        self.requests: dict[int, int] = {}
        self.gone: set[int] = set()
        gone = self.gone
        self.on_error = OnError(lambda peer, endpoint, status: gone.add(peer or 0))
        check(ucp.ucp_init_version(1, 15, parameters("QQ", 1, 1), None, byref(context)))  # with tags
        check(ucp.ucp_worker_create(context, parameters("QI", 1, 1), byref(worker)))  # one thread at a time
        check(ucp.ucp_worker_get_address(worker, byref(address := c_void_p()), byref(length := c_size_t())))
        group.store.set(str(group.rank), ctypes.string_at(address, length.value))
        ucp.ucp_worker_release_address(worker, address)
        self.endpoints = {peer: c_void_p() for peer in range(group.size) if peer != group.rank}
        for peer, endpoint in self.endpoints.items():
            theirs = ctypes.create_string_buffer(group.store.get(str(peer)))
            fields = 7, ctypes.addressof(theirs), 1, ctypes.cast(self.on_error, c_void_p).value, peer
            check(ucp.ucp_ep_create(worker, parameters("QPIPP", *fields), byref(endpoint)))

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle | None:
        ucp, started = self.ucp, []
        with self.lock:
            self.refuse_if_aborted()
            for each in recvs:
                place, tag = (each.tensor.data_ptr(), each.tensor.nbytes), each.peer << 32 | each.tag
                started += self.note(ucp.ucp_tag_recv_nbx(self.worker, *place, tag, -1, DEFAULTS), each.peer)
            for each in sends:
                place, tag = (each.tensor.data_ptr(), each.tensor.nbytes), self.group.rank << 32 | each.tag
                started += self.note(
                    ucp.ucp_tag_send_nbx(self.endpoints[each.peer], *place, tag, DEFAULTS), each.peer
                )
        return Batch(self, started) if started else None

    def note(self, request: int, peer: int) -> list[int]:
        """UCX returns nothing for a message that has ended already."""
        if check(request):
            self.requests[request] = peer
        return [request] * bool(request)

    def has_ended(self, request: int) -> bool:
        if (status := self.ucp.ucp_request_check_status(request)) == IN_PROGRESS:
            if (peer := self.requests[request]) in self.gone:
                raise ConnectionError(f"rank {self.group.global_ranks[peer]} has gone")
            return False
        del self.requests[request]
        self.ucp.ucp_request_free(request)
        return not check(status)

    def refuse_if_aborted(self) -> None:
        if self.is_aborted:
            raise ConnectionAbortedError("the communicator was aborted")

    def abort(self) -> None:
        self.is_aborted = True
        with self.lock:
            for request in self.requests:
                self.ucp.ucp_request_cancel(self.worker, c_void_p(request))
            self.disconnect(FORCE)

    def disconnect(self, how: bytes) -> None:
        closing = [self.ucp.ucp_ep_close_nbx(each, how) for each in self.endpoints.values()]
        self.endpoints, deadline = {}, time.monotonic() + 1
        for request in (*(each for each in closing if each > 0), *self.requests):
            while self.ucp.ucp_request_check_status(request) == IN_PROGRESS and time.monotonic() < deadline:
                self.ucp.ucp_worker_progress(self.worker)
            self.ucp.ucp_request_free(request)
        self.requests.clear()

    def close(self) -> None:
        self.abort() if self.requests else self.disconnect(DEFAULTS)
        self.ucp.ucp_worker_destroy(self.worker)
        self.ucp.ucp_cleanup(self.context)


class Batch:
    def __init__(self, communicator: UcxCommunicator, requests: list[int]) -> None:
        self.communicator, self.requests = communicator, requests

    def wait(self, timeout: float) -> bool:
        communicator, started = self.communicator, time.monotonic()
        while True:
            with communicator.lock:
                communicator.refuse_if_aborted()
                while communicator.ucp.ucp_worker_progress(communicator.worker):
                    pass
                while self.requests and communicator.has_ended(self.requests[-1]):
                    self.requests.pop()
            if not self.requests or (waited := time.monotonic() - started) >= timeout:
                return not self.requests
            os.sched_yield() if waited < 0.002 else time.sleep(0.0001)


@register
class Ucx(Plugin):
    name, device_type, api_version, communicator = "ucx", "cpu", 2, UcxCommunicator
    environment, evidence = ("UCX_TLS", "UCX_NET_DEVICES"), "cpu library"
    capabilities = Capabilities(abort=True, independent_p2p=True, tags=True, max_tag=lambda: 2**31 - 1)

    def probe(self) -> Probe:
        try:
            load()
        except OSError as error:
            return Probe(0, "package missing", str(error), "install UCX, and put it on LD_LIBRARY_PATH")
        return Probe(devices=1)
