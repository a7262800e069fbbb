"""Integers in shared memory that the host reads and writes. A device needs only to copy them."""

from __future__ import annotations

import torch
from torch import UntypedStorage

from accel_plugins.one_sided import extension
from accel_plugins.one_sided.memory import tensor_on


class Words:
    """Whoever reads a word also sees all that its writer had done before, on its current stream."""

    BYTES = 4

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage, self._fence = storage, extension.load().fence
        with torch.inference_mode(False):
            self._tensor = tensor_on(storage, torch.int32, [storage.nbytes() // self.BYTES])
        self._array = self._tensor.numpy() if self._tensor.is_cpu else None

    def read(self, index: int) -> int:
        value = int(self._tensor[index].cpu() if self._array is None else self._array[index])
        self._fence()
        return value

    def write(self, index: int, value: int) -> None:
        self._fence()
        if self._array is None:
            self._tensor[index].copy_(torch.tensor(value, dtype=torch.int32, device="cpu"))
        else:
            self._array[index] = value

    def clear(self) -> None:
        self._tensor.copy_(torch.zeros_like(self._tensor, device="cpu"))
