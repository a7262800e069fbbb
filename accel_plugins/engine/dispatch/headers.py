"""The 16 bytes that stand for a call when the ranks compare theirs."""

from __future__ import annotations

import enum
import hashlib
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from accel_plugins.api.capabilities import DTYPES, RARE_DTYPES
from accel_plugins.engine.call import Call, dtype_name
from accel_plugins.engine.execution.route import Route

HEADER_BYTES = 16
_COLLECTIVE, _MESSAGE = struct.Struct("<6s5s3sH"), struct.Struct("<qhi??")
_BALANCE_MODULUS = 1 << 40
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

    digest: bytes
    balance: bytes
    origin: bytes
    flags: int

    @classmethod
    def of(cls, call: Call, route: Route | None, rank: int) -> Header:
        """:param route: ``None`` for a sparse call."""
        op = call.reduction and call.reduction.op
        shared = (_FORM.sub("", call.name), op, call.root, route.shared if route else str(call))
        expected, sent = (route and route.counts) or ((), ())
        outgoing = sum(_edge(rank, peer, count) for peer, count in enumerate(sent))
        incoming = sum(_edge(peer, rank, count) for peer, count in enumerate(expected))
        is_uneven = bool(route and route.counts and not route.assumes_even)
        return cls(digest(repr(shared), 6), _balance(outgoing - incoming), b"", Flag.UNEVEN * is_uneven)

    @classmethod
    def read(cls, data: bytes) -> Header:
        return cls(*_COLLECTIVE.unpack(data))

    def __bytes__(self) -> bytes:
        return _COLLECTIVE.pack(*self)

    @property
    def is_mismatch(self) -> bool:
        """Ask the header that stands for all ranks."""
        return bool(self.flags & Flag.CALLS_DIFFER or any(self.balance))


def merged(headers: Sequence[bytes]) -> bytes:
    """Return a header that stands for the ranks of all these."""
    digests, balances, origins, each_flags = zip(*map(_COLLECTIVE.unpack, headers), strict=True)
    flags = Flag.CALLS_DIFFER * (len(set(digests)) > 1) | Flag.ORIGINS_DIFFER * (len(set(origins)) > 1)
    for each in each_flags:
        flags |= each
    balance = _balance(sum(int.from_bytes(each, "little") for each in balances))
    return _COLLECTIVE.pack(digests[0], balance, origins[0], flags)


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


def digest(text: str, nbytes: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=nbytes).digest()


def as_tensor(data: bytes, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device)


def as_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def _balance(total: int) -> bytes:
    return (total % _BALANCE_MODULUS).to_bytes(5, "little")


def _edge(source: int, target: int, count: int) -> int:
    return int.from_bytes(digest(f"{source} {target} {count}", 5), "little")
