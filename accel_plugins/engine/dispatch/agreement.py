"""Makes sure that the ranks are making the same call, before any of its data moves."""

from __future__ import annotations

import functools
import hashlib
import itertools
import struct
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import Store

from accel_plugins.communicator import Message, implements
from accel_plugins.engine.call import Call, dtype_name
from accel_plugins.engine.execution.interpreter import Program, interpret
from accel_plugins.engine.execution.route import Route
from accel_plugins.engine.planning.algorithms.choice import FEW_RANKS
from accel_plugins.engine.planning.algorithms.links import doubling_turns
from accel_plugins.engine.planning.forms import plan_own_all_gather
from accel_plugins.engine.supervision.health import Mismatch
from accel_plugins.engine.transport.transport import Transport

# A digest of what the calls share; an all-to-all's balance; the key of the call's `Origin`; and flags.
_HEADER = struct.Struct("<6s5s3sH")
_HAS_SPLITS, _OVERTAKES, _CALLS_DIFFER, _ORIGINS_DIFFER = 1, 2, 4, 8
_BALANCE_MODULUS = 1 << 40
#: A mismatch shows this many of a call's first tensors or sizes, and of those before the difference.
_SHOWN_ITEMS = 16
#: A mismatch shows this many lines, and gathers about this many bytes for them.
_SHOWN_LINES, _LISTING_BYTES = 64, 4 << 20

RACE = (
    "so their order depends on timing. Start them all from the program, or all from the callbacks of one "
    "group, or wait for a callback's future before the next call"
)


class Origin(NamedTuple):
    """Where a call was made, as far as the ranks can compare that.

    :param key: Stands for the operation whose callback made it. It is empty for the program.
    :param overtakes: A callback that was attached earlier has not ended, and on another rank it may have.
    """

    key: bytes = b""
    overtakes: bool = False
    description: str = "the program"


class Guard(NamedTuple):
    """A program, preceded by the check.

    :param run: Takes an ``Origin`` after the tensors.
    :param header: This rank's, for a call without an ``Origin``.
    :param detour: Is given all ranks' headers, joined. Returns what to run instead of the program, or raises.
    """

    run: Callable[..., None]
    header: bytes
    detour: Callable[[bytes], Program | None]


class CollectiveCheck:
    """Exchanges a short header before each collective, and the calls in full only if the headers differ.

    No message's size or peer depends on this rank's call, so the exchange is safe when the calls differ.
    """

    def __init__(self, transport: Transport, fallback: Transport | None) -> None:
        self._transport, self._fallback = transport, fallback
        self._rank, self._global_ranks = transport.declaration.rank, transport.declaration.global_ranks
        self._programs: dict[int, Program] = {}
        self._turns = doubling_turns(self._rank, len(self._global_ranks))
        #: Returns headers that together stand for all ranks.
        self._exchange_headers: Callable[[bytes], Sequence[bytes]] = self._all_gather
        size = len(self._global_ranks)
        if implements(type(transport.communicator), "all_gather_bytes"):
            self._exchange_headers = transport.communicator.all_gather_bytes
        elif size > FEW_RANKS or size.bit_count() == 1:  # at other sizes, doubling takes a step more
            self._exchange_headers = self._merge_by_doubling

    def guard(
        self, call: Call, route: Route | None, program: Program, uneven: Callable[[], Program]
    ) -> Guard:
        """Put the check before a program.

        :param route: ``None`` for a sparse call.
        :param uneven: For an all-to-all in equal parts, gives what to run if another rank has splits.
        """
        shared = (
            call.name,
            call.reduction and call.reduction.op,
            call.root,
            route.shared if route else str(call),
        )
        fields = digest(repr(shared), 6), self._balance(route.counts if route else None)
        own_flags = _HAS_SPLITS * (call.splits is not None)
        plain, exchange = _HEADER.pack(*fields, b"", own_flags), self._exchange_headers
        has_counts = bool(route and route.counts)

        @functools.lru_cache(maxsize=1)
        def program_for(origin: Origin | None, *headers: bytes) -> Program:
            _, balance, _, flags = _HEADER.unpack(functools.reduce(_merged, headers))
            if flags & _OVERTAKES and flags & _ORIGINS_DIFFER:
                calls = self._listing(f"{call}, from {(origin or Origin()).description}")
                raise ValueError(f"the ranks started this collective from different places:{calls}\n{RACE}")
            if flags & _CALLS_DIFFER or any(balance):
                raise Mismatch(self._listing(str(call)))
            return uneven() if flags & _HAS_SPLITS and call.splits is None else program

        def checked(tensors: Sequence[Tensor], origin: Origin | None = None) -> None:
            header = plain
            if origin is not None:
                header = _HEADER.pack(*fields, origin.key, own_flags | _OVERTAKES * origin.overtakes)
            headers = exchange(header)
            if not has_counts and headers.count(header) == len(headers):
                program(tensors)
            else:
                program_for(origin, *map(bytes, headers))(tensors)

        def detour(joined: bytes) -> Program | None:
            chosen = program_for(None, *(each for (each,) in struct.iter_unpack(f"{_HEADER.size}s", joined)))
            return None if chosen is program else chosen

        return Guard(checked, plain, detour)

    def _balance(self, counts: tuple[Sequence[int], Sequence[int]] | None) -> bytes:
        """Return a number such that the ranks' add up to zero if each expects what it is sent."""
        expected, sent = counts or ((), ())
        outgoing = sum(_edge(self._rank, peer, count) for peer, count in enumerate(sent))
        incoming = sum(_edge(peer, self._rank, count) for peer, count in enumerate(expected))
        return ((outgoing - incoming) % _BALANCE_MODULUS).to_bytes(5, "little")

    def _listing(self, mine: str) -> str:
        """Return a line with each rank's text. In a larger group, ranks with the same text share one."""
        size = len(self._global_ranks)
        text = mine.encode()[: max(_LISTING_BYTES // size, 256)]
        text += b"..." if len(text) < len(mine.encode()) else b""
        longest = max(map(int, self._all_gather(b"%16d" % len(text))))
        alike: dict[tuple[bytes, int | None], list[int]] = {}
        for rank, each in zip(self._global_ranks, self._all_gather(text.ljust(longest)), strict=True):
            alike.setdefault((each, rank if size <= FEW_RANKS else None), []).append(rank)
        shown = list(alike)[:_SHOWN_LINES]
        texts = _shortened([each.decode(errors="ignore").rstrip() for each, _ in shown])
        lines = [f"{_ranks(alike[key])}: {each}" for key, each in zip(shown, texts, strict=True)]
        return "".join(f"\n  {line}" for line in (*lines, *_gap(len(alike) - len(shown))))

    def _merge_by_doubling(self, header: bytes) -> list[bytes]:
        """Return one header for all ranks. It is merged on the host, since a device may lack the kernels."""
        carrier = self._fallback or self._transport
        theirs = torch.empty(len(header), dtype=torch.uint8, device=carrier.device)
        for peer, sends, receives, combines in self._turns:
            outgoing = [Message(_as_tensor(header, carrier.device), peer)] if sends else []
            carrier.exchange(outgoing, [Message(theirs, peer)] if receives else [])
            if receives:
                received = theirs.cpu().numpy().tobytes()
                header = _merged(header, received) if combines else received
        return [header]

    def _all_gather(self, data: bytes) -> list[bytes]:
        carrier = (self._fallback or self._transport).declaration
        if len(data) not in self._programs:
            route = plan_own_all_gather(len(data), carrier, on_fallback=self._fallback is not None)
            self._programs[len(data)] = interpret(route, self._transport, self._fallback)
        mine = _as_tensor(data, carrier.device)
        self._programs[len(data)]([gathered := mine.new_empty(len(data) * carrier.size), mine])
        joined = gathered.cpu().numpy().tobytes()
        return [joined[start : start + len(data)] for start in range(0, len(joined), len(data))]


def digest(text: str, nbytes: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=nbytes).digest()


def _merged(one: bytes, other: bytes) -> bytes:
    """Return a header that stands for the ranks of both."""
    digests, balances, keys, flags = zip(_HEADER.unpack(one), _HEADER.unpack(other), strict=True)
    balance = sum(int.from_bytes(each, "little") for each in balances) % _BALANCE_MODULUS
    differences = _CALLS_DIFFER * (digests[0] != digests[1]) | _ORIGINS_DIFFER * (keys[0] != keys[1])
    return _HEADER.pack(digests[0], balance.to_bytes(5, "little"), keys[0], flags[0] | flags[1] | differences)


def _as_tensor(data: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def _ranks(ranks: Sequence[int]) -> str:
    """Name the first rank, and the others in runs, as in ``rank 0 (and 1-6, 8)``."""
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ranks[1:]), lambda at: at[1] - at[0])
    ]
    texts = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    others = ", ".join([*texts[:_SHOWN_ITEMS], *["..."] * (len(texts) > _SHOWN_ITEMS)])
    return f"rank {ranks[0]}" + (f" (and {others})" if others else "")


def _edge(source: int, target: int, count: int) -> int:
    return int.from_bytes(digest(f"{source} {target} {count}", 5), "little")


def _shortened(texts: Sequence[str]) -> list[str]:
    """Cut long calls down to their first items, and those round the place where each departs from another."""
    lists = [text.split(", ") for text in texts]
    shortened = []
    for items in lists:
        other = next((each for each in lists if each != items), items)
        pairs = enumerate(itertools.zip_longest(items, other))
        place = next((index for index, (ours, theirs) in pairs if ours != theirs), 0)
        start, stop = max(place - _SHOWN_ITEMS, _SHOWN_ITEMS), place + 2 * _SHOWN_ITEMS
        shown = [
            *items[:_SHOWN_ITEMS],
            *_gap(start - _SHOWN_ITEMS),
            *items[start:stop],
            *_gap(len(items) - stop),
        ]
        shortened.append(", ".join(shown))
    return shortened


def _gap(items: int) -> list[str]:
    return [f"({items} more)"] if items > 0 else []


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
