"""Keeps a tensor's memory in place while an operation uses it, though its storage is resized, as by FSDP."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from accel_plugins import torch_internals

_borrow = torch_internals.find("_C._construct_storage_from_data_pointer")
_swap = torch_internals.find("UntypedStorage._swap_data_ptr_")
#: The methods that move a storage to shared memory, and free what it had.
_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")
_lock = threading.RLock()


class User(Protocol):
    """What a pin needs of an operation."""

    pins: list[Pin]
    has_lost_output: bool

    def wait(self) -> None: ...


class Pin:
    """Stands in for one storage's ``resize_`` method for as long as any operation uses that storage.

    On the CPU it also takes over the memory, and leaves the storage a pointer that C++ refuses to resize.
    ``resize_`` then gives the storage new memory at once. On a device it first waits for the operations.
    """

    __slots__ = ("memory", "storage", "users")

    def __init__(self, storage: Any, is_cpu: bool) -> None:
        self.storage = storage
        #: Says of each operation whether it writes.
        self.users: dict[User, bool] = {}
        self.memory: Any = None
        if is_cpu and _borrow and _swap and not storage.is_shared():  # it would no longer look shared
            self.memory = _borrow(storage.data_ptr(), storage.device, storage.nbytes())
            # In this order. The first storage's size is 0 for an instant, which another thread could see.
            _swap(self.memory, storage)
        elif is_cpu:
            for name in _MOVES:
                setattr(storage, name, functools.partial(self._after_users, getattr(storage, name)))
        self.storage.resize_ = self

    def __call__(self, nbytes: int) -> UntypedStorage:
        if nbytes == self.storage.nbytes():
            return self.storage
        if self.memory is None:
            self._wait_for_users()
        with _lock:
            if self.memory is None or not self.users:
                return UntypedStorage.resize_(self.storage, nbytes)
            _swap(UntypedStorage(0), self.storage)
            self._detach()
            kept = min(nbytes, self.memory.nbytes())
            self.storage.resize_(nbytes)[:kept].copy_(self.memory[:kept])
        return self.storage

    def release(self, user: User) -> None:
        with _lock:
            self.detach_if_moved()
            if self.users.pop(user, None) is None or self.users:
                return
            for name in ("resize_", *_MOVES):
                vars(self.storage).pop(name, None)
            if self.memory is not None:
                _swap(self.memory, self.storage)
                self.memory.owner = self.storage  # a call that was abandoned may still be using it

    def detach_if_moved(self) -> bool:
        """``share_memory_`` gives a storage other memory without resizing it."""
        if self.memory is None or not self.users or self.storage.data_ptr() == self.memory.data_ptr():
            return False
        self._detach()
        return True

    def _after_users(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._wait_for_users()
        return method(*arguments)

    def _wait_for_users(self) -> None:
        for user in list(self.users):
            with contextlib.suppress(RuntimeError):  # its own wait reports that
                user.wait()

    def _detach(self) -> None:
        """The storage has other memory now. The operations' own tensors keep the old one alive."""
        for user, writes in self.users.items():
            user.has_lost_output |= writes
        self.users.clear()
        del self.storage.resize_


def pinned(tensor: Tensor, user: User, writes: bool) -> Tensor:
    """Return an alias of the tensor, outside autograd, that is safe until the user releases its pins."""
    storage = tensor.untyped_storage()
    with _lock:
        pin: Callable[..., Any] = storage.resize_
        if not isinstance(pin, Pin) or pin.detach_if_moved():
            if not storage.resizable() or not tensor.numel():
                return tensor.data
            pin = Pin(storage, tensor.is_cpu)
        pin.users[user] = writes or pin.users.get(user, False)
        user.pins.append(pin)
    if pin.memory is None:
        return tensor.data
    alias = _empty(tensor.dtype).data.set_(pin.memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = alias.conj() if tensor.is_conj() else alias
    return torch._neg_view(alias) if tensor.is_neg() else alias


@functools.cache
def _empty(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)
