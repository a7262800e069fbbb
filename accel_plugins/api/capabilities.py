"""The one declaration that drives dispatch, the conformance suite and the support matrix."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

#: Dtypes are named as in torch, without the prefix, so that a plugin can declare them without importing it.
DTYPES = (
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
)
#: Dtypes that torch stores but hardly computes with. They may be declared; nothing declares them by default.
RARE_DTYPES = (
    "uint16",
    "uint32",
    "uint64",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "complex32",
)
REDUCE_OPS = ("sum", "product", "min", "max", "avg", "band", "bor", "bxor", "premul_sum")

#: The keys of ``Capabilities.ops``. Each is also a method of ``Communicator``.
OPERATIONS = (
    "transfer",
    "broadcast",
    "all_reduce",
    "reduce",
    "all_gather",
    "gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "all_to_all_v",
    "barrier",
)

#: Ways to call an operation that a native backend may refuse. The engine provides all of them.
FORMS = (
    "strided",
    "stacked_all_gather",
    "stacked_reduce_scatter",
    "gather_into_tensor",
    "uneven_all_gather",
    "uneven_reduce_scatter",
    "list_all_to_all",
    "ragged_all_to_all",
    "self_send",
    "coalesced",
    "coalesced_list_all_gather",
)

#: The ways in which the engine can derive each collective.
ALGORITHMS = {
    "broadcast": ("tree", "halving", "direct"),
    "all_reduce": ("doubling", "halving", "ring", "direct"),
    "reduce": ("tree", "halving", "direct"),
    "all_gather": ("bruck", "ring", "direct"),
    "gather": ("tree", "direct"),
    "scatter": ("tree", "direct"),
    "reduce_scatter": ("halving", "ring", "direct"),
    "all_to_all": ("bruck", "direct"),
}

Sizes = tuple[int, int | None]


@dataclass(frozen=True, kw_only=True)
class Support:
    """What one operation accepts natively.

    Sizes are those of one rank's part: the tensor of an ``all_reduce``, the input of an ``all_gather``, the
    output of a ``reduce_scatter``, one message of a ``transfer``.

    :param dtypes: Names from ``DTYPES``.
    :param reduce_ops: Names from ``REDUCE_OPS``; read only by operations that reduce.
    :param multiple_of: The size in bytes must be a multiple of this. The engine pads.
    :param max_bytes: The largest size, or a function of the group's size that gives it. The engine chunks.
    :param groups: Given a group's global ranks and the world's size, says whether the operation runs on it.
    :param sizes: Use the operation only from the first of these sizes to the second, which may be ``None``.
        Or a function of the group's size that gives the pair. The engine derives any other size.
    :param aligned_to: Each tensor's address must be a multiple of this. The engine copies one that isn't.
    :param allocates: Each tensor must lie in memory from the Communicator's ``allocate``. The engine copies.
    """

    dtypes: Collection[str] = DTYPES
    reduce_ops: Collection[str] = ("sum",)
    multiple_of: int = 1
    max_bytes: int | Callable[[int], int] | None = None
    groups: Callable[[Sequence[int], int], bool] | None = None
    sizes: Sizes | Callable[[int], Sizes] | None = None
    aligned_to: int = 1
    allocates: bool = False

    def byte_limit(self, group_size: int) -> int | None:
        """Return ``max_bytes`` for a group of this size."""
        return self.max_bytes(group_size) if callable(self.max_bytes) else self.max_bytes

    def size_range(self, group_size: int) -> range:
        """Return the sizes that ``sizes`` allows in a group of this size."""
        least, most = self.sizes(group_size) if callable(self.sizes) else self.sizes or (0, None)
        return range(least, sys.maxsize if most is None else most + 1)


@dataclass(frozen=True, kw_only=True)
class KnownFault:
    """A fault that the suite should report as ``known``, and point out once it is gone.

    :param cases: The cases that it breaks, as an expression for ``accel-plugins test -k``.
    :param summary: One sentence on what goes wrong.
    :param link: Where it is tracked.
    :param versions: Where it occurs, as ``{"torch": ">=2.8,<2.11"}``. Other keys are those of
        ``Plugin.versions()``.
    """

    cases: str
    summary: str
    link: str = ""
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a backend does natively. Users of an SDK backend get this, and all that the engine derives.

    :param ops: For each operation in ``OPERATIONS``, one ``Support``, or several where the reduce ops differ
        by dtype. A Communicator's ``transfer`` needs no entry: it is then given ``uint8`` tensors.
    :param refuses: The ``FORMS`` that a native backend turns down.
    :param supports_coalescing: A batch of sends and receives is started as one.
    :param supports_splitting: ``split_group`` works.
    :param tags: A receive matches by tag. Otherwise messages from a peer arrive in the order they were sent.
    :param any_source: A receive may leave its peer open.
    :param abort: ``abort`` stops every call. Otherwise they run on a thread that a timeout
        abandons, and are given a copy of any tensor that can't be left to that thread.
    :param multi_host: The Communicator joins ranks on different hosts. Otherwise it is given one island's
        ranks, and the engine joins the islands.
    :param blocking_only: ``transfer`` takes one message at a time, and may block until the peer takes part.
    :param independent_p2p: ``transfer`` returns at once, and may be called again while handles are pending.
    :param stream_ordered: Calls are queued on the device's current stream. Otherwise the engine waits for the
        stream before a call, and the call's data is in place when it ends.
    :param always_check: Compare the ranks' calls before they run, whatever ``ACCEL_PLUGINS_CHECK`` says.
    :param checks_messages: ``transfer`` raises if a receive's size or dtype is not its send's. It is then
        given empty messages too.
    :param device_stores: The dtypes that the device holds unchanged. ``None`` means all.
    :param device_computes: The dtypes that the device has exact kernels for. ``None`` means all that it
        stores. The engine packs and reduces any other on the host.
    :param acquires: Each tensor goes through the Communicator's ``acquire`` before a call, and its
        ``release`` once that has ended.
    :param local_reductions: The dtypes and reduce ops of the Communicator's ``reduce_into``, which derived
        collectives then use in place of torch's kernels.
    :param algorithms: For an operation, the name from ``ALGORITHMS`` by which to derive it from ``transfer``.
        Or a function of a part's bytes and the group's size, which may leave the choice open with ``None``.
    :param ordered_launches: The calls of all groups on a device must reach the library in one order. Each
        then waits until those that the program started before it have ended, or are queued on a stream.
    :param raises_on_stream: With ``stream_ordered``: a call that fails or is aborted makes the device raise
        at its next synchronisation. Otherwise a failure ends the process, unless the program handles it.
    :param max_tag: With ``tags``: returns the library's largest. A larger or a negative one is refused.
    :param shares_memory: The Communicator has ``share_memory``, from which the SDK makes a pool, symmetric
        memory and windows.
    """

    ops: Mapping[str, Support | Sequence[Support]] = field(default_factory=dict)
    refuses: Collection[str] = ()
    supports_coalescing: bool = True
    supports_splitting: bool = False
    tags: bool = False
    any_source: bool = False
    abort: bool = False
    multi_host: bool = True
    blocking_only: bool = False
    independent_p2p: bool = False
    stream_ordered: bool = False
    always_check: bool = False
    checks_messages: bool = False
    device_stores: Collection[str] | None = None
    device_computes: Collection[str] | None = None
    known_faults: Sequence[KnownFault] = ()
    acquires: bool = False
    local_reductions: Support | Sequence[Support] = ()
    algorithms: Mapping[str, str | Callable[[int, int], str | None]] = field(default_factory=dict)
    ordered_launches: bool = False
    raises_on_stream: bool = False
    max_tag: Callable[[], int] | None = None
    shares_memory: bool = False

    def supports(self, op: str) -> Sequence[Support]:
        """Return every ``Support`` declared for ``op``."""
        return each_support(self.ops.get(op, ()))

    def find(self, op: str, dtype: str | None = None, reduce_op: str | None = None) -> Support | None:
        """Return the first ``Support`` of ``op`` that covers the dtype and the reduce op, where given."""
        for support in self.supports(op):
            if (dtype is None or dtype in support.dtypes) and (
                reduce_op is None or reduce_op in support.reduce_ops
            ):
                return support
        return None


def each_support(declared: Support | Sequence[Support]) -> Sequence[Support]:
    return (declared,) if isinstance(declared, Support) else declared
