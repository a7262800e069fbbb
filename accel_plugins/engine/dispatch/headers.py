"""The 16 bytes that stand for a call when the ranks compare theirs."""

from __future__ import annotations

import enum
import hashlib
import operator
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from accel_plugins.api.capabilities import DTYPES, RARE_DTYPES
from accel_plugins.engine.call import Call, Sizes, dtype_name
from accel_plugins.engine.execution.route import Route

HEADER_BYTES = 16
_COLLECTIVE, _MESSAGE = struct.Struct("<H6s3s5s"), struct.Struct("<qhi??")
_WORDS, _MODULUS = struct.Struct("<QQ"), 1 << 64
#: The bits at which a digest and a balance start, in their words.
_DIGEST, _BALANCE = 16, 24
#: What tells two ways of writing one collective apart.
_FORM = re.compile("_into_tensor|_tensor|_single|_coalesced")
_DTYPE_NAMES = (*DTYPES, *RARE_DTYPES, "another dtype")


class Flag(enum.IntFlag):
    """In a merged header, each is set if any rank has set it."""

    #: An all-to-all takes the route for parts of any size.
    UNEVEN = 1
    #: Its data doesn't all travel with the header.
    FOLLOWS = 2
    OVERTAKES = 4
    CALLS_DIFFER = 8
    ORIGINS_DIFFER = 16


class Header(NamedTuple):
    """A collective's, on one rank or merged from several.

    :param digest: Of what all ranks' calls share.
    :param balance: The ranks' add up to zero if, in an all-to-all, each expects what it is sent.
    :param origin: The key of the call's ``Origin``.
    """

    flags: int
    digest: bytes
    origin: bytes
    balance: bytes

    @classmethod
    def read(cls, data: bytes) -> Header:
        return cls(*_COLLECTIVE.unpack(data))

    @property
    def is_mismatch(self) -> bool:
        """Ask the header that stands for all ranks."""
        return bool(self.flags & Flag.CALLS_DIFFER or any(self.balance))


class HeaderForm(NamedTuple):
    """A plan's headers: two words, each linear in a call's sizes. ``csrc/program.h`` fills it too."""

    base: tuple[int, int]
    per_unit: tuple[int, int]
    per_count: Sequence[int] = ()

    @classmethod
    def of(cls, call: Call, route: Route | None, rank: int, takes_counts: bool) -> HeaderForm:
        """:param route: ``None`` for a sparse call."""
        shared = [*_leaves(route.shared if route else str(call))]
        pattern = [None if isinstance(each, int) else each for each in shared]
        kind = digest(
            repr((_FORM.sub("", call.name), call.reduction and call.reduction.op, call.root, pattern))
        )
        lengths = sum(digest(f"{place}") * each for place, each in enumerate(shared) if isinstance(each, int))
        expected, sent = (route and route.counts) or ((), ())
        weights = [-digest(f"{peer} {rank}") << _BALANCE for peer in range(len(expected))]
        weights += [digest(f"{rank} {peer}") << _BALANCE for peer in range(len(sent))]
        balance = 0 if takes_counts else sum(map(operator.mul, weights, (*expected, *sent)))
        flags = Flag.UNEVEN * bool(route and route.counts and not route.assumes_even)
        return cls(
            ((kind << _DIGEST | flags) % _MODULUS, 0),
            ((lengths << _DIGEST) % _MODULUS, balance % _MODULUS),
            [each % _MODULUS for each in weights] if takes_counts else (),
        )

    @classmethod
    def of_message(cls, call: Call) -> HeaderForm:
        return cls(_WORDS.unpack(bytes(MessageHeader.of(call)._replace(numel=0))), (1, 0))

    def with_flags(self, flags: int) -> HeaderForm:
        return self._replace(base=(self.base[0] | flags, self.base[1]))

    def fill(self, sizes: Sizes, flags: int = 0, origin: int = 0) -> bytes:
        (base, _), (per_unit, balance), unit = self.base, self.per_unit, sizes.unit
        balance = sum(map(operator.mul, self.per_count, sizes.counts)) if sizes.counts else balance * unit
        return _WORDS.pack((base + per_unit * unit) % _MODULUS | flags, balance % _MODULUS | origin)


def merged(headers: Sequence[bytes]) -> bytes:
    """Return a header that stands for the ranks of all these."""
    each_flags, digests, origins, balances = zip(*map(_COLLECTIVE.unpack, headers), strict=True)
    flags = Flag.CALLS_DIFFER * (len(set(digests)) > 1) | Flag.ORIGINS_DIFFER * (len(set(origins)) > 1)
    for each in each_flags:
        flags |= each
    balance = sum(int.from_bytes(each, "little") for each in balances) % (_MODULUS >> _BALANCE)
    return _COLLECTIVE.pack(flags, digests[0], origins[0], balance.to_bytes(5, "little"))


class MessageHeader(NamedTuple):
    """A send's or a receive's, whose ``peer`` is a group rank."""

    numel: int
    dtype: int
    peer: int
    is_receive: bool
    #: The last byte, which tells a header that has come from an empty buffer.
    is_whole: bool = True

    @classmethod
    def of(cls, call: Call) -> MessageHeader:
        (spec,), peer = call.outputs or call.inputs, call.peer
        assert peer is not None
        name = dtype_name(spec.dtype)
        dtype = _DTYPE_NAMES.index(name) if name in _DTYPE_NAMES else -1
        return cls(spec.numel, dtype, peer, bool(call.outputs))

    @classmethod
    def read(cls, data: bytes) -> MessageHeader:
        return cls(*_MESSAGE.unpack(data))

    def __bytes__(self) -> bytes:
        return _MESSAGE.pack(*self)

    def __str__(self) -> str:
        name = _DTYPE_NAMES[self.dtype if self.dtype in range(len(_DTYPE_NAMES)) else -1]
        return f"{name}[{self.numel}]"

    def compare(self, sent: MessageHeader, sender: int) -> None:
        """Raise unless this receive takes what that global rank has sent."""
        if (self.numel, self.dtype) != (sent.numel, sent.dtype):
            raise ValueError(
                f"size or dtype mismatch: rank {sender} sent {sent}, but the receive buffer is {self}"
            )


def digest(text: str, nbytes: int = 8) -> int:
    """It is odd, so that no two of its multiples are equal."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=nbytes).digest(), "little") | 1


def split(joined: bytes, length: int = HEADER_BYTES) -> list[bytes]:
    return [joined[start : start + length] for start in range(0, len(joined), length)]


def as_tensor(data: bytes, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _leaves(value: Any) -> Iterator[object]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
