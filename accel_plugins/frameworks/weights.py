"""Sends a model's weights from rank 0 of a group to its other ranks, in buckets.

A round is one stream of bytes, cut into buckets. In it each tensor follows its description, which is JSON.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from accel_plugins.frameworks.failures import confirm, handle_failures

__all__ = ["load_weights", "receive_weights", "send_weights"]

BUCKET_BYTES = 256 << 20
_LENGTH_BYTES = 8

Weights = Iterable[tuple[str, Tensor]]


def send_weights(group: ProcessGroup | None, weights: Weights, bucket_bytes: int = BUCKET_BYTES) -> None:
    """Send one round, and return once every receiver has taken all of it. A failure aborts the group.

    All ranks of a sharded trainer call this alike, to gather the shards. A failure leaves them in step.

    :param group: Has the sender as its rank 0. The trainer's other ranks pass ``None``.
    :param weights: Pairs of a name and a tensor or a DTensor, such as ``model.state_dict().items()``.
    """
    if not (isinstance(bucket_bytes, int) and bucket_bytes > 0):
        raise ValueError(f"bucket_bytes is {bucket_bytes!r}. Pass a positive integer.")
    pieces = _serialize(weights, bucket_bytes)
    try:
        if group is not None:
            with _round(group, is_sender=True):
                writer = _Writer(group, bucket_bytes)
                deque(map(writer.write, pieces), maxlen=0)  # a loop's variable would keep a piece alive
                writer.flush()
    except Exception:
        deque(pieces, maxlen=0)
        raise
    deque(pieces, maxlen=0)


def receive_weights(group: ProcessGroup) -> Generator[tuple[str, Tensor], None, None]:
    """Yield one round's weights, as new tensors on the group's device. Stopping early aborts the group."""
    device = _device(group)
    return _receive(group, lambda name, dtype, shape: torch.empty(shape, dtype=dtype, device=device))


def load_weights(group: ProcessGroup, state_dict: Mapping[str, Tensor]) -> None:
    """Receive one round straight into these tensors. A failure aborts the group, and leaves some unchanged.

    :raises ValueError: If a weight has no contiguous tensor of its name, dtype and shape here.
    """

    def find(name: str, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        if (target := state_dict.get(name)) is None:
            raise ValueError(f"the weight {name!r} was sent, but the state dict has none of that name.")
        if (target.dtype, target.shape) != (dtype, shape):
            raise ValueError(
                f"the weight {name!r} was sent as {dtype} {list(shape)}, "
                f"but here it is {target.dtype} {list(target.shape)}."
            )
        if hasattr(target, "placements") or not target.is_contiguous():
            raise ValueError(f"the weight {name!r} is sharded or strided here. Use receive_weights for it.")
        return target

    deque(_receive(group, find), maxlen=0)


def _serialize(weights: Weights, bucket_bytes: int) -> Iterator[Tensor]:
    spare_on = functools.cache(lambda device: torch.empty(bucket_bytes, dtype=torch.uint8, device=device))
    for pair in weights:
        if not (isinstance(pair, tuple) and [*map(isinstance, pair, (str, Tensor))] == [True, True]):
            raise TypeError(f"weights must be pairs of a name and a tensor, but one is {pair!r:.100}.")
        name, tensor = pair
        description = json.dumps([name, str(tensor.dtype).removeprefix("torch."), tensor.shape]).encode()
        yield _from_bytes(_length(len(description)) + description)
        yield from _gather(tensor.detach(), spare_on)
    yield _from_bytes(_length(0))


def _gather(tensor: Any, spare_on: Callable[[torch.device], Tensor]) -> Iterator[Tensor]:
    """Yield the whole tensor's bytes in order. FSDP's shards are its rows, so they can come in pieces."""
    if not hasattr(tensor, "placements"):  # DTensor takes seconds to import
        yield _as_bytes(tensor)
        return
    from torch.distributed.tensor import Shard

    split = {axis: how for axis, how in enumerate(tensor.placements) if not how.is_replicate()}
    if [(type(how), how) for how in split.values()] != [(Shard, Shard(0))]:
        yield _as_bytes(tensor.full_tensor())
        return
    group, local = tensor.device_mesh.get_group(*split), _as_bytes(tensor.to_local())
    spare = spare_on(local.device)
    for owner, shard in enumerate(
        torch.empty(tensor.shape, dtype=tensor.dtype, device="meta").chunk(group.size())
    ):
        for start in range(0, shard.nbytes, len(spare)):
            piece = (local[start:] if owner == group.rank() else spare)[
                : min(len(spare), shard.nbytes - start)
            ]
            dist.broadcast(piece, group=group, group_src=owner)
            yield piece


def _receive(
    group: ProcessGroup, place: Callable[[str, torch.dtype, torch.Size], Tensor]
) -> Generator[tuple[str, Tensor], None, None]:
    with _round(group, is_sender=False):
        reader = _Reader(group)
        while length := int.from_bytes(reader.read(_LENGTH_BYTES), "little"):
            name, dtype, shape = json.loads(reader.read(length))
            yield name, reader.fill(place(name, getattr(torch, dtype), torch.Size(shape)))


@contextlib.contextmanager
def _round(group: ProcessGroup, is_sender: bool) -> Iterator[None]:
    if (group.rank() == 0) != is_sender:
        raise ValueError(
            f"rank 0 of the group sends and the others receive, but this is rank {group.rank()}."
        )
    handle_failures(group)
    try:
        yield
        dist.barrier(group)
        confirm(group)
    except BaseException:
        group.abort()  # or the peers would wait for the rest
        raise


class _Writer:
    """Fills a bucket, and broadcasts it whenever it is full."""

    def __init__(self, group: ProcessGroup, bucket_bytes: int) -> None:
        self._group, self._used = group, 0
        self._bucket = torch.empty(bucket_bytes, dtype=torch.uint8, device=_device(group))

    def write(self, data: Tensor) -> None:
        while len(data):
            if self._used == len(self._bucket):
                self.flush()
            count = min(len(data), len(self._bucket) - self._used)
            self._bucket[self._used : self._used + count].copy_(data[:count])
            self._used, data = self._used + count, data[count:]

    def flush(self) -> None:
        _broadcast(self._group, _from_bytes(_length(self._used)).to(self._bucket.device))
        _broadcast(self._group, self._bucket[: self._used])
        self._used = 0


class _Reader:
    """Hands out a bucket's bytes, and receives the next whenever they run out."""

    def __init__(self, group: ProcessGroup) -> None:
        self._group = group
        self._bucket = self._unread = torch.empty(0, dtype=torch.uint8, device=_device(group))

    def read(self, count: int) -> bytes:
        return bytes(self.fill(torch.empty(count, dtype=torch.uint8, device="cpu")).tolist())

    def fill(self, tensor: Tensor) -> Tensor:
        rest = _as_bytes(tensor.detach())
        while len(rest):
            if not len(self._unread):
                self._refill()
            count = min(len(rest), len(self._unread))
            rest[:count].copy_(self._unread[:count])
            rest, self._unread = rest[count:], self._unread[count:]
        return tensor

    def _refill(self) -> None:
        _broadcast(self._group, header := self._bucket.new_empty(_LENGTH_BYTES))
        length = int.from_bytes(header.tolist(), "little")
        if length > len(self._bucket):  # only the first can be
            self._bucket = self._bucket.new_empty(length)
        self._unread = self._bucket[:length]
        _broadcast(self._group, self._unread)


def _broadcast(group: ProcessGroup, data: Tensor) -> None:
    dist.broadcast(data, group=group, group_src=0)
    confirm(group)  # so that nothing undefined reaches a model


def _device(group: ProcessGroup) -> torch.device:
    return group.bound_device_id or torch.device("cpu")


def _length(count: int) -> bytes:
    return count.to_bytes(_LENGTH_BYTES, "little")


def _from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as_bytes(tensor: Tensor) -> Tensor:
    # `view(-1)` would keep the stride of a single element, which `view(torch.uint8)` refuses.
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
