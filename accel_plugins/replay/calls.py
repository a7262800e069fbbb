"""What the readers make of a trace, whatever its format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from accel_plugins.api.errors import SetupError

MAX_RANKS = 1 << 17
UNBATCHED = 0

P2P = ("send", "recv")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
EXCHANGES = ("all_to_all", "all_to_all_single")
#: Every rank's input reaches an output whole.
GATHERS = (
    "gather",
    "all_gather",
    "all_gather_coalesced",
    "all_gather_into_tensor",
    "all_gather_into_tensor_coalesced",
)
REDUCE_SCATTERS = ("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_tensor_coalesced")
REDUCTIONS = ("reduce", "all_reduce", "all_reduce_coalesced", *REDUCE_SCATTERS)
IN_PLACE = ("all_reduce", "all_reduce_coalesced", "broadcast", "reduce", "barrier", *P2P)
OPERATIONS = frozenset((*P2P, *ROOTED, *EXCHANGES, *GATHERS, *REDUCTIONS, "barrier"))

ITEM_SIZES = {
    **dict.fromkeys(("bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"), 1),
    **dict.fromkeys(("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"), 1),
    **dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "uint32", "float32", "complex32"), 4),
    **dict.fromkeys(("int64", "uint64", "float64", "complex64"), 8),
    "complex128": 16,
}


class TraceError(SetupError):
    """The traces can't be replayed."""


class MissingDetail(TraceError):
    """A trace lacks something that another kind would keep. Whoever catches this adds the advice."""


@dataclass(frozen=True, slots=True)
class TracedGroup:
    """A process group, or as much of one as a record tells.

    :param name: Its name; or in old traces the address of its backend, which differs between ranks.
    :param ranks: The global rank of each group rank, in the form that ``compact`` gives.
    """

    name: str | int | None = None
    size: int | None = None
    ranks: Sequence[int] | None = None

    @property
    def members(self) -> Sequence[int]:
        """The ranks of a group that has been resolved."""
        assert self.ranks is not None
        return self.ranks

    def __str__(self) -> str:
        return f"group {self.name!r} (ranks {abridged(self.members)})"


@dataclass(slots=True, kw_only=True)
class TracedCall:
    """One call of ``torch.distributed`` by one rank. ``None`` stands for what the trace doesn't hold.

    :param sizes: Element counts of one rank's part. There is one for each tensor of a coalesced call, one for
        each rank where the parts are uneven, and otherwise just one.
    :param received: For an all-to-all, the parts that arrive; ``sizes`` are those that leave. A reader, which
        may not know the group's size, gives each side as all of its parts or as its total.
    :param dtypes: One for each tensor of a coalesced call, and otherwise one.
    :param peer: The root, or the other end of a send or receive, as a group rank.
    :param group_rank: The caller's own rank in the group.
    :param sequence: The number by which a ``Wait`` refers to the call.
    :param batch: Shared by the members of one ``batch_isend_irecv``, or ``UNBATCHED``.
    :param result: The storage that a functional collective returned.
    :param even_everywhere: For an all-to-all, that no rank has uneven splits, so that none need pass any.
    :param totals_only: The trace has the size of each whole buffer, and not how it is split among the ranks.
    :param match: Shared by the calls that different ranks make of one collective or one message.
    """

    op: str
    group: TracedGroup = TracedGroup()
    sizes: tuple[int, ...] | None = None
    received: tuple[int, ...] = ()
    dtypes: tuple[str, ...] | None = None
    reduce_op: str | None = None
    peer: int | None = None
    tag: int | None = None
    blocking: bool | None = None
    group_rank: int | None = None
    sequence: int | None = None
    batch: int | None = None
    result: int | None = None
    even_everywhere: bool = False
    totals_only: bool = False
    match: int = -1

    @property
    def is_coalesced(self) -> bool:
        return self.op.endswith("_coalesced")

    @property
    def message_bytes(self) -> int:
        """The size of the larger buffer, or of what an all-to-all sends, as nccl-tests counts it."""
        assert self.sizes is not None and self.dtypes is not None
        copies = 1 if self.op in IN_PLACE else len(self.group.members)
        if len(self.sizes) > len(self.dtypes):
            return sum(self.sizes) * ITEM_SIZES[self.dtypes[0]]
        return copies * sum(n * ITEM_SIZES[dtype] for n, dtype in zip(self.sizes, self.dtypes, strict=True))

    def __str__(self) -> str:
        details = []
        if self.sizes and self.dtypes:
            details.append(f"{'/'.join(dict.fromkeys(self.dtypes))}[{abridged(self.sizes)}]")
        if self.reduce_op:
            details.append(self.reduce_op)
        if self.peer is not None:
            details.append(f"{'peer' if self.op in P2P else 'root'} {self.peer}")
        if self.tag:
            details.append(f"tag {self.tag}")
        return f"{self.op}({', '.join(details)})"


@dataclass(slots=True, kw_only=True)
class Wait:
    """A wait for the calls with this group, sequence number and kind, or for a functional ``result``."""

    group_name: str | None = None
    sequence: int | None = None
    p2p: bool | None = None
    result: int | None = None


class Notes:
    """What was assumed or left out. Each remark is kept once."""

    def __init__(self) -> None:
        self._remarks: dict[str, None] = {}

    def add(self, remark: str) -> None:
        self._remarks[remark] = None

    def remarks(self) -> list[str]:
        return list(self._remarks)


@dataclass(kw_only=True)
class RankTrace:
    """The communication in one file, in the order in which it was issued.

    :param groups: The file's table of groups, by name and by backend address.
    :param has_shapes: The profiler ran with ``record_shapes=True``.
    :param has_cpu_operators: The profiler ran with ``ProfilerActivity.CPU``.
    :param has_bare_records: It has ``record_param_comms`` events that say nothing of their calls.
    :param passed_over: The traces of the other kind that were found too, and not used.
    """

    file: str
    is_execution_trace: bool = False
    has_shapes: bool = False
    has_cpu_operators: bool = False
    has_bare_records: bool = False
    passed_over: Sequence[str] = ()
    rank: int | None = None
    world_size: int | None = None
    groups: dict[str | int, TracedGroup] = field(default_factory=dict)
    events: list[TracedCall | Wait] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)

    @property
    def kind(self) -> str:
        return "Execution Trace" if self.is_execution_trace else "profiler trace"

    @property
    def calls(self) -> list[TracedCall]:
        return [event for event in self.events if isinstance(event, TracedCall)]


def compact(ranks: Sequence[int]) -> Sequence[int]:
    """Return evenly spaced ranks as a range and others as a tuple, so that equal groups compare equal."""
    if isinstance(ranks, range):
        return ranks
    stride = ranks[1] - ranks[0] if len(ranks) > 1 else 1
    spaced = range(ranks[0], ranks[-1] + 1, stride) if stride > 0 else range(0)
    return spaced if len(spaced) == len(ranks) and list(spaced) == list(ranks) else tuple(ranks)


def part(sizes: Sequence[int], group_rank: int) -> int:
    """Return one rank's entry of ``TracedCall.sizes`` or ``TracedCall.received``."""
    return sizes[group_rank if len(sizes) > 1 else 0]


def share(total: int, weights: Sequence[int]) -> tuple[int, ...]:
    """Split ``total`` into whole numbers in proportion to the weights."""
    whole = sum(weights) or 1
    cuts = [total * weight // whole for weight in accumulate(weights, initial=0)]
    return tuple(end - start for start, end in pairwise(cuts))


def require_one_each(splits: Sequence[int], group_size: int) -> None:
    if len(splits) != group_size:
        raise MissingDetail(
            f"its split list has {len(splits)} entries for {group_size} ranks, so it seems to be shortened."
        )


def abridged(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers[:8])) + (", ..." if len(numbers) > 8 else "")
