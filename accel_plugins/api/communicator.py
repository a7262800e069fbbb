"""The class that a vendor fills in to move data."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    from datetime import timedelta

    import torch
    from torch import Tensor
    from torch.distributed import Store


@dataclass(frozen=True, kw_only=True)
class GroupInfo:
    """The group that a Communicator serves. Across islands, it is the group's ranks in this rank's island.

    :param store: Shared by this Communicator's ranks and by nobody else, so any key is free.
    :param rank: This process's rank in the group. Peers and roots are always group ranks.
    :param global_ranks: The global rank of each group rank.
    :param channel: A group's collectives and the user's sends and receives have separate Communicators, so
        that neither waits for the other. Without ``independent_p2p``, each direction between two ranks gets
        one of the second kind at its first message, as a group of those two.
    :param pg_options: What the user passed to ``init_process_group`` or ``new_group``.
    """

    store: Store
    rank: int
    size: int
    global_ranks: tuple[int, ...]
    name: str
    device: torch.device
    timeout: timedelta
    channel: Literal["collectives", "p2p"]
    pg_options: Any = None


@dataclass(frozen=True, kw_only=True)
class CallInfo:
    """The user's call that a Communicator's method is serving. Later releases may add fields.

    A method gets one by having a keyword-only parameter ``call``. One call may lead to several such methods.

    :param name: As in ``torch.distributed``, such as ``"all_gather_into_tensor"``. For a batch, its first.
    :param sequence_number: Counts the group's collectives, or this rank's messages, from 1.
    :param timeout: The seconds that the call may take in all.
    """

    name: str
    sequence_number: int
    timeout: float


@dataclass(slots=True)
class Message:
    """One send or receive. On a receive from any source ``peer`` is -1, and the Communicator sets it."""

    tensor: Tensor
    peer: int
    tag: int = 0


class Handle(Protocol):
    """A call that is still running."""

    def wait(self, timeout: float) -> bool:
        """Wait for up to ``timeout`` seconds. Return whether the call has ended, or raise if it failed.

        The engine calls this again and again, so running out of time must do no harm.
        """


class CompiledCalls(Protocol):
    """A Communicator's calls in C, as ``include/accel_plugins.h`` declares them. They run without the GIL.

    With ``gathers_in_place = True``, the input of C's ``all_gather`` may be this rank's share of its output.
    """

    #: Where its ``accel_calls`` is, for as long as this object lives.
    address: int
    #: Starting a call may wait for a peer. Otherwise only ``wait`` does, and only for as long as it is told.
    may_block: bool
    #: Returns the native handle of the stream to run on, which C then finds in ``accel_calls.stream``.
    stream: Callable[[], int | None] | None
    #: ``stream`` is called once for each of torch's streams, and not before each call.
    has_fixed_streams: bool

    def code(self, method: str, dtype: torch.dtype, op: str | None) -> int | None:
        """Return the number by which C knows such a call of a method, or ``None`` to leave it to Python."""

    def error(self, status: int) -> Exception:
        """Return the exception for a status that means failure."""


class Communicator:
    """Moves one group's data. Write ``transfer``; add and declare any collective that you can do better.

    Tensors are one-dimensional, dense, not empty, on the group's device, and of a declared dtype. An output
    never overlaps an input. A method returns ``None`` when it has finished (or, if ``stream_ordered``, is
    queued on the current stream), and a ``Handle`` otherwise. Calls come from one thread at a time, though
    not always the same one; only ``abort`` and ``check`` may come at any moment.

    A method that moves data may add the parameter ``*, call`` to be given a ``CallInfo``. One that
    declares ``premul_sum`` adds ``*, factor=1.0``, by which it multiplies this rank's values before the sum.
    """

    def __init__(self, group: GroupInfo) -> None:
        """Connect to the other ranks, which are all making this call too."""
        self.group = group

    def transfer(self, sends: Sequence[Message], recvs: Sequence[Message]) -> Handle | None:
        """Start these sends and receives together. No peer is this rank.

        Messages between two ranks that have the same tag match in order.
        """
        raise NotImplementedError

    def broadcast(self, tensor: Tensor, root: int) -> Handle | None:
        """Copy the root's ``tensor`` into everyone else's."""
        raise NotImplementedError

    def all_reduce(self, tensor: Tensor, op: str) -> Handle | None:
        """Reduce every rank's ``tensor`` in place. ``op`` is a declared name from ``REDUCE_OPS``."""
        raise NotImplementedError

    def reduce(self, tensor: Tensor, op: str, root: int) -> Handle | None:
        """Reduce into the root's ``tensor``, and leave the others unchanged."""
        raise NotImplementedError

    def all_gather(self, output: Tensor, input: Tensor) -> Handle | None:
        """Fill ``output`` with every rank's ``input``, in rank order."""
        raise NotImplementedError

    def gather(self, output: Tensor | None, input: Tensor, root: int) -> Handle | None:
        """Fill the root's ``output`` with every rank's ``input``. Off the root ``output`` is ``None``."""
        raise NotImplementedError

    def scatter(self, output: Tensor, input: Tensor | None, root: int) -> Handle | None:
        """Give rank r part r of the root's ``input``. Off the root ``input`` is ``None``."""
        raise NotImplementedError

    def reduce_scatter(self, output: Tensor, input: Tensor, op: str) -> Handle | None:
        """Give rank r the reduction of part r of every rank's ``input``."""
        raise NotImplementedError

    def all_to_all(self, output: Tensor, input: Tensor) -> Handle | None:
        """Send part r of ``input`` to rank r, and receive part r of ``output`` from it. Parts are equal."""
        raise NotImplementedError

    def all_to_all_v(
        self, output: Tensor, input: Tensor, output_counts: Sequence[int], input_counts: Sequence[int]
    ) -> Handle | None:
        """Like ``all_to_all``, with each part's number of elements. Here a part or a tensor may be empty."""
        raise NotImplementedError

    def barrier(self) -> Handle | None:
        """End once every rank has made this call."""
        raise NotImplementedError

    def all_gather_bytes(self, data: bytes) -> Sequence[bytes]:
        """Return every rank's ``data``, which is 16 bytes long.

        Optional and undeclared: a shortcut for the exchange by which the engine compares the ranks' calls.
        """
        raise NotImplementedError

    def reduce_into(self, output: Tensor, parts: Sequence[Tensor], op: str) -> None:
        """Combine two or more local tensors in the order given. Declare it in ``local_reductions``.

        ``output`` may be one of the parts, and no other part may change. Round a narrow float only once.
        """
        raise NotImplementedError

    def allocate(self, nbytes: int) -> Tensor:
        """Return this many ``uint8`` on the device, for the operations whose ``Support`` has ``allocates``.

        The engine uses each buffer again and again. Free them in ``close``.
        """
        raise NotImplementedError

    def acquire(self, tensor: Tensor) -> int:
        """Make a tensor ready for the call that follows, and return its address. Declare ``acquires``."""
        raise NotImplementedError

    def release(self, tensor: Tensor, address: int) -> None:
        """Undo ``acquire``, once the call has ended, or else just before ``close``.

        If ``stream_ordered``, this may come from another thread while a later call is being made.
        """
        raise NotImplementedError

    @staticmethod
    def share_memory(device: torch.device, nbytes: int, handle: bytes | None) -> tuple[Tensor, bytes]:
        """Return this many ``uint8`` that other processes can map, and a handle. Declare ``shares_memory``.

        Without a ``handle`` it allocates them. With one that a peer's call returned, it maps that memory, or
        raises if the peer has dropped its tensor or died. No other rank takes part, and any thread may call
        it. The memory outlives every group: it lasts until each process has dropped its tensor or died, and
        the device has run what was queued for it.

        :raises torch.OutOfMemoryError: If there is no room. The pool then frees what it can, and asks again.
        """
        raise NotImplementedError

    def compiled_calls(self) -> CompiledCalls | None:
        """Return the same calls in C. Declare their source in ``compiled_sources``.

        The engine uses either kind for any call, and each rank may use another. It leaves to Python a method
        that a subclass overrides.
        """
        return None

    def check(self) -> None:
        """Raise if the transport has failed. Called often while the group is busy, and must not block."""

    def dead_peers(self) -> Collection[int]:
        """Return the peers whose connection has closed with no goodbye. Called just before ``abort``.

        It lets ``lost_ranks`` name a rank on another host at once, and must not block.
        """
        return ()

    def abort(self) -> None:
        """Make every blocked call and pending handle return or raise. Declare it with ``abort=True``.

        Once this and they have returned, nothing may read or write their tensors.
        """

    def close(self) -> None:
        """Release everything, pending handles included. Called once, when no call is running."""


def implements(communicator: type[Communicator], method: str) -> bool:
    """Say whether the class has its own version of one of Communicator's methods."""
    return getattr(communicator, method, None) not in (None, getattr(Communicator, method, None))


def speaks_for(communicator: type[Communicator], attribute: str, method: str) -> bool:
    """Say whether no subclass has overridden ``method`` since ``attribute``, which describes it, was set."""
    nearest = next(vars(each) for each in communicator.__mro__ if {method, attribute} & {*vars(each)})
    return attribute in nearest


def wants(method: Callable[..., Any], name: str) -> bool:
    """Say whether a Communicator's method asks for the optional ``call`` or ``factor``."""
    parameter = inspect.signature(method).parameters.get(name)
    return parameter is not None and parameter.kind is parameter.KEYWORD_ONLY
