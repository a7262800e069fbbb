"""A route: the steps that one rank takes to carry out one call. It is plain data, and holds no tensor."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from accel_plugins.engine.call import dtype_name
from accel_plugins.engine.transport.fit import Fit


class Buffer(NamedTuple):
    """A flat run of elements. A call's outputs have the first indices, then its inputs, then scratch."""

    slot: int
    name: str
    length: int
    dtype: torch.dtype
    device: torch.device

    def whole(self) -> Span:
        return Span(self, 0, self.length)


class Span(NamedTuple):
    """Part of a buffer. With a ``view``, its bytes are read as that dtype."""

    buffer: Buffer
    start: int
    length: int
    view: torch.dtype | None = None

    @property
    def nbytes(self) -> int:
        return self.length * self.buffer.dtype.itemsize

    def part(self, start: int, stop: int) -> Span:
        return Span(self.buffer, self.start + start, min(stop, self.length) - start)

    def parts(self, lengths: Sequence[int]) -> list[Span]:
        starts = accumulate(lengths, initial=self.start)
        return [Span(self.buffer, start, length) for start, length in zip(starts, lengths, strict=False)]

    def equal_parts(self, number: int) -> list[Span]:
        """Split into ``number`` parts whose lengths differ by at most one."""
        length, longer = divmod(self.length, number)
        return self.parts([length + 1] * longer + [length] * (number - longer))

    def blocks(self, length: int) -> list[Span]:
        return [self.part(start, start + length) for start in range(0, self.length, length)]

    def __str__(self) -> str:
        part = "" if self.length == self.buffer.length else f"[{self.start}:{self.start + self.length}]"
        return self.buffer.name + part + (f" as {dtype_name(self.view)}" if self.view else "")


class Allocate(NamedTuple):
    """Makes a scratch buffer, in place of any earlier one in its slot.

    :param pinned_for: The device that it is copied to and from. It is pinned if that device can pin memory.
    """

    buffer: Buffer
    pinned_for: torch.device | None = None

    def __str__(self) -> str:
        _, name, length, dtype, device = self.buffer
        pinned = ", pinned if the device can" if self.pinned_for else ""
        return f"allocate {name}: {dtype_name(dtype)}[{length}] on {device.type}{pinned}"


class Copy(NamedTuple):
    """Copies between spans of one dtype, which may be on different devices."""

    target: Span
    source: Span

    def __str__(self) -> str:
        return f"copy {self.source} to {self.target}"


class StartCopies(NamedTuple):
    """Queues copies between the host and a device, which go on in order beside the later steps."""

    copies: Sequence[Copy]
    device: torch.device

    def __str__(self) -> str:
        return f"start to {_listed(self.copies) or 'copy nothing'}"


class FinishCopies(NamedTuple):
    """Waits for the oldest copies that were started and have not been waited for."""

    def __str__(self) -> str:
        return "finish the oldest copies that were started"


class Reduce(NamedTuple):
    """Combines parts in the order given. The target may be one of them."""

    target: Span
    parts: Sequence[Span]
    op: str
    is_native: bool = False

    def __str__(self) -> str:
        kernel = ", by the Communicator's reduce_into" if self.is_native else ""
        return f"reduce {_listed(self.parts)} into {self.target} with {self.op.upper()}{kernel}"


class Scale(NamedTuple):
    """Multiplies in a wide dtype, and rounds once to the target's."""

    target: Span
    source: Span
    factor: float

    def __str__(self) -> str:
        return f"multiply {self.source} by {self.factor:g} into {self.target}"


class Divide(NamedTuple):
    """Turns a sum into an average, in place."""

    target: Span
    divisor: int

    def __str__(self) -> str:
        return f"divide {self.target} by {self.divisor}"


class Exchange(NamedTuple):
    """Starts sends and receives together, each a span and a peer, and waits for all of them."""

    sends: Sequence[tuple[Span, int]]
    recvs: Sequence[tuple[Span, int]]
    on_fallback: bool

    def __str__(self) -> str:
        sends = self.sends and "send " + _listed(f"{span} to rank {peer}" for span, peer in self.sends)
        recvs = self.recvs and "receive " + _listed(f"{span} from rank {peer}" for span, peer in self.recvs)
        return "; ".join(filter(None, (sends, recvs)))  # type: ignore[arg-type]


class Start(NamedTuple):
    """Starts an exchange, which goes on beside the later steps. They leave its spans alone until it ends."""

    exchange: Exchange

    def __str__(self) -> str:
        return f"start to {self.exchange}"


class Finish(NamedTuple):
    """Waits for the oldest exchange that was started and has not been waited for."""

    def __str__(self) -> str:
        return "finish the oldest exchange that was started"


class Native(NamedTuple):
    """Calls one of the Communicator's collectives, with spans in place of its tensors."""

    op: str
    arguments: Sequence[Any]
    fit: Fit | None
    factor: float | None = None

    def __str__(self) -> str:
        fitting = f", {self.fit}" if self.fit and not self.fit.is_direct else ""
        factor = "" if self.factor is None else f", factor={self.factor:g}"
        return f"call the Communicator's {self.op}({', '.join(map(str, self.arguments))}{factor}){fitting}"


Step = (
    Allocate
    | Copy
    | StartCopies
    | FinishCopies
    | Reduce
    | Scale
    | Divide
    | Exchange
    | Start
    | Finish
    | Native
)


@dataclass(frozen=True, slots=True)
class Route:
    """How one rank carries out one call, and why.

    :param chosen: The algorithm's parts, outermost first, each with the reason for it.
    :param passed_over: The ways that would have come first, each with the reason against it.
    :param reads: The slots of the caller's tensors whose values are needed. ``writes`` are those that change.
    :param apart: The slots of the tensors that must not share memory, unless both are only read.
    :param shared: The dtypes and sizes that are the same on every rank that makes this call.
    :param counts: For an all-to-all, the elements that this rank expects from and sends to each rank.
    :param assumes_even: It is right only if every rank's parts are equal, which a check must find out.
    :param own_share: For an all_gather into a tensor: the input may be this share of the output.
    :param is_for_one_size: The vendor has had a say that may differ for any other size.
    :param derived: Names what the vendor can't do itself, if there is such a part.
    :param uses_fallback: Another backend carries the data through host memory.
    :param blocks_host: The steps wait for the device, even on a stream-ordered library.
    """

    chosen: dict[str, str]
    passed_over: dict[str, str]
    steps: Sequence[Step]
    reads: range
    writes: range
    apart: Collection[int]
    shared: object
    counts: tuple[Sequence[int], Sequence[int]] | None
    assumes_even: bool
    own_share: int | None
    is_for_one_size: bool
    derived: str | None
    uses_fallback: bool
    blocks_host: bool

    @property
    def algorithm(self) -> str:
        return " + ".join(self.chosen) or "nothing to move"

    def summary(self) -> str:
        return f"{self.algorithm} in {len(self.steps)} step(s). {' '.join(self.chosen.values())}".strip()


def _listed(items: Iterable[object], most: int = 4) -> str:
    texts = [str(item) for item in items]
    return ", ".join(texts if len(texts) <= most else [*texts[: most - 1], f"{len(texts) - most + 1} more"])
