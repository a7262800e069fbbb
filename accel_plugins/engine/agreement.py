"""Makes sure that the ranks are making the same call, before any of its data moves."""

from __future__ import annotations

import functools
import hashlib
import struct
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed import Store

from accel_plugins.communicator import implements
from accel_plugins.engine.call import Call, dtype_name
from accel_plugins.engine.collectives import Recipe, Steps
from accel_plugins.engine.routes import Router

# A digest of what the calls share; whether an all-to-all has splits; and its balance.
_HEADER = struct.Struct("<7s?Q")
_TEXT_BYTES = 1024


class Mismatch(Exception):
    """The ranks disagree. All of them know, and nothing else was sent, so the group is still in step."""


class CollectiveCheck:
    """Exchanges a short header before each collective, and the calls in full only if the headers differ."""

    def __init__(self, router: Router, global_ranks: Sequence[int]) -> None:
        self._rank, self._global_ranks = router.rank, global_ranks
        self._control, self._device = router.control_channel()
        communicator = router.link.communicator
        self._exchange_headers: Callable[[bytes], Sequence[bytes]] = self._all_gather
        if implements(type(communicator), "all_gather_bytes"):
            self._exchange_headers = communicator.all_gather_bytes

    def guard(self, call: Call, recipe: Recipe) -> Steps:
        """Return the recipe's steps, preceded by the check."""
        shared = (call.name, call.reduction and call.reduction.op, call.root, recipe.shared)
        digest = hashlib.blake2b(repr(shared).encode(), digest_size=7).digest()
        header = _HEADER.pack(digest, call.splits is not None, self._balance(recipe))
        exchange, size = self._exchange_headers, len(self._global_ranks)

        def check_same(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            if exchange(header).count(header) != size:
                raise self._mismatch(call)
            recipe.steps(outputs, inputs)

        @functools.lru_cache(maxsize=1)
        def steps_for(*headers: bytes) -> Steps:
            digests, have_splits, balances = zip(*map(_HEADER.unpack, headers), strict=True)
            if digests.count(digest) != size or sum(balances) % 2**64:
                raise self._mismatch(call)
            return recipe.uneven_steps() if recipe.uneven_steps and any(have_splits) else recipe.steps

        def check_balance(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
            steps_for(*map(bytes, exchange(header)))(outputs, inputs)

        return check_balance if recipe.counts else check_same

    def _balance(self, recipe: Recipe) -> int:
        """Return a number such that the ranks' add up to zero if each expects what it is sent."""
        if recipe.counts is None:
            return 0
        expected, sent = recipe.counts
        outgoing = sum(_edge(self._rank, peer, count) for peer, count in enumerate(sent))
        incoming = sum(_edge(peer, self._rank, count) for peer, count in enumerate(expected))
        return (outgoing - incoming) % 2**64

    def _mismatch(self, call: Call) -> Mismatch:
        texts = self._all_gather(str(call).encode()[:_TEXT_BYTES].ljust(_TEXT_BYTES))
        calls = zip(self._global_ranks, texts, strict=True)
        return Mismatch("".join(f"\n  rank {rank}: {text.decode().rstrip()}" for rank, text in calls))

    def _all_gather(self, data: bytes) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device)
        self._control.all_gather(everyones := mine.new_empty(len(data) * len(self._global_ranks)), mine)
        joined = everyones.cpu().numpy().tobytes()
        return [joined[start : start + len(data)] for start in range(0, len(joined), len(data))]


def _edge(source: int, target: int, count: int) -> int:
    digest = hashlib.blake2b(struct.pack("<3q", source, target, count), digest_size=8).digest()
    return int.from_bytes(digest, "little")


class MessageCheck:
    """Compares each send with its receive through the store. Whichever comes second finds the difference."""

    def __init__(self, store: Store, rank: int, global_ranks: Sequence[int]) -> None:
        self._store, self._rank, self._global_ranks = store, rank, global_ranks
        self._seen: Counter[tuple[int, int, int]] = Counter()

    def compare(self, tensor: Tensor, peer: int, tag: int, receiving: bool) -> None:
        edge = (peer, self._rank, tag) if receiving else (self._rank, peer, tag)
        self._seen[edge] += 1
        key = f"message/{edge}/{self._seen[edge]}"
        contents = f"{dtype_name(tensor.dtype)}[{tensor.numel()}]"
        mine = f"rank {self._global_ranks[self._rank]} {'expects' if receiving else 'sends'} {contents}"
        first = self._store.compare_set(key, "", mine).decode()
        if first != mine:
            self._store.delete_key(key)
            if first.rpartition(" ")[2] != contents:
                raise ValueError(f"the size or dtype of a send and its receive mismatch: {first}, but {mine}")
