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

from accel_plugins.engine.transport.tensors import has_storage
from accel_plugins.support import torch_internals

_swap = torch_internals.find("UntypedStorage._swap_data_ptr_")
_resizable_flag = torch_internals.find(torch_internals.RESIZABLE_FLAG)
#: The methods that move a storage to shared memory, and free what it had.
_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")
# The method of torch's Python class takes as long again.
_slice, _WHOLE = torch._C.StorageBase.__getitem__, slice(None)  # type: ignore[misc]
_lock = threading.RLock()


class User(Protocol):
    """What a pin needs of an operation."""

    pins: list[Any]
    has_lost_output: bool

    @property
    def is_abandoned(self) -> bool: ...
    def wait(self) -> None: ...


class Pin:
    """Stands in for one storage's ``resize_`` method for as long as any operation uses that storage.

    On the CPU it takes over the memory, and leaves the storage a pointer that frees nothing, so a resize from
    Python or C++ just gives the storage new memory. Elsewhere ``resize_`` waits for the operations, and on a
    device C++ refuses to resize.
    """

    __slots__ = ("flag", "is_owner", "memory", "storage", "users")

    def __init__(self, storage: Any, is_cpu: bool) -> None:
        self.storage = storage
        #: Says of each operation whether it writes.
        self.users: dict[User, bool] = {}
        #: What the operations' tensors are on, so that a vendor's ``numpy()`` doesn't freeze the storage.
        self.memory: Any = _slice(storage, _WHOLE) if is_cpu else None
        self.is_owner = is_cpu and _can_take_over(storage)
        self.flag = _resizable_flag and _resizable_flag(self.memory if is_cpu else storage)
        if self.is_owner:
            self.flag.value = True
            # In this order. The first storage's size is 0 for an instant, which another thread could see.
            _swap(self.memory, storage)
        elif is_cpu:
            for name in _MOVES:
                setattr(storage, name, functools.partial(self._after_users, getattr(storage, name)))
        storage.resize_ = self

    def __call__(self, nbytes: int) -> UntypedStorage:
        if nbytes != self.storage.nbytes():
            if not self.is_owner:
                self._wait_for_users()
            with _lock:
                UntypedStorage.resize_(self.storage, nbytes)
        return self.storage

    def add(self, user: User, writes: bool) -> None:
        self.users[user] = writes or self.users.get(user, False)
        user.pins.append(self)
        if self.flag is not None:
            self.flag.value = False

    def allow_resizing(self) -> None:
        """The program has waited for an operation that is still on its stream."""
        if self.flag is not None and self.memory is None:
            self.flag.value = True

    def release(self, user: User) -> None:
        with _lock:
            self.detach_if_moved()
            if self.users.pop(user, None) is None:
                return
            if user.is_abandoned and self.is_owner:
                self._move_storage()
                self._detach()
            elif not self.users:
                self._detach()
                self._give_back(user) if self.is_owner else self.allow_resizing()

    def detach_if_moved(self) -> bool:
        """Say whether the storage has other memory now. The operations' own tensors keep the old alive."""
        if not (self.is_owner and self.users) or self.storage.data_ptr() == self.memory.data_ptr():
            return False
        self._detach()
        return True

    def _give_back(self, user: User) -> None:
        self.flag.value = self.storage.resizable()  # the program may have called numpy() meanwhile
        _swap(self.memory, self.storage)
        if self.storage.data_ptr() != self.memory.data_ptr():  # C++ has just resized it, without the GIL
            _swap(self.memory, self.storage)
            user.has_lost_output = True

    def _move_storage(self) -> None:
        """Leave the memory to the Communicator, and give the storage a copy."""
        if not self.storage.resizable():
            self.storage.memory_of_array = self.memory
        _swap(self.memory.clone(), self.storage)

    def _after_users(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._wait_for_users()
        return method(*arguments)

    def _wait_for_users(self) -> None:
        for user in list(self.users):
            with contextlib.suppress(RuntimeError):  # its own wait reports that
                user.wait()

    def _detach(self) -> None:
        for user, writes in self.users.items():
            user.has_lost_output |= writes
        self.users.clear()
        attributes = vars(self.storage)
        for name in ("resize_",) if self.is_owner else ("resize_", *_MOVES):
            attributes.pop(name, None)


def pinned(tensor: Tensor, user: User, writes: bool) -> Tensor:
    """Return an alias of the tensor, outside autograd, that is safe until the user releases its pins."""
    if not has_storage(tensor):
        return tensor.data
    storage = tensor.untyped_storage()
    with _lock:
        pin: Callable[..., Any] = storage.resize_
        if not isinstance(pin, Pin) or pin.detach_if_moved():
            if not storage.resizable() or not tensor.numel():
                return tensor.data
            pin = Pin(storage, tensor.is_cpu)
        pin.add(user, writes)
    if pin.memory is None:
        return tensor.data
    alias = _empty(tensor.dtype).data.set_(pin.memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = alias.conj() if tensor.is_conj() else alias
    return torch._neg_view(alias) if tensor.is_neg() else alias


def can_abandon(tensor: Tensor) -> bool:
    """Say whether a pin could leave the tensor's memory to a Communicator, and no other tensor lose by it."""
    if not tensor.is_cpu:
        return False
    storage = tensor.untyped_storage()
    is_whole = tensor.nbytes == storage.nbytes() and tensor.is_contiguous()
    return is_whole and storage.resizable() and _can_take_over(storage)


def _can_take_over(storage: UntypedStorage) -> bool:
    return bool(_swap and _resizable_flag) and not storage.is_shared()  # it would no longer look shared


@functools.cache
def _empty(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device="cpu")


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)
