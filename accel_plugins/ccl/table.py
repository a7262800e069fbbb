"""The table that describes an NCCL-like library."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from accel_plugins.api.capabilities import DTYPES, RARE_DTYPES, REDUCE_OPS
from accel_plugins.api.errors import PluginError, SetupError
from accel_plugins.ccl.library import Library, find_library

#: Each call by its name in nccl.h, without the prefix, and its arguments in NCCL's order.
CALLS = {
    "GetVersion": ("version_out",),
    "GetErrorString": ("result",),
    "GetLastError": ("comm",),
    "GetUniqueId": ("id_out",),
    "CommInitRank": ("comm_out", "size", "id", "rank"),
    "CommInitRankConfig": ("comm_out", "size", "id", "rank", "config"),
    "CommGetAsyncError": ("comm", "result_out"),
    "CommAbort": ("comm",),
    "CommDestroy": ("comm",),
    "GroupStart": (),
    "GroupEnd": (),
    "Send": ("input", "count", "dtype", "peer", "comm", "stream"),
    "Recv": ("output", "count", "dtype", "peer", "comm", "stream"),
    "Broadcast": ("input", "output", "count", "dtype", "root", "comm", "stream"),
    "AllReduce": ("input", "output", "count", "dtype", "op", "comm", "stream"),
    "Reduce": ("input", "output", "count", "dtype", "op", "root", "comm", "stream"),
    "AllGather": ("input", "output", "count", "dtype", "comm", "stream"),
    "ReduceScatter": ("input", "output", "count", "dtype", "op", "comm", "stream"),
    "AlltoAll": ("input", "output", "count", "dtype", "comm", "stream"),
    "AlltoAllv": (
        "input",
        "input_counts",
        "input_offsets",
        "output",
        "output_counts",
        "output_offsets",
        "dtype",
        "comm",
        "stream",
    ),
    "Gather": ("input", "output", "count", "dtype", "root", "comm", "stream"),
    "Scatter": ("input", "output", "count", "dtype", "root", "comm", "stream"),
    "RedOpCreatePreMulSum": ("op_out", "scalar", "dtype", "residence", "comm"),
    "RedOpDestroy": ("op", "comm"),
}
#: The call behind each of a Communicator's methods.
CALL_OF_METHOD = {
    "transfer": "Send",
    "broadcast": "Broadcast",
    "all_gather": "AllGather",
    "all_to_all": "AlltoAll",
    "all_to_all_v": "AlltoAllv",
    "gather": "Gather",
    "scatter": "Scatter",
    "all_reduce": "AllReduce",
    "reduce": "Reduce",
    "reduce_scatter": "ReduceScatter",
}
_PREMUL_CALLS = ("RedOpCreatePreMulSum", "RedOpDestroy")
_NCCL_DTYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "int64": 4,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
_NCCL_REDUCE_OPS = {"sum": 0, "product": 1, "max": 2, "min": 3}


@dataclass(frozen=True, kw_only=True)
class CclTable:
    """How a library differs from NCCL. Calls are named as in nccl.h without the prefix: ``"AllReduce"``.

    :param libraries: File names or paths, tried in order.
    :param prefix: What precedes each call's name in the library.
    :param path_variable: An environment variable that, when set, names the only library to try.
    :param symbols: The whole exported name of each call that is spelled otherwise.
    :param lacks: Calls not to use, because they are absent or don't work. The engine derives their effect.
    :param optional: Calls that are used if this release of the library has them. Any other must be there.
    :param arguments: The arguments of each call that takes them in another order, or takes fewer.
    :param id_bytes: The size of the unique id.
    :param id_by_pointer: ``CommInitRank`` takes the id's address, not its value.
    :param dtypes: The enum value of each dtype that the library really accepts.
    :param reduce_ops: The enum value of each reduce op that really works.
    :param reduce_dtypes: The dtypes that it reduces, or those for each reduce op. Default: all of ``dtypes``.
    :param min_max_keep_nan: A NaN wins MIN and MAX, as in torch. Otherwise these are derived for floats.
    :param premul_sum: Use ``RedOpCreatePreMulSum`` for float32 and float64. It would round a narrower dtype's
        factor and products, so the engine multiplies those.
    :param all_to_all_v: Use ``AlltoAllv``, whose counts and offsets are ``size_t`` and in elements, as RCCL's
        are.
    :param success: The result of a call that worked.
    :param in_progress: The result of a call whose end must be polled with ``CommGetAsyncError``.
    :param nonblocking: Start with ``CommInitRankConfig`` and NCCL's ``blocking=0``, if this release has that
        call. NCCL can't safely abort any other communicator. Needs ``in_progress``.
    :param all_to_all_counts_total: ``AlltoAll`` counts the whole buffer's elements, not one peer's.
    :param stream_ordered: Calls are queued on the stream of torch's that ``CclCommunicator.stream`` names.
    :param fixed_streams: ``CclCommunicator.stream`` has no side effect, and its answer depends only on
        torch's current stream. The compiled path then asks once for each stream, and not before each call.
    :param multi_host: The library joins ranks on different hosts. Otherwise the engine joins the hosts.
    :param ordered_launches: The calls of all communicators on a device need one order, as NCCL's do. By
        default they do if the Communicator overrides ``stream``.
    """

    libraries: Sequence[str | os.PathLike[str]]
    prefix: str
    path_variable: str = ""
    symbols: Mapping[str, str] = field(default_factory=dict)
    lacks: Collection[str] = ()
    optional: Collection[str] = ("GetLastError", "AlltoAll", "Gather", "Scatter")
    arguments: Mapping[str, Sequence[str]] = field(default_factory=dict)
    id_bytes: int = 128
    id_by_pointer: bool = False
    dtypes: Mapping[str, int] = field(default_factory=_NCCL_DTYPES.copy)
    reduce_ops: Mapping[str, int] = field(default_factory=_NCCL_REDUCE_OPS.copy)
    reduce_dtypes: Collection[str] | Mapping[str, Collection[str]] | None = None
    min_max_keep_nan: bool = False
    premul_sum: bool = False
    all_to_all_v: bool = False
    success: int = 0
    in_progress: int | None = None
    nonblocking: bool = False
    all_to_all_counts_total: bool = False
    stream_ordered: bool = False
    fixed_streams: bool = False
    multi_host: bool = True
    ordered_launches: bool | None = None

    def __post_init__(self) -> None:
        for problem in self._problems():
            raise PluginError(self.prefix, f"in its CclTable, {problem}")

    @functools.cached_property
    def library(self) -> Library:
        """The library, loaded on first use.

        :raises SetupError: If it, or a call that must be there, is missing.
        """
        library = Library(
            find_library(self.libraries, self.prefix, self.path_variable),
            symbols={call: self.symbol(call) for call in CALLS},
            success=self.success,
            id_bytes=self.id_bytes,
            id_by_pointer=self.id_by_pointer,
        )
        wanted = [call for call in CALLS if call not in self.unused]
        for call in wanted:
            library.bind(call, self.arguments.get(call, CALLS[call]))
        required = [call for call in wanted if call not in (*self.optional, "CommInitRankConfig")]
        if missing := ", ".join(self.symbol(call) for call in required if not library.has(call)):
            raise SetupError(
                f"{library.path} does not export {missing}. Install a release that does, or correct "
                "the table: `prefix` and `symbols` spell the names, and `lacks` lists calls to do without."
            )
        return library

    @property
    def unused(self) -> tuple[str, ...]:
        return (*self.lacks, *_PREMUL_CALLS * (not self.premul_sum), *["AlltoAllv"] * (not self.all_to_all_v))

    def dtypes_reduced_by(self, op: str) -> Collection[str]:
        dtypes = self.dtypes.keys() if self.reduce_dtypes is None else self.reduce_dtypes
        return dtypes.get(op, ()) if isinstance(dtypes, Mapping) else dtypes

    def symbol(self, call: str) -> str:
        """Return the name under which the library exports a call."""
        return self.symbols.get(call, self.prefix + call)

    def _problems(self) -> Iterator[str]:
        if isinstance(self.libraries, str | os.PathLike):
            yield f"`libraries` is one path. Write a list: [{self.libraries!r}]."
        for member in ("symbols", "lacks", "optional", "arguments"):
            yield from _unknown(member, getattr(self, member), CALLS)
        for call, arguments in self.arguments.items():
            yield from _unknown(f"arguments[{call!r}]", arguments, CALLS[call])
        yield from _unknown("dtypes", self.dtypes, DTYPES + RARE_DTYPES)
        if isinstance(self.reduce_dtypes, Mapping):
            yield from _unknown("reduce_dtypes", self.reduce_dtypes, self.reduce_ops)
        for op in self.reduce_ops:
            yield from _unknown("reduce_dtypes", self.dtypes_reduced_by(op), self.dtypes)
        if "premul_sum" in self.reduce_ops:
            yield "`reduce_ops` has premul_sum, which is no enum value. Set `premul_sum=True` instead."
        yield from _unknown("reduce_ops", self.reduce_ops, set(REDUCE_OPS) - {"premul_sum"})
        for call in _PREMUL_CALLS if self.premul_sum else ():
            if call in self.lacks:
                yield f"`premul_sum` needs {call}, which is in `lacks`. Drop one."
        if not (isinstance(self.id_bytes, int) and self.id_bytes > 0):
            yield f"`id_bytes` is {self.id_bytes!r}. Set it to the size of the library's unique id."
        if self.in_progress is not None and "CommGetAsyncError" in self.lacks:
            yield "`in_progress` is set, but `lacks` has CommGetAsyncError, which polls it. Drop one."
        if self.nonblocking and self.in_progress is None:
            yield "`nonblocking` is set without `in_progress`. Set that too: NCCL's is 7."
        for call in ("CommAbort", "CommGetAsyncError") if self.nonblocking else ():
            if call in (*self.lacks, *self.optional):
                yield f"`nonblocking` needs {call}, which is in `lacks` or `optional`. Drop one."


def _unknown(member: str, names: Collection[str], known: Collection[str]) -> Iterator[str]:
    if isinstance(names, str):
        yield f"`{member}` is a string. Write a list: [{names!r}]."
    for name in names:
        if name not in known:
            yield f"`{member}` has the unknown name {name!r}. Choose from: {', '.join(sorted(known))}."
